"""The training pass: base's reply is fed in whole, and the image tokens leave just as they do in inference."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from visual_depth.engine.attention import attend_causally
from visual_depth.engine.decoder import Decoder
from visual_depth.engine.encoder import Prompt
from visual_depth.engine.prefill import padded


@dataclass(frozen=True)
class Example:
    prompt: Prompt
    target: list[int]  # Base's reply, with the end token if it wrote one.


def target_logits(decoder: Decoder, examples: Sequence[Example], cut: int, recompute: bool = False) -> Tensor:
    """The logits that predict each target token, example after example: [target tokens, vocabulary]."""
    states, positions, is_text = [], [], []
    for example in examples:
        prompt, fed = example.prompt, torch.tensor(example.target[:-1], dtype=torch.long)
        following = prompt.next_position + torch.arange(len(fed))[:, None].expand(-1, prompt.positions.shape[1])
        states.append(torch.cat([prompt.embeddings, decoder.embed(fed)]))
        positions.append(torch.cat([prompt.positions, following]))
        is_text.append(torch.cat([~prompt.is_image, torch.ones(len(fed), dtype=torch.bool)]))

    states = _through(decoder, range(cut), states, positions, recompute)
    states = [state[text] for state, text in zip(states, is_text, strict=True)]
    positions = [position[text] for position, text in zip(positions, is_text, strict=True)]
    states = _through(decoder, range(cut, len(decoder.layers)), states, positions, recompute)
    predicting = [state[-len(example.target) :] for state, example in zip(states, examples, strict=True)]
    return decoder.logits(torch.cat(predicting))


def _through(
    decoder: Decoder, layers: range, states: list[Tensor], positions: list[Tensor], recompute: bool
) -> list[Tensor]:
    hidden = padded(states)
    rotary = decoder.rotary(hidden, padded(positions))
    for layer in layers:
        arguments = (layer, hidden, rotary, attend_causally)
        hidden = (
            checkpoint(decoder.run_layer, *arguments, use_reentrant=False)
            if recompute
            else decoder.run_layer(*arguments)
        )
    return [row[: len(state)] for row, state in zip(hidden, states, strict=True)]
