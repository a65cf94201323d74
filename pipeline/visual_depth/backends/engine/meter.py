"""Measuring what a single method costs on this device."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import torch

from visual_depth.backends.engine.decode import DecodingBatch, Move
from visual_depth.backends.engine.encoder import Prompt
from visual_depth.backends.engine.instruments import timed
from visual_depth.backends.engine.prefill import Path, Prefilled, first_logits, prefill
from visual_depth.methods.method import Method, reads_tower
from visual_depth.requests import Turn

if TYPE_CHECKING:
    from visual_depth.backends.engine.vlm import VLM

TIMED_STEPS = 4
# The fastest of a few repeats leaves out warming up.
TIMED_REPEATS = 2


@dataclass(frozen=True)
class DecoderCost:
    first_token_ms: float
    token_ms: float
    cache_bytes: int


@dataclass(frozen=True)
class Cost(DecoderCost):
    vision_ms: float
    """It comes before `first_token_ms`, which includes the method's own steps."""


@torch.inference_mode()
def measure_decoder(vlm: VLM, prompt: Prompt, method: Method) -> DecoderCost:
    def to_first_token() -> Prefilled:
        prefilled = prefill(vlm.decoder, [Path(prompt, method)])
        first_logits(vlm.decoder, prefilled)
        return prefilled

    prefilled, first_token_ms = timed(to_first_token)
    batch = DecodingBatch(vlm.decoder, prefilled, [0], TIMED_STEPS)
    steps = [timed(lambda: batch.advance([Move(0, 0, 0)]))[1] for _ in range(TIMED_STEPS)]
    return DecoderCost(first_token_ms, min(steps), prefilled.cache.nbytes)


@torch.inference_mode()
def measure(vlm: VLM, turn: Turn, methods: Iterable[Method]) -> dict[Method, Cost]:
    """Each setting alone, and past every cache. Those that give the tower the same work share its timing."""
    tower_of = {method: (tuple(method.image_steps()), reads_tower(method, vlm.layers)) for method in methods}
    inputs = {tower: vlm.chat(turn, tower[0]) for tower in dict.fromkeys(tower_of.values())}
    prompts = {tower: vlm.encoder(own, tower[1]) for tower, own in inputs.items()}
    vision_ms, decoder = defaultdict(list), defaultdict(list)
    for _ in range(TIMED_REPEATS):  # In rounds, so that a slow spell does not hit every repeat of one setting.
        for (image_steps, watched), own in inputs.items():
            spent = timed(partial(vlm.encoder.see, own, watched))[1] if turn.images else 0.0
            # A watched tower does all that a plain one does, so noise must not make it look the faster.
            for tower in {(image_steps, watched), (image_steps, False)}:
                vision_ms[tower].append(spent)
        for method, tower in tower_of.items():
            decoder[method].append(measure_decoder(vlm, prompts[tower], method))
    return {method: _fastest(decoder[method], min(vision_ms[tower])) for method, tower in tower_of.items()}


def _fastest(repeats: list[DecoderCost], vision_ms: float) -> Cost:
    return Cost(**{key: min(vars(each)[key] for each in repeats) for key in vars(repeats[0])}, vision_ms=vision_ms)
