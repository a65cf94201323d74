"""What share of base's time each setting saves, with its 95% interval.

In each round, base and the settings answer one sample in a new order. A setting is compared with base's time in the
same round, so a machine that drifts slows both. It stays in the rounds until its interval is useful.
"""

import random
from collections.abc import Sequence
from itertools import cycle

import numpy as np

from visual_depth.backends.backend import Backend, Disturbed, Timing
from visual_depth.methods.method import Method
from visual_depth.requests import Turn
from visual_depth.stats.bounds import student_interval
from visual_depth.store.parquet import Row
from visual_depth.store.schemas import TIME_SAVED

COLUMNS = ("vision_ms", "first_token_ms", "token_ms", "latency_ms", *TIME_SAVED, "timings")
# A smaller share of the time is not worth a change.
LEAST_LATENCY_SAVED = 0.05
FEWEST_ROUNDS, USUAL_ROUNDS, MOST_ROUNDS = 5, 8, 30
# An interval is narrow enough within this many points of the saving, or within this share of it.
POINTS, SHARE = 0.025, 0.1
DISTURBED_ROUNDS_IN_A_ROW = 3
# On each side. It is under 2.5% since stopping when an interval is narrow favours those that are narrow by luck.
TAIL = 0.0125


def latencies(
    backend: Backend, turns: Sequence[Turn], methods: Sequence[Method], new_tokens: float, samples: int
) -> dict[Method, Row]:
    """The COLUMNS of each of `methods`, of which base is the first. Empty if the machine stayed too busy.

    A study of few `samples` can confirm nothing, so it gets no more rounds than it has samples.
    """
    (base, *wanted), shuffler, disturbed = methods, random.Random(0), 0
    most, rounds = min(max(samples, FEWEST_ROUNDS), MOST_ROUNDS), list[dict[Method, Timing]]()
    for turn in cycle(turns):
        try:
            rounds.append(backend.time(turn, shuffler.sample([base, *wanted], 1 + len(wanted))))
            disturbed = 0
        except Disturbed:
            disturbed += 1
        if len(rounds) >= FEWEST_ROUNDS:
            wanted = [each for each in wanted if not _is_useful(_compared(rounds, each, base, new_tokens))]
        if len(rounds) >= (most if wanted else FEWEST_ROUNDS) or disturbed == DISTURBED_ROUNDS_IN_A_ROW:
            break
    if len(rounds) < FEWEST_ROUNDS:
        return {}
    return {method: _compared(rounds, method, base, new_tokens) for method in methods}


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
    return dict(zip(COLUMNS, values, strict=True))


def _is_useful(row: Row) -> bool:
    saved, least, most = (row[key] for key in TIME_SAVED)
    return most < LEAST_LATENCY_SAVED or saved - least <= max(POINTS, SHARE * saved)
