"""Holds the engine against the stock model, on the checkpoint and transformers release actually in use.

Rounding grows from layer to layer, until in bfloat16 it hides a real fault. So each of the engine's values is compared
and then replaced by the stock model's, and every layer is judged on the same input.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import cycle, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from visual_depth.engine.attention import without_cudnn
from visual_depth.engine.chat import Inputs
from visual_depth.engine.decode import DecodingBatch, Move
from visual_depth.engine.finite import check_finite
from visual_depth.engine.prefill import Path, first_logits, prefill
from visual_depth.engine.vlm import VLM
from visual_depth.errors import InputError
from visual_depth.methods.cut import Cut
from visual_depth.spec.requests import Turn

TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.01, torch.bfloat16: 0.04}
# So many tokens are decoded, and as many at the prompt's end are judged apart, since they look back the farthest.
FEW = 8
# Early, so that features are still waiting to be added and most layers run without the image.
CUT = 1
FILLER = " Then say what else there is, from left to right."


class Place(NamedTuple):
    """Where a value is compared. The "input" after the last layer is the final norm's."""

    layers_before: int
    value: str

    def __str__(self) -> str:
        if self.value == "attention":
            return f"the attention of layer {self.layers_before + 1}"
        return f"state {self.layers_before}" if self.value == "input" else "the logits"


class Difference(NamedTuple):
    size: float
    """The length of a token's difference as a share of its stock value's, averaged over the `tokens`."""
    place: Place
    tokens: str
    run: str

    def __str__(self) -> str:
        return f"{self.size:.2g} in {self.place}, for the {self.tokens} of {self.run}"


def check(vlm: VLM, turn: Turn, name: str) -> Difference:
    """The largest difference. One beyond the tolerance is an error, which names the earliest such place."""
    found = differences(vlm, turn)
    refuse_beyond_tolerance(found, vlm.model.dtype, name)
    return max(found)


def refuse_beyond_tolerance(found: Sequence[Difference], dtype: torch.dtype, name: str) -> None:
    if failed := [each for each in found if not each.size <= TOLERANCES[dtype]]:
        raise InputError(
            f"self-check failed for {name}: the engine differs from the stock model by {failed[0]}, and "
            f"{str(dtype).removeprefix('torch.')} allows {TOLERANCES[dtype]}. "
            "This checkpoint or transformers release is not run correctly"
        )


@torch.inference_mode()
def differences(vlm: VLM, turn: Turn) -> list[Difference]:
    """In the order of depth. The turn runs uncut and cut, in one batch with a text that pads the cut's row."""
    own = _beyond_the_window(vlm, vlm.chat(turn))
    text = vlm.chat(replace(turn, images=()))
    missing = int((own["input_ids"] != vlm.model.config.image_token_id).sum()) - text["input_ids"].shape[1]
    text = _extended(text, _filler(vlm, max(missing, 0) + FEW))
    prompt, fed = vlm.encoder(own), _filler(vlm, FEW)
    runs = [
        _Run.by_stock(vlm, "the uncut prompt", own, Path(prompt, Cut(vlm.layers)), fed),
        _Run.by_stock(vlm, f"the prompt cut at {CUT}", own, Path(replace(prompt), Cut(CUT)), fed),
        _Run.by_stock(vlm, "a prompt without images", text, Path(vlm.encoder(text), Cut(vlm.layers)), fed),
    ]
    with _steered(vlm, lambda place: _prompt_rows(runs, place)):
        prefilled = prefill(vlm.decoder, [run.path for run in runs])
    batch = DecodingBatch(vlm.decoder, prefilled, range(len(runs)), FEW)
    for left, token in zip(range(FEW, 0, -1), fed, strict=True):
        with _steered(vlm, lambda place, left=left: [(run, len(run.stock[place]) - left, 1) for run in runs]):
            batch.advance([Move(row, row, token) for row in range(len(runs))])
    return []
