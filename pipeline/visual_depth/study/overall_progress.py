"""A run's one progress bar. Jobs count by the work in them, and the time left follows from the pace so far."""

import shutil
import sys
import threading
import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from tqdm import tqdm

from visual_depth.spec.jobs import Distilling, Generating, OnModel, Shard
from visual_depth.stages.progress import WIPE, share_done
from visual_depth.store.job import Job
from visual_depth.study.estimate import duration
from visual_depth.study.plan import requests_per_sample
from visual_depth.study.stock import Foresight

SECONDS_BETWEEN_BARS, SECONDS_BETWEEN_LINES = 2, 30
# Work is counted in samples seen by a model. A job that loads none counts as one.
LOADING, REQUESTS_PER_SAMPLE = 3, 15
# Before this much is done, some of it by a model, the pace is that of the small jobs with which a run starts.
LEAST_SHARE, LEAST_WORK = 0.05, 20


def work_in(job: Job[Any], foresight: Foresight) -> float:
    settings = job.settings
    if isinstance(settings, Distilling):
        return LOADING + settings.epochs * foresight.study.datasets[settings.dataset].count("teacher")
    if isinstance(settings, Shard):
        requests = requests_per_sample(foresight, job) if isinstance(settings, Generating) else 0
        return LOADING + len(range(*settings.samples)) * (1 + requests / REQUESTS_PER_SAMPLE)
    return 2 * LOADING if isinstance(settings, OnModel) else 1


class OverallProgress:
    """A job is known by its log. `state` gives the jobs that have finished, and those that are running."""

    def __init__(
        self,
        work: Mapping[Path, float],
        state: Callable[[], tuple[Collection[Path], Collection[Path]]],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._work, self._state, self._clock = work, state, clock
        self._start = clock()
        self._done, self._done_after = 0.0, 0.0
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._show, daemon=True)

    def __enter__(self) -> None:
        self._thread.start()

    def __exit__(self, *error: object) -> None:
        self._stopped.set()
        self._thread.join()
        wipe()

    def line(self, width: int = 100) -> str:
        finished, running = self._state()
        shares = {log: share_done(log) for log in running} | dict.fromkeys(finished, 1.0)
        done, total = sum(self._work.get(log, 0) * share for log, share in shares.items()), sum(self._work.values())
        gone = self._clock() - self._start
        if done != self._done:
            self._done, self._done_after = done, gone
        news = f"{len(finished)} of {len(self._work)} jobs, {duration(gone)} gone"
        largest_begun = max((self._work.get(log, 0) for log, share in shares.items() if share), default=0)
        has_pace = done and largest_begun >= min(LOADING, max(self._work.values()))
        if has_pace and done >= min(LEAST_SHARE * total, LEAST_WORK):
            # Jobs report now and then. Between reports the clock runs down, but for the time that is overdue.
            rest = self._done_after * (total - done) / done
            news += f", about {duration(max(rest - (gone - self._done_after), rest / 2))} left"
        bar = "{percentage:3.0f}% |{bar}| " + news
        return str(tqdm.format_meter(done, total, gone, width, ascii=" #", bar_format=bar))

    def _show(self) -> None:
        """A terminal gets one bar, redrawn in place, and a file gets a line now and then."""
        redrawn = sys.stderr.isatty()
        while not self._stopped.wait(SECONDS_BETWEEN_BARS if redrawn else SECONDS_BETWEEN_LINES):
            line = self.line(min(100, shutil.get_terminal_size().columns - 1))
            sys.stderr.write(f"{WIPE}{line}\r" if redrawn else f"{line}\n")
            sys.stderr.flush()


def wipe() -> None:
    if sys.stderr.isatty():
        print(WIPE, end="", file=sys.stderr, flush=True)
