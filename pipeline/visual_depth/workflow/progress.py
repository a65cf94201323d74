"""What a run says: one progress bar while it lasts, and at the end its answer and the next command."""

import re
import shlex
import shutil
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import polars as pl
from tqdm import tqdm

from visual_depth.core.stored_answer import StoredAnswer
from visual_depth.errors import InputError
from visual_depth.report import advice
from visual_depth.report.interim import write_interim_report
from visual_depth.study import layout
from visual_depth.study.job import Job
from visual_depth.study.layout import table_path
from visual_depth.study.schedules import OnSettings
from visual_depth.workflow.work import MODEL_JOB
from visual_depth.workflow.workers import WIPE

SECONDS_BETWEEN_BARS, SECONDS_BETWEEN_LINES = 2, 30
# Before this much is done, some of it by a model, the pace is that of the small jobs with which a run starts.
LEAST_SHARE, LEAST_WORK = 0.05, 20
# What a job's `counter` writes into its log.
COUNTED = re.compile(rb" done ([\d.]+)/([1-9]\d*) ")
LOG_TAIL = 20_000
MOST_OTHERS = 8


class OverallProgress:
    """A run's progress bar. Jobs count by the `work` in them, and the time left follows from the pace so far.

    A job is known by its log. `state` gives the jobs that have finished, and those that are running.
    """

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
        has_pace = done and largest_begun >= min(MODEL_JOB, max(self._work.values()))
        if has_pace and done >= min(LEAST_SHARE * total, LEAST_WORK):
            # Jobs report now and then. Between reports the clock runs down, but for the time that is overdue.
            rest = self._done_after * (total - done) / done
            news += f", about {duration(max(rest - (gone - self._done_after), rest / 2))} left"
        bar = "{percentage:3.0f}% |{bar}| " + news
        return str(tqdm.format_meter(done, total, gone, width, ascii=" #", bar_format=bar))

    def _show(self) -> None:
        """Redraws one bar in a terminal, or writes a line to a file now and then."""
        redrawn = sys.stderr.isatty()
        while not self._stopped.wait(SECONDS_BETWEEN_BARS if redrawn else SECONDS_BETWEEN_LINES):
            line = self.line(min(100, shutil.get_terminal_size().columns - 1))
            sys.stderr.write(f"{WIPE}{line}\r" if redrawn else f"{line}\n")
            sys.stderr.flush()


def wipe() -> None:
    if sys.stderr.isatty():
        print(WIPE, end="", file=sys.stderr, flush=True)


def share_done(log: Path) -> float:
    """Returns the share that a running job has done, by the last count in its log."""
    try:
        counts = COUNTED.findall(log.read_bytes()[-LOG_TAIL:])
    except OSError:  # It has not started.
        return 0
    return float(counts[-1][0]) / int(counts[-1][1]) if counts else 0


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 90 * 60 else f"{seconds / 3600:,.1f} h"


def closing_lines(root: Path, current: Collection[str]) -> list[str]:
    """Returns a run's last lines. `current` holds the files that it made or found up to date; others may be stale."""
    lines, steps = [], []
    if (table := table_path("best_setting")) in current:
        answers = StoredAnswer.all_in(pl.read_parquet(root / table, glob=False))
        lines = [line for answer in answers for line in _in_lines(answer)]
        steps = list(_after_best_setting(root, answers))
    elif (table := table_path("recommendation")) in current:
        recommendation = pl.read_parquet(root / table, glob=False)
        cards = [root / layout.path(layout.MODEL, model=model) for model in recommendation["model"].unique()]
        layers = dict(pl.read_parquet(card, glob=False)["model", "layers"].row(0) for card in cards)
        for each in advice.advise(recommendation, layers):
            lines += [f"{each.model}: {verdict.headline}" for verdict in each.verdicts]
        steps = [
            "visual-depth init my.yaml --model MODEL --data PATH   # find the best saving on your data, by any method"
        ]
    lines += [f"{name}: {root / path}" for name, path in _shown(current)]
    return lines + [f"Next: {step}" for step in steps]


def _in_lines(answer: StoredAnswer) -> list[str]:
    others = answer.others
    if len(others) > MOST_OTHERS:
        others[MOST_OTHERS - 1 :] = [f"The report has {len(others) - MOST_OTHERS + 1} more lines."]
    first, *sentences = filter(None, [answer.about_base, answer.headline, *answer.details])
    opening = f"{answer.lead['model']} on {answer.lead['dataset']}: {first}"
    return [opening, *(f"  {each}" for each in sentences), *(f"  - {each}" for each in others)]


def answers_so_far(root: Path, unfinished: Iterable[Job]) -> Iterator[str]:
    """Yields the answers that the jobs of a stopped run have reached, and writes them into a report."""
    answers = []
    for job in (job for job in unfinished if isinstance(job, OnSettings)):
        with suppress(InputError):  # A damaged state is reported by its job.
            answers += [StoredAnswer(rows)] if (rows := job.answer_so_far()) else []
    for answer in answers:
        yield from ("The answer so far:", *_in_lines(answer))
    if any(answer.lead["recommended"] for answer in answers):
        yield "To settle for it, give the config `search: {minutes: 0}` and run again."
    if answers:
        yield f"Report: {write_interim_report(root, answers)}"


def _shown(current: Collection[str]) -> Iterator[tuple[str, str]]:
    if any(path.startswith("figures/") for path in current):
        yield "Figures", "figures"
    if layout.REPORT["page"] in current:
        yield "Report", layout.REPORT["page"]


def _after_best_setting(root: Path, answers: list[StoredAnswer]) -> Iterator[str]:
    leads = [answer.lead for answer in answers]
    several = [key for key in ("model", "dataset") if len({row[key] for row in leads}) > 1]
    for row in leads:
        if row["recommended"]:
            folder = "-".join(["best", *(row[key] for key in several)])
            options = [f"--{key}={row[key]}" for key in several]
            yield shlex.join(["visual-depth", "export", str(root), folder, "--best", *options])
        elif row["n_needed"]:
            yield f"give {row['dataset']} {row['n_needed']:,} samples and a `limit` that allows them, and run again"
    if not any(row["recommended"] or row["n_needed"] for row in leads):
        command = shlex.join(["visual-depth", "table", str(root), "methods", "--long"])
        yield f"{command}   # what each setting keeps and saves"
