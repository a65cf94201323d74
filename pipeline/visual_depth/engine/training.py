"""The training pass: base's reply is fed in whole, through the same prefill as in inference."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from visual_depth.engine.chat import Inputs
from visual_depth.engine.decoder import Decoder
from visual_depth.engine.encoder import Prompt
from visual_depth.engine.prefill import Path, prefill
from visual_depth.methods.method import Method, reads_tower
from visual_depth.spec.requests import Turn

if TYPE_CHECKING:
    from visual_depth.engine.vlm import VLM

# For the method, and for base if that differs.
ExampleInputs = tuple[Inputs, Inputs | None]


@dataclass(frozen=True)
class Example:
    prompt: Prompt
    target: list[int]  # Base's reply, with the end token if it wrote one.
    # What base is given, where the method edits the images and so has a `prompt` of its own.
    base_prompt: Prompt | None = None

    @classmethod
    def of(cls, vlm: VLM, method: Method, inputs: ExampleInputs, target: list[int]) -> Example:
        own, base = inputs
        return cls(vlm.encoder(own, reads_tower(method, vlm.layers)), target, vlm.encoder(base) if base else None)


def example_inputs(vlm: VLM, method: Method, turn: Turn) -> ExampleInputs:
    """The processor's part of `Example.of`, which may run in another thread."""
    steps = method.image_steps()
    return vlm.chat(turn, steps), vlm.chat(turn) if steps else None


def target_logits(decoder: Decoder, examples: Sequence[Example], method: Method, recompute: bool = False) -> Tensor:
    """The logits that predict each target token, example after example: [target tokens, vocabulary]."""
    assert not method.image_steps() or all(each.base_prompt for each in examples), "make examples with Example.of"
    fed = [decoder.embed(torch.tensor(example.target[:-1], dtype=torch.long)) for example in examples]
    paths = [Path(example.prompt.followed_by(reply), method) for example, reply in zip(examples, fed, strict=True)]
    last_states = prefill(decoder, paths, decoding=False, recompute=recompute).last_states
    predicting = [states[-len(example.target) :] for states, example in zip(last_states, examples, strict=True)]
    return decoder.logits(torch.cat(predicting))
