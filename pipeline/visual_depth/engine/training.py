"""The training pass: base's reply is fed in whole, through the same prefill as in inference."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from visual_depth.engine.decoder import Decoder
from visual_depth.engine.encoder import Prompt
from visual_depth.engine.prefill import Path, prefill
from visual_depth.methods.method import Method


@dataclass(frozen=True)
class Example:
    prompt: Prompt
    target: list[int]  # Base's reply, with the end token if it wrote one.


def target_logits(decoder: Decoder, examples: Sequence[Example], method: Method, recompute: bool = False) -> Tensor:
    """The logits that predict each target token, example after example: [target tokens, vocabulary]."""
    fed = [decoder.embed(torch.tensor(example.target[:-1], dtype=torch.long)) for example in examples]
    paths = [Path(example.prompt.followed_by(reply), method) for example, reply in zip(examples, fed, strict=True)]
    last_states = prefill(decoder, paths, decoding=False, recompute=recompute).last_states
    predicting = [states[-len(example.target) :] for states, example in zip(last_states, examples, strict=True)]
    return decoder.logits(torch.cat(predicting))
