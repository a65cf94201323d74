"""Timing a single setting on this device."""

from collections import defaultdict
from collections.abc import Iterable
from functools import partial

import torch

from visual_depth.backends.backend import Timing
from visual_depth.backends.engine.decode import DecodingBatch, Move
from visual_depth.backends.engine.decoder import Decoder
from visual_depth.backends.engine.engine import Engine
from visual_depth.backends.engine.instruments import timed
from visual_depth.backends.engine.prefill import Path, Prefilled, first_logits, prefill
from visual_depth.methods.method import Method, View, view_of
from visual_depth.requests import Turn

TIMED_STEPS = 4
# The fastest of a few repeats leaves out warming up.
TIMED_REPEATS = 2


@torch.inference_mode()
def measure(engine: Engine, turn: Turn, methods: Iterable[Method]) -> dict[Method, Timing]:
    """Each setting alone, and past every cache. Those with equal views share the tower's timing."""
    views = {method: view_of(method, engine.layers) for method in methods}
    inputs = {view: engine.chat(turn, view.image_steps) for view in dict.fromkeys(views.values())}
    prompts = {view: engine.encoder(own, view) for view, own in inputs.items()}
    vision_ms: dict[View, list[float]] = defaultdict(list)
    first_token_ms: dict[Method, list[float]] = defaultdict(list)
    token_ms: dict[Method, list[float]] = defaultdict(list)
    for _ in range(TIMED_REPEATS):  # In rounds, so that a slow spell does not hit every repeat of one setting.
        for view, own in inputs.items():
            vision_ms[view].append(timed(partial(engine.encoder.see, own, view))[1] if turn.images else 0.0)
        for method, view in views.items():
            prefilled, spent = timed(partial(_to_first_token, engine.decoder, Path(prompts[view], method)))
            first_token_ms[method].append(spent)
            batch = DecodingBatch(engine.decoder, prefilled, [0], TIMED_STEPS)
            token_ms[method] += [timed(partial(batch.advance, [Move(0, 0, 0)]))[1] for _ in range(TIMED_STEPS)]
    # A watched tower does all that a plain one does, so noise must not make it look the faster.
    fastest = {view: min(*vision_ms[view], *vision_ms[view.among(inputs)]) for view in inputs}
    return {
        method: Timing(fastest[view], min(first_token_ms[method]), min(token_ms[method]))
        for method, view in views.items()
    }


def _to_first_token(decoder: Decoder, path: Path) -> Prefilled:
    prefilled = prefill(decoder, [path])
    first_logits(decoder, prefilled)
    return prefilled
