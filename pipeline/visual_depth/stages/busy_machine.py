"""Noticing that other programs took the CPU while a job was timing its model."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil
import torch

from visual_depth.stages.progress import report
from visual_depth.store.job import Job

BUSY = "other work took the CPU while latency was timed, so it is unreliable. To time it again, delete this file"
# Of one core.
TOLERATED = 0.3


def is_disturbed(own: float, in_use: float, threads: int, cores: int) -> bool:
    """`own` and `in_use` are the mean numbers of cores that the job and the whole machine kept busy.

    A job that waits for a GPU keeps a core busy too. So do threads that wait for each other, which on too few cores
    makes a timing many times too slow, while the job's own use looks healthy.
    """
    return own < 1 - TOLERATED or in_use - own > max(0, cores - threads) + TOLERATED


@contextmanager
def warnings_of_timing(job: Job[Any], device: torch.device) -> Iterator[list[str]]:
    """The list is filled when the block ends."""
    warnings: list[str] = []
    started, worked = time.perf_counter(), time.process_time()
    psutil.cpu_percent()  # The next call gives the mean since this one.
    yield warnings
    own, cores = (time.process_time() - worked) / (time.perf_counter() - started), psutil.cpu_count() or 1
    threads = torch.get_num_threads() if device.type == "cpu" else 1
    if is_disturbed(own, cores * psutil.cpu_percent() / 100, threads, cores):
        warnings.append(BUSY)
        report(job, f"warning: {BUSY}")
