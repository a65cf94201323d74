"""Noticing that other work on the machine has disturbed a timing, and taking it again."""

import os
import time
from collections.abc import Callable
from typing import TypeVar

import psutil

from visual_depth.backends.backend import Disturbed

Result = TypeVar("Result")
ATTEMPTS = 3
# Other work may take this share of one core.
TOLERATED = 0.3
# The system counts a core's use in hundredths of a second, which tells nothing of a shorter stretch.
SHORTEST_WATCHED_SECONDS = 0.15


def undisturbed(work: Callable[[], Result], threads: int) -> Result:
    """Returns the result of the first attempt in which its `threads` had their cores, or raises `Disturbed`."""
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
    """Says whether a job lacked cores. `own` and `in_use` are the mean numbers that it and the machine kept busy.

    A job that waits for a GPU keeps a core busy too. So do threads that wait for each other, which on too few cores
    makes a timing many times too slow, while the job's own use looks healthy.
    """
    return own < 1 - TOLERATED or in_use - own > max(0, cores - threads) + TOLERATED
