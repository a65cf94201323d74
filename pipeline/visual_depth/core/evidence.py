"""The replies, scores and costs on which a verdict rests: gathered as a schedule asks, or read from a study's files."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import polars as pl

from visual_depth.backends.backend import Backend
from visual_depth.core.ask import AnswerBatches, Candidate, RepliesInMemory, ask
from visual_depth.core.costs import Costs
from visual_depth.core.latency import UNCHANGED, LatencyMeter
from visual_depth.core.savings import Savings, savings_of
from visual_depth.core.score import Quality, Scorer
from visual_depth.core.subsets import subset_totals
from visual_depth.core.workload import Workload
from visual_depth.names import BASE
from visual_depth.requests import Reply, Request
from visual_depth.scoring.conventions import Conventions
from visual_depth.stats.noninferiority import Totals
from visual_depth.store.parquet import Row
from visual_depth.store.replies import ReplyStore


class Round(NamedTuple):
    """One step of a schedule."""

    images: Mapping[str, int] = {}
    """How many entries of the order each of some settings and controls is to have answered."""
    timed: Sequence[str] = ()
    """The settings that are then timed."""


class Coverage(NamedTuple):
    """Which data a verdict is about."""

    images: int
    """How many images base has answered."""
    total_images: int
    source: str | None
    ran_out_of_time: bool = False


@dataclass(frozen=True)
class Evidence:
    """All that is known of the settings at one moment."""

    quality: Quality
    totals: Mapping[str, Totals]
    costs: Sequence[Row]
    """Base's row of costs, and then that of each setting that has answered."""
    coverage: Coverage
    embedder_warnings: Sequence[str] = ()
    was_busy: bool = False
    """Whether other work on the machine kept a setting from being timed."""
    orders: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The images that each setting has answered, where their order matters."""
    declared: Collection[str] = ()
    """All the subsets of the data, some of which may not have come up yet."""

    def subsets(self, label: str) -> dict[str, Totals]:
        return subset_totals(self.quality, label, self.orders.get(label), self.declared)

    @cached_property
    def savings(self) -> dict[str, Savings]:
        base, *rows = self.costs
        return {each.label: each for each in savings_of(base, [row for row in rows if row["setting"] in self.totals])}


@dataclass
class Stored:
    """The evidence that a study's jobs have gathered beforehand, which leaves a round nothing to do."""

    quality: Quality
    costs: Sequence[Row]
    embedder_warnings: Sequence[str] = ()
    source: str | None = None

    @property
    def labels(self) -> list[str]:
        return [row["setting"] for row in self.costs[1:]]

    def collect(self, round: Round) -> Evidence:
        images = self.quality.bases.filter("has_image")["image"].n_unique()
        coverage = Coverage(images, images, self.source)
        was_busy = any(row["latency_saved"] is None and not row.get("ignored") for row in self.costs)
        return Evidence(self.quality, self.quality.totals(), self.costs, coverage, self.embedder_warnings, was_busy)


