"""Timing single settings on this device. A timing that other work disturbed is taken again."""

import os
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial

import psutil
import torch

from visual_depth.backends.backend import Disturbed, Timing
from visual_depth.backends.engine.decode import DecodingBatch, Move
from visual_depth.backends.engine.decoder import Decoder
from visual_depth.backends.engine.encoder import Prompt
from visual_depth.backends.engine.engine import Engine
from visual_depth.backends.engine.instruments import Result, timed
from visual_depth.backends.engine.prefill import Path, Prefilled, first_logits, prefill
from visual_depth.methods.method import Method, View
from visual_depth.methods.suits import view_of
from visual_depth.requests import Turn

TIMED_STEPS = 4
ATTEMPTS = 3
# Of one core.
TOLERATED = 0.3
# The system counts a core's use in hundredths of a second, which tells nothing of a shorter stretch.
SHORTEST_WATCHED_SECONDS = 0.15


def measure(engine: Engine, turn: Turn, methods: Iterable[Method]) -> dict[Method, Timing]:
    """While other work holds some cores, all the settings are timed again on half as many threads."""
    views, usual = {method: view_of(method, engine.layers) for method in methods}, torch.get_num_threads()
    threads = usual if engine.model.device.type == "cpu" else 1
    try:
        while threads > 1:
            with suppress(Disturbed):
                return _round(engine, turn, views, threads)
            torch.set_num_threads(threads := threads // 2)
        return _round(engine, turn, views, 1)
    finally:
        torch.set_num_threads(usual)


@torch.inference_mode()
def _round(engine: Engine, turn: Turn, views: Mapping[Method, View], threads: int) -> dict[Method, Timing]:
    """Settings with equal views share the tower's timing, so its noise does not come between them."""
    prompts: dict[View, Prompt] = {}
    vision_ms, decoder_ms = dict[View, float](), {}
    for view in dict.fromkeys(views.values()):
        inputs, seen, vision_ms[view] = engine.chat(turn, view.image_steps), None, 0
        if turn.images:
            seen, vision_ms[view] = undisturbed(partial(timed, partial(engine.encoder.see, inputs, view)), threads)
        prompts[view] = engine.encoder(inputs, view, seen)
    for method, view in views.items():
        decoder_ms[method] = undisturbed(partial(_decoder_ms, engine.decoder, Path(prompts[view], method)), threads)
    # A watched tower does all that a plain one does, so noise must not make it look the faster.
    fastest = {view: min(spent, vision_ms[view.among(vision_ms)]) for view, spent in vision_ms.items()}
    return {method: Timing(fastest[view], *decoder_ms[method]) for method, view in views.items()}


def _decoder_ms(decoder: Decoder, path: Path) -> tuple[float, float]:
    """Of the first token and of each further one. The fastest step leaves out warming up."""
    prefilled, first = timed(partial(_to_first_token, decoder, path))
    batch = DecodingBatch(decoder, prefilled, [0], TIMED_STEPS)
    return first, min(timed(partial(batch.advance, [Move(0, 0, 0)]))[1] for _ in range(TIMED_STEPS))


def _to_first_token(decoder: Decoder, path: Path) -> Prefilled:
    prefilled = prefill(decoder, [path])
    first_logits(decoder, prefilled)
    return prefilled


def undisturbed(work: Callable[[], Result], threads: int) -> Result:
    cores = os.cpu_count() or 1
    for _ in range(ATTEMPTS):
        psutil.cpu_percent()  # The next call gives the mean since this one.
        started, worked = time.perf_counter(), time.process_time()
        result = work()
        seconds, busy = time.perf_counter() - started, time.process_time() - worked
        in_use = cores * psutil.cpu_percent() / 100
        if seconds < SHORTEST_WATCHED_SECONDS or not is_disturbed(busy / seconds, in_use, threads, cores):
            return result
    raise Disturbed


def is_disturbed(own: float, in_use: float, threads: int, cores: int) -> bool:
    """`own` and `in_use` are the mean numbers of cores that the job and the whole machine kept busy.

    A job that waits for a GPU keeps a core busy too. So do threads that wait for each other, which on too few cores
    makes a timing many times too slow, while the job's own use looks healthy.
    """
    return own < 1 - TOLERATED or in_use - own > max(0, cores - threads) + TOLERATED
