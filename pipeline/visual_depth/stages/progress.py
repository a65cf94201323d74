"""What a job says as it runs. Its count of work done goes to its log alone, where the run's one bar reads it."""

from __future__ import annotations

import logging
import re
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from tqdm import tqdm

if TYPE_CHECKING:  # A job's process reads this file before it has set its libraries' threads.
    from visual_depth.store.job import Job

Item = TypeVar("Item")
SECONDS_BETWEEN_LINES = 5
LINE = "done {n}/{total} {unit}, {elapsed} gone, {remaining} left"
COUNT = re.compile(rb" done (\d+)/([1-9]\d*) ")
# The bar leaves the cursor at its start, so whoever writes next wipes it with this.
WIPE = "\x1b[K"


def terminal_handler() -> logging.Handler:
    handler = logging.StreamHandler()
    handler.setLevel(logging.INFO)
    handler.setFormatter(logging.Formatter(WIPE * sys.stderr.isatty() + "%(message)s"))
    return handler


def report(job: Job[Any], news: str, level: int = logging.INFO) -> None:
    logging.getLogger(__name__).log(level, "  %s: %s", job.output().relative_to(job.root).with_suffix(""), news)


class Progress:
    def __init__(self, job: Job[Any], total: int, unit: str) -> None:
        self._job, self._total, self._unit = job, total, unit
        self._done = 0
        self._start = self._shown = time.monotonic()

    def advance(self, count: int = 1) -> None:
        self._done += count
        now = time.monotonic()
        if now - self._shown >= SECONDS_BETWEEN_LINES:
            self._shown = now
            line = tqdm.format_meter(self._done, self._total, now - self._start, unit=self._unit, bar_format=LINE)
            report(self._job, line, logging.DEBUG)


def with_progress(job: Job[Any], items: Sequence[Item], unit: str) -> Iterator[Item]:
    progress = Progress(job, len(items), unit)
    for item in items:
        yield item
        progress.advance()


def share_done(log: Path) -> float:
    """By the last count in a running job's log."""
    try:
        counts = COUNT.findall(log.read_bytes())
    except OSError:  # It has not started.
        return 0
    return int(counts[-1][0]) / int(counts[-1][1]) if counts else 0
