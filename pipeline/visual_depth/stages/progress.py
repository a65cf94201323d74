"""Progress as whole lines, which stay readable when jobs run side by side and in a cluster's logs."""

import logging
import time
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from tqdm import tqdm

from visual_depth.store.job import Job

Item = TypeVar("Item")
SECONDS_BETWEEN_LINES = 15
LINE = "{n_fmt}/{total_fmt} {unit}, {elapsed} gone, {remaining} left"


def report(job: Job[Any], news: str) -> None:
    logging.getLogger(__name__).info("  %s: %s", job.output().relative_to(job.root).with_suffix(""), news)


class Progress:
    def __init__(self, job: Job[Any], total: int, unit: str) -> None:
        self._job, self._total, self._unit = job, total, unit
        self._done = 0
        self._start = self._shown = time.monotonic()

    def advance(self, count: int = 1) -> None:
        self._done += count
        now = time.monotonic()
        if now - self._shown > SECONDS_BETWEEN_LINES and self._done < self._total:
            self._shown = now
            line = tqdm.format_meter(self._done, self._total, now - self._start, unit=self._unit, bar_format=LINE)
            report(self._job, line)


def with_progress(job: Job[Any], items: Sequence[Item], unit: str) -> Iterator[Item]:
    progress = Progress(job, len(items), unit)
    for item in items:
        yield item
        progress.advance()
