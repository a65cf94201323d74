"""Progress as whole lines, which stay readable when jobs run side by side and in a cluster's logs."""

import logging
import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

from tqdm import tqdm

from visual_depth.stages.job import Job

Item = TypeVar("Item")
SECONDS_BETWEEN_LINES = 15
LINE = "{n_fmt}/{total_fmt} {unit}, {elapsed} gone, {remaining} left"


def report(job: Job, news: str) -> None:
    logging.getLogger(__name__).info("  %s: %s", job.outputs[0].relative_to(job.root).with_suffix(""), news)


def with_progress(job: Job, items: Sequence[Item], unit: str) -> Iterator[Item]:
    start = shown = time.monotonic()
    for done, item in enumerate(items, 1):
        yield item
        now = time.monotonic()
        if now - shown > SECONDS_BETWEEN_LINES and done < len(items):
            shown = now
            report(job, tqdm.format_meter(done, len(items), now - start, unit=unit, bar_format=LINE))
