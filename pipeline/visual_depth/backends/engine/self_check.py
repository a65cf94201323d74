"""The check of the engine against the stock model, on the checkpoint and transformers release actually in use.

Rounding grows from layer to layer, until in bfloat16 it hides a real fault. So the engine's values are recorded, and
the stock model goes on from each of them once it is compared. Every layer is then judged on the same input.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from visual_depth.backends.engine.attention import without_cudnn
from visual_depth.backends.engine.chat import Inputs
from visual_depth.backends.engine.decode import DecodingBatch, Move
from visual_depth.backends.engine.decoder import Decoder
from visual_depth.backends.engine.feature_check import Disagreement, on_our_features
from visual_depth.backends.engine.instruments import check_finite
from visual_depth.backends.engine.prefill import Path, first_logits, prefill
from visual_depth.backends.engine.vlm import VLM
from visual_depth.methods.cuts import Cut
from visual_depth.requests import Turn
from visual_depth.store.identity import dtype_name

# In the order in which they are computed. Queries and keys are among them since some models have very large ones,
# whose last bit sways the attention. So does the last bit of an MLP's input sway the choice of experts.
VALUES = ("state", "queries", "keys", "attention", "MLP's input", "logits")
TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.01, torch.bfloat16: 0.04}
# So many tokens are decoded, and as many at the prompt's end are judged apart, since they look back the farthest.
FEW = 8
# Early, so that features are still waiting to be added and most layers run without the image.
CUT = 1
# A prompt is lengthened to pass a sliding window, unless that is longer than this.
LONGEST_WINDOW = 4096
FILLER = " Then say what else there is, from left to right."


class Place(NamedTuple):
    layers_before: int
    value: str

    def __str__(self) -> str:
        if self.value == "state":
            return f"state {self.layers_before}"
        return "the logits" if self.value == "logits" else f"the {self.value} of layer {self.layers_before + 1}"

    def rank(self) -> tuple[int, int]:
        return self.layers_before, VALUES.index(self.value)


class Recording(NamedTuple):
    values: dict[Place, Tensor]  # Each [the prompt's tokens that are present and then the fed ones, width].
    logits: Tensor  # After the prompt, and after each fed token.


@contextmanager
def watching(decoder: Decoder, visit: Callable[[Place, Tensor], Tensor]) -> Iterator[None]:
    """Hooks the decoder's modules, so that whoever runs them goes on with what `visit` returns for each value."""

    def before(place: Place, _: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return visit(place, args[0]), *args[1:]

    def after(place: Place, _: Any, __: Any, output: Any) -> Any:
        return (visit(place, output[0]), *output[1:]) if isinstance(output, tuple) else visit(place, output)

    with ExitStack() as hooks:
        for depth, reader in enumerate([*decoder.layers, decoder.module.norm]):
            hooks.enter_context(reader.register_forward_pre_hook(partial(before, Place(depth, "state"))))
        for depth, layer in enumerate(decoder.layers):
            hooks.enter_context(layer.mlp.register_forward_pre_hook(partial(before, Place(depth, "MLP's input"))))
            own = layer.self_attn
            for value, module in {"queries": own.q_proj, "keys": own.k_proj, "attention": own}.items():
                hooks.enter_context(module.register_forward_hook(partial(after, Place(depth, value))))
        yield


@torch.inference_mode()
def record(decoder: Decoder, paths: Sequence[Path], fed: Sequence[int]) -> list[Recording]:
    """Prefills the paths together, and feeds them all the same tokens."""
    layers, numbers = len(decoder.layers), range(len(paths))
    values: list[dict[Place, list[Tensor]]] = [defaultdict(list) for _ in paths]
    unshared = {path.prompt: replace(path.prompt, prefix=()) for path in paths}  # So that every token has its row.
    with _captured(decoder) as captured:
        prefilled = prefill(decoder, [Path(unshared[path.prompt], path.method) for path in paths])
    # Paths that share a node share its rows. A layer runs its nodes in the order in which it caches them.
    cache = prefilled.cache
    nodes = [list(zip(*at, strict=True)) for at in zip(cache.block_of.tolist(), cache.row_of.tolist(), strict=True)]
    for place in list(captured):
        node_of = nodes[place.layers_before]
        lengths = dict(sorted(zip(node_of, prefilled.counts[:, 0, place.layers_before].tolist(), strict=True)))
        rows = dict(zip(lengths, torch.cat(captured.pop(place)).split(list(lengths.values())), strict=True))
        for path in numbers:
            values[path][place].append(rows[node_of[path]])
    for path in numbers:
        values[path][Place(layers, "state")].append(prefilled.last_states[path].cpu())

    logits, batch = [first_logits(decoder, prefilled)], DecodingBatch(decoder, prefilled, numbers, len(fed))
    for token in fed:
        with _captured(decoder) as captured:
            step = batch.advance([Move(path, path, token) for path in numbers])
        logits.append(step.distinct[step.of_row])
        for place, (computed,) in captured.items():
            node_of = nodes[min(place.layers_before, layers - 1)]
            for path in numbers:  # Of those that share a node, the first in the batch is computed.
                row = min(step.of_row[other] for other in numbers if node_of[other] == node_of[path])
                values[path][place].append(computed[row : row + 1])
    return [
        Recording({place: torch.cat(own.pop(place)) for place in list(own)}, own_logits)
        for own, own_logits in zip(values, torch.stack(logits, 1), strict=True)
    ]


@contextmanager
def _captured(decoder: Decoder) -> Iterator[dict[Place, list[Tensor]]]:
    """Collects each value of the decoder, as [rows, width] for each call, and keeps them off the GPU."""
    captured: dict[Place, list[Tensor]] = defaultdict(list)

    def keep(place: Place, value: Tensor) -> Tensor:
        captured[place].append(value.flatten(end_dim=-2).to("cpu", copy=True))
        return value

    with watching(decoder, keep):
        yield captured


class Difference(NamedTuple):
    size: float
    """The length of a token's difference as a share of its stock value's, averaged over the `tokens`."""
    place: Place
    tokens: str
    run: str

    def __str__(self) -> str:
        return f"{self.size:.2g} in {self.place}, for the {self.tokens} of {self.run}"


class Run(NamedTuple):
    name: str
    inputs: Inputs
    cut: int


def check(vlm: VLM, turn: Turn) -> Difference:
    """Returns the largest difference. One beyond the tolerance is an error, which names the earliest such place."""
    found, dtype = differences(vlm, turn), vlm.model.dtype
    if failed := [each for each in found if not each.size <= TOLERANCES[dtype]]:
        raise Disagreement(f"{failed[0]}, and {dtype_name(dtype)} allows {TOLERANCES[dtype]}")
    return max(found)


def differences(vlm: VLM, turn: Turn) -> list[Difference]:
    """Returns the differences from the stock model, in the order of depth.

    The turn runs uncut and cut, in one batch with a text that pads the cut's row.
    """
    windows = [window for window in vlm.decoder.windows if window and window <= LONGEST_WINDOW]
    own = _lengthened(vlm, vlm.chat(turn), min(max(windows, default=0) + 2 * FEW, vlm.chat.context - FEW))
    prompt = vlm.encoder(own)
    text = _lengthened(vlm, vlm.chat(replace(turn, images=())), prompt.text_tokens + FEW // 2)
    runs = [
        Run("the uncut prompt", own, vlm.layers),
        Run(f"the prompt cut at {CUT}", own, CUT),
        Run("the prompt without images", text, vlm.layers),
    ]
    paths = [Path(prompt if run.inputs is own else vlm.encoder(text), Cut(run.cut)) for run in runs]
    fed = _filler(vlm, FEW)
    found = []
    with on_our_features(vlm.model, prompt.tokens):
        for run, recording in zip(runs, record(vlm.decoder, paths, fed), strict=True):
            found += _against_stock(vlm, run, fed, recording)
    return sorted(found, key=lambda each: each.place.rank())


@torch.no_grad()
def _against_stock(vlm: VLM, run: Run, fed: Sequence[int], ours: Recording) -> list[Difference]:
    """Compares a recording with one stock pass over the prompt and the `fed` tokens, which masks what a cut removes."""
    inputs = _extended(run.inputs, fed)
    is_image = inputs["input_ids"][0] == vlm.model.config.image_token_id
    from_end = torch.arange(len(is_image), 0, -1)
    groups = {
        "image tokens": is_image,
        "text tokens": ~is_image & (from_end > 2 * FEW),
        "last tokens": ~is_image & (from_end > FEW) & (from_end <= 2 * FEW),
        "decoded tokens": from_end <= FEW,
    }
    found: list[Difference] = []

    def compare(place: Place, own: Tensor, stock: Tensor, present: Tensor) -> None:
        sizes = ((own.float() - stock.float()).norm(dim=1) / stock.float().norm(dim=1).clamp(min=1e-20)).cpu()
        for name, members in groups.items():
            if members[present].any():
                found.append(Difference(float(sizes[members[present]].mean()), place, name, run.name))

    def steer(place: Place, stock: Tensor) -> Tensor:
        present = ~is_image | (place.layers_before < run.cut) | (run.cut == vlm.layers)
        own, steered = ours.values[place].to(stock), stock.clone()
        compare(place, own, stock[0, present], present)
        steered[0, present] = own
        return steered

    check_finite(ours.logits, "the logits")
    with watching(vlm.decoder, steer), _hiding(vlm.decoder.layers[run.cut :], is_image), without_cudnn():
        output = vlm.model(**vlm.encoder.on_device(inputs), use_cache=False, logits_to_keep=len(ours.logits))
    # Only the differences among a token's logits matter.
    own, stock = (each.float().cpu() for each in (ours.logits, output.logits[0]))
    centre = stock.mean(1, keepdim=True)
    compare(Place(vlm.layers, "logits"), own - centre, stock - centre, from_end <= len(own))
    return found


@contextmanager
def _hiding(layers: Sequence[Any], hidden: Tensor) -> Iterator[None]:
    """Narrows the stock model's own masks, so that its windows stay as it makes them."""

    def narrow(_: Any, args: tuple[Tensor], kwargs: dict[str, Any]) -> tuple[tuple[Tensor], dict[str, Any]]:
        itself = torch.eye(len(hidden), dtype=torch.bool, device=args[0].device)
        mask = torch.ones_like(itself).tril() if kwargs["attention_mask"] is None else kwargs["attention_mask"][0, 0]
        mask = mask.to(itself.device) & (itself | ~hidden.to(itself.device))
        return args, kwargs | {"attention_mask": mask[None, None]}

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(narrow, with_kwargs=True))
        yield


def _filler(vlm: VLM, count: int) -> list[int]:
    return list(islice(cycle(vlm.processor.tokenizer.encode(FILLER, add_special_tokens=False)), count))


def _lengthened(vlm: VLM, inputs: Inputs, tokens: int) -> Inputs:
    return _extended(inputs, _filler(vlm, max(0, tokens - inputs["input_ids"].shape[1])))


def _extended(inputs: Inputs, token_ids: Sequence[int]) -> Inputs:
    text = [0] * len(token_ids)
    more = {"input_ids": token_ids, "attention_mask": [1] * len(text)}
    more |= dict.fromkeys(("token_type_ids", "mm_token_type_ids"), text)
    return {
        name: torch.cat([tensor, tensor.new_tensor([more[name]])], 1) if name in more else tensor
        for name, tensor in inputs.items()
    }
