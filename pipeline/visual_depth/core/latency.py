"""What share of base's time each setting saves, with its 95% interval.

In each round, base and the settings answer one sample in a new order. A setting is compared with base's time in the
same round, so a machine that drifts slows both. It stays in the rounds until its interval is useful.
"""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import astuple
from itertools import cycle
from typing import NamedTuple

import numpy as np

from visual_depth.backends.backend import Backend, Disturbed, Timing
from visual_depth.methods.method import Method
from visual_depth.requests import Request
from visual_depth.stats.bounds import student_interval
from visual_depth.store.parquet import Row
from visual_depth.store.schemas import TIME_SAVED

COLUMNS = ("vision_ms", "first_token_ms", "token_ms", "latency_ms", *TIME_SAVED, "timings", "fastest_ms", "slowest_ms")
# A smaller share of the time is not worth a change.
LEAST_LATENCY_SAVED = 0.05
FEWEST_ROUNDS, USUAL_ROUNDS, MOST_ROUNDS = 5, 8, 30
# An interval is narrow enough within this many points of the saving, or within this share of it.
POINTS, SHARE = 0.025, 0.1
DISTURBED_ROUNDS_IN_A_ROW = 3
# On each side. It is under 2.5% since stopping when an interval is narrow favours those that are narrow by luck.
TAIL = 0.0125


class AskedAgain(NamedTuple):
    share: float
    images: int
    """That it was counted on."""


def latencies(
    backend: Backend,
    requests: Sequence[Request],
    methods: Sequence[Method],
    new_tokens: float,
    samples: int,
    asked_again: Mapping[Method, AskedAgain] = {},
) -> dict[Method, Row]:
    """The COLUMNS of each of `methods`, of which base is the first. Empty if the machine stayed too busy.

    A study of few `samples` can confirm nothing, so it gets no more rounds than it has samples.
    A cascade takes the time of its first pass, and that of its second as often as it `asked_again`.
    """
    (base, *wanted), shuffler, disturbed = methods, random.Random(0), 0
    most, rounds = min(max(samples, FEWEST_ROUNDS), MOST_ROUNDS), list[dict[Method, Timing]]()
    for request in cycle(requests):
        try:
            mixes = {each: _mix(each, base, asked_again) for each in (base, *wanted)}
            run = list(dict.fromkeys(part for mix in mixes.values() for part, _ in mix))
            timings = backend.time(request, shuffler.sample(run, len(run)))
            rounds.append({each: _mixed(mix, timings) for each, mix in mixes.items()})
            disturbed = 0
        except Disturbed:
            disturbed += 1
        if len(rounds) >= FEWEST_ROUNDS:
            wanted = [each for each in wanted if not _is_useful(_compared(rounds, each, base, new_tokens))]
        if len(rounds) >= (most if wanted else FEWEST_ROUNDS) or disturbed == DISTURBED_ROUNDS_IN_A_ROW:
            break
    if len(rounds) < FEWEST_ROUNDS:
        return {}
    found = {method: _compared(rounds, method, base, new_tokens) for method in methods}
    return {method: _widened(row, asked_again[method]) if method.passes else row for method, row in found.items()}


def _mix(method: Method, base: Method, asked_again: Mapping[Method, AskedAgain]) -> list[tuple[Method, float]]:
    if not (passes := method.passes):
        return [(method, 1)]
    return [(passes.first, 1), (passes.second or base, asked_again[method].share)]


def _mixed(mix: Sequence[tuple[Method, float]], timings: Mapping[Method, Timing]) -> Timing:
    parts, shares = zip(*mix, strict=True)
    return Timing(*np.dot(shares, [astuple(timings[part]) for part in parts]).tolist())


def _widened(row: Row, again: AskedAgain) -> Row:
    """How often a cascade asks again is uncertain too. Its second pass is taken to cost as much as base."""
    from scipy.stats import binomtest  # It is slow to import.

    saved, least, most = (row[key] for key in TIME_SAVED)
    fewest, oftenest = binomtest(round(again.share * again.images), again.images).proportion_ci(1 - 2 * TAIL)
    ends = (
        saved - math.hypot(saved - least, oftenest - again.share),
        saved + math.hypot(most - saved, again.share - fewest),
    )
    return row | dict(zip(TIME_SAVED, (saved, *ends), strict=True))


def _compared(rounds: Sequence[dict[Method, Timing]], method: Method, base: Method, new_tokens: float) -> Row:
    own, beside, all_of_base = (
        np.array([list(vars(each[whose]).values()) for each in rounds if among in each])
        for whose, among in ((method, method), (base, method), (base, base))
    )
    counts = np.array([1, 1, new_tokens - 1])
    spent, of_base = own @ counts, beside @ counts
    most, least = (1 - end.item() for end in student_interval(spent[:, None], of_base[:, None], TAIL))
    # On the scale of all of base's rounds, so that the times of different settings can be compared.
    parts = own.mean(0) * (all_of_base @ counts).mean() / of_base.mean()
    values = (*parts.tolist(), float(parts @ counts), float(1 - spent.sum() / of_base.sum()), least, most, len(own))
    return dict(zip(COLUMNS, (*values, float(spent.min()), float(spent.max())), strict=True))


def _is_useful(row: Row) -> bool:
    saved, least, most = (row[key] for key in TIME_SAVED)
    return most < LEAST_LATENCY_SAVED or saved - least <= max(POINTS, SHARE * saved)