@dataclass
class Collector:
    """Asks a backend for a round's replies, scores them, and times its settings."""

    backend: Backend
    workload: Workload
    settings: dict[str, Candidate]
    """The settings by their labels. A schedule may add to them."""
    scorer: Scorer
    timed_samples: int
    store: ReplyStore | RepliesInMemory = field(default_factory=RepliesInMemory)
    deadline: float = math.inf
    """The time of `time.monotonic` after which no reply is begun. The first image is answered in any case."""
    default_metric: str | None = None
    """The metric, once base's replies have chosen it and a schedule has fixed it."""
    on_round: Callable[[int, int, int], object] = lambda first, last, replies: None
    """A callback for a round's start, with base's images before and after it, and its number of replies."""
    in_flight: int = 0
    """The load under which settings are timed, or 0 for one request at a time."""

    def __post_init__(self) -> None:
        self.replies: dict[str, list[Row]] = defaultdict(list)
        """The rows of each sample, base's first."""
        self.answered: dict[str, int] = {}
        """How many entries of the order each setting and control has answered."""
        self._costs, self._scores = Costs(self.backend, self.workload), list[pl.DataFrame]()
        self.meter = LatencyMeter(self.backend, self.workload, self._costs, self.timed_samples, self.in_flight)
        self.conventions, self._slowest_seconds, self._sent = Conventions(), 0.0, 0

    @property
    def labels(self) -> list[str]:
        return list(self.settings)

    @property
    def scores(self) -> pl.DataFrame:
        return pl.concat(self._scores)

    def needs_timing(self, label: str) -> bool:
        return self.meter.needs_timing(UNCHANGED if label == BASE else self.settings[label])

    def collect(self, round: Round) -> Evidence:
        """Runs as much of the round as there is time for, and returns all the evidence so far."""
        order = self.workload.order
        due = {name: range(self.answered.get(name, 0), min(count, len(order))) for name, count in round.images.items()}
        if due := {name: own for name, own in due.items() if own}:
            self._ask(due)
        tried = [setting for label, setting in self.settings.items() if label in self.answered]
        ignored = {row["setting"] for row in self._costs.rows(tried) if row.get("ignored")} if round.timed else ()
        timed = [self.settings.get(label, UNCHANGED) for label in round.timed if label not in ignored]
        had_time = self.meter.measure([each for each in timed if each in (UNCHANGED, *tried)], self._seconds_left)
        is_late = not had_time or self._seconds_left() <= 0

        seen = self.workload.images.intersection(order[: max(self.answered.values())])
        coverage = Coverage(len(seen), len(self.workload.images), self.workload.source, is_late)
        quality, totals, warnings = self._scored
        rows, was_busy = self.meter.rows(tried), bool(self.meter.busy_spells)
        return Evidence(quality, totals, rows, coverage, warnings, was_busy, self._orders, self.workload.subsets)

    def _seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def _ask(self, due: Mapping[str, range]) -> None:
        workload, first = self.workload, max(self.answered.values(), default=0)
        indices = sorted({index for own in due.values() for index in own})
        sizes = {index: len(workload.places[workload.order[index]]) for index in indices}
        last = max(first, indices[-1] + 1)
        self.on_round(first, last, sum(sizes[index] for own in (*due.values(), range(first, last)) for index in own))
        if not self.answered and math.isfinite(self.deadline):
            self._take(due, indices[:1], self.backend.answer)
            indices = indices[1:]
        self._take(due, indices, self._answer_in_time if math.isfinite(self.deadline) else self.backend.answer)
        self.__dict__.pop("_scored", None)

    def _take(self, due: Mapping[str, range], indices: Sequence[int], answer: AnswerBatches) -> None:
        """Asks about these entries of the order, and keeps those that were answered in full."""
        workload, rows, is_new = self.workload, list[Row](), list[bool]()
        within = (
            {name: range(max(own.start, indices[0]), min(own.stop, indices[-1] + 1)) for name, own in due.items()}
            if indices
            else {}
        )
        samples = ask(answer, workload.requests(self.settings, within), workload.model.layers, self.store)
        for index in indices:
            count = len(workload.places[workload.order[index]])
            if len(of_image := list(islice(samples, count))) < count:
                break
            for own in of_image:
                kept = self.replies[own[0]["sample"]]
                # Base's reply comes again with each later setting, which is scored against it.
                is_new += [not kept, *[True] * (len(own) - 1)]
                kept += own[bool(kept) :]
                rows += own
            self.answered |= {name: index + 1 for name, own in due.items() if index in own}
        if rows:
            self._costs.add(rows)
            self._score(rows, is_new)

    def _score(self, rows: list[Row], is_new: list[bool]) -> None:
        """Scores the new rows, and the earlier ones again if the new ones change how dates or coordinates are read."""
        every_row = [row for own in self.replies.values() for row in own]
        if (conventions := Conventions.of(every_row, self.scorer.follows_the_image)) != self.conventions:
            self.conventions, self._scores, rows, is_new = conventions, [], every_row, [True] * len(every_row)
        self._scores.append(self.scorer.scores(rows, self._bases, conventions).filter(is_new))

    def _answer_in_time(self, requests: list[Request]) -> Iterator[dict[Request, Reply]]:
        """Answers in batches that shrink as the deadline nears, so that at most one reply runs past it."""
        while requests and (left := self._seconds_left()) > 0:
            size = max(1, min(4 * self._sent, int(left / 2 / max(self._slowest_seconds, 1e-9))))
            batch, requests, started = requests[:size], requests[size:], time.monotonic()
            yield from self.backend.answer(batch)
            self._slowest_seconds = max(self._slowest_seconds, (time.monotonic() - started) / len(batch))
            self._sent += len(batch)

    @property
    def _bases(self) -> list[Row]:
        return [rows[0] for rows in self.replies.values()]

    @property
    def _orders(self) -> dict[str, list[str]]:
        scored = self.workload.order[: self.workload.scored_entries]
        return {name: scored[:count] for name, count in self.answered.items()}

    @cached_property
    def _scored(self) -> tuple[Quality, dict[str, Totals], list[str]]:
        workload = self.workload
        quality = self.scorer.quality(self.scores, workload.weights, self.default_metric)
        totals = quality.totals(self._orders, workload.most_rows)
        sized = {label: replace(own, heaviest=max(own.heaviest, workload.heaviest)) for label, own in totals.items()}
        return quality, sized, list(self.scorer.remarks(self._bases))
