"""Timing settings beside base until it is clear what share of the time each saves.

In a round, base and some settings each give one whole reply to one sample, in a random order. A setting is compared
with base in the same rounds, so a machine that drifts slows both. `stats/time_saved.py` makes the estimate.

Under load, each gives a burst of replies instead. By Little's law, a reply then takes its mean wait divided by the
number in flight, and that is the inverse of the throughput.
"""

import math
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from visual_depth.backends.backend import Backend, Disturbed, Timing
from visual_depth.core.ask import Candidate, written_tokens
from visual_depth.core.costs import Costs, later_tokens, work_saved
from visual_depth.core.workload import Workload
from visual_depth.methods.method import Method
from visual_depth.names import BASE, TIMED
from visual_depth.requests import Request
from visual_depth.stats.time_saved import (
    Timed,
    TimeSaved,
    beyond_the_timed,
    mean_ms,
    sample_to_time,
    time_saved,
    time_saved_in_bursts,
)
from visual_depth.store.parquet import Row
from visual_depth.store.schemas import TIME_SAVED, UNDER_LOAD

COLUMNS = (
    *("vision_ms", "first_token_ms", "token_ms", "latency_ms", *TIME_SAVED),
    *("timings", "fastest_ms", "slowest_ms", "latency_source"),
)
# A smaller share of the time is not worth a change.
LEAST_LATENCY_SAVED = 0.05
FEWEST_ROUNDS, USUAL_ROUNDS = 5, 8
# A setting that may or may not save enough gets this many times the usual limit of rounds.
PATIENCE = 4
# An estimate is precise enough within this many points of the saving, or within this share of it.
POINTS, SHARE = 0.025, 0.05
DISTURBED_ROUNDS_IN_A_ROW, BUSY_SPELLS = 3, 2
# A burst has so many times the requests that are in flight.
BURST = 5
UNCHANGED = Candidate(Method())


class TimedReply(NamedTuple):
    """One timed reply, or the mean of a burst's, as a search stores it."""

    sample: str
    ms: float
    work: float
    later_tokens: float
    vision_ms: float
    decode_ms: float
    waits_ms: tuple[float, ...] = ()
    """How long each reply of a burst took."""


# The replies of one round, by the label of their setting. Base is always among them.
TimedRound = dict[str, TimedReply]
# The timed replies of one setting in one round, each with its sample.
Burst = list[tuple[str, Request, Timing]]


@dataclass
class LatencyMeter:
    """Times settings on the samples that they have answered, and keeps the rounds so that timing can go on later."""

    backend: Backend
    workload: Workload
    costs: Costs
    timed_samples: int
    """The most rounds that a setting gets, once it is clear whether it saves enough."""
    in_flight: int = 0
    """The load, or 0 for one request at a time."""
    rounds: list[TimedRound] = field(default_factory=list)
    on_round: Callable[[], object] = lambda: None
    busy_spells: int = 0
    """How often other work has made it give up."""

    def __post_init__(self) -> None:
        self._most_rounds = self.timed_samples // 3 if self.in_flight else self.timed_samples  # A burst costs more.
        self._fresh: dict[str, int] = {}
        self._estimates: dict[tuple[str, int, int], tuple[TimeSaved | None, str | None]] = {}

    def measure(self, settings: Sequence[Candidate], seconds_left: Callable[[], float] = lambda: math.inf) -> bool:
        """Times them until each estimate is clear or the machine has stayed too busy. Returns False if time ran out."""
        disturbed = 0
        while disturbed < DISTURBED_ROUNDS_IN_A_ROW and (pending := list(filter(self.needs_timing, settings))):
            # A round has two replies or more, and only its last may run past the limit.
            if seconds_left() <= self._slowest_seconds:
                return False
            try:
                self._time(*self._next_round(pending, seconds_left()))
                disturbed = 0
            except Disturbed:
                disturbed += 1
        self.busy_spells += bool(disturbed)
        return True

    @property
    def _slowest_seconds(self) -> float:
        slowest = max((reply.ms / 1000 for each in self.rounds for reply in each.values()), default=0)
        return slowest * replies_in_a_round(self.in_flight)

    def needs_timing(self, setting: Candidate) -> bool:
        """Says whether another round would help. Base alone needs one, which tells where its time goes."""
        if self.busy_spells >= BUSY_SPELLS or not self.costs.has_a_reply(setting):
            return False
        if setting == UNCHANGED:
            return not self.rounds
        saved, outlier = self._estimate(setting)
        if not saved:
            return True
        # A study of few samples can confirm nothing, so it gets no more rounds than it has samples.
        samples, fresh = len(self.costs.samples_of(UNCHANGED)), self._fresh.get(setting.label, 0)
        most = max(FEWEST_ROUNDS, min(samples, PATIENCE * self._most_rounds))
        if outlier:
            return fresh < most + FEWEST_ROUNDS
        if self.is_unclear(setting):
            return fresh < most
        is_rough = saved.high >= LEAST_LATENCY_SAVED and saved.timing_error > max(POINTS, SHARE * saved.share)
        return is_rough and len(self._rounds_of(setting.label)) < min(most, self._most_rounds)

    def is_unclear(self, setting: Candidate) -> bool:
        """Says whether the clock's noise leaves it open if the setting saves enough."""
        saved, _ = self._estimate(setting)
        if not saved or not saved.low < LEAST_LATENCY_SAVED <= saved.high:
            return False
        return saved.timing_error > max(POINTS, (saved.high - saved.low) / 4)

    def needs_another_run(self, settings: Iterable[Candidate]) -> bool:
        """Says whether other work kept it from timing, or noise hides a saving that seems to be twice the least."""
        unclear = [self._estimate(each)[0] for each in settings if self.is_unclear(each)]
        is_hidden = any(each and each.share >= 2 * LEAST_LATENCY_SAVED for each in unclear)
        # A study of fewer samples gets few rounds, and would be left as unclear again.
        return bool(self.busy_spells) or (is_hidden and len(self.costs.samples_of(UNCHANGED)) >= 2 * USUAL_ROUNDS)

    def _next_round(self, pending: Sequence[Candidate], seconds: float) -> tuple[str, list[Candidate]]:
        """Chooses a sample for one of the settings, and the others that it serves too and that there is time for."""
        outliers = {each.label: self._estimate(each)[1] for each in pending}
        first = next((each for each in pending if outliers[each.label]), pending[len(self.rounds) % len(pending)])
        samples = self.costs.samples_of(first)
        sample = outliers[first.label] or samples[sample_to_time(self.costs.mix(first), len(self.rounds))]
        needed = set(samples) if self.in_flight else {sample}
        joining = [
            each
            for each in pending
            if each != first and outliers[each.label] in (None, sample) and needed <= {*self.costs.samples_of(each)}
        ]
        slowest = self._slowest_seconds
        # Base and the first setting take two of the replies that there is time for.
        return sample, [first, *(each for index, each in enumerate(joining) if (index + 3) * slowest < seconds)]

    def _time(self, sample: str, settings: Sequence[Candidate]) -> None:
        """Runs one round. An adapter is merged where it is deployed, so its setting is timed without it."""
        methods = list(dict.fromkeys(each.method for each in (UNCHANGED, *settings)))
        methods = random.Random(len(self.rounds)).sample(methods, len(methods))
        if self.in_flight:
            bursts = self._under_load(methods, self.costs.samples_of(settings[0]))
        else:
            request = self.workload.request(sample, Method())
            bursts = {key: [(sample, request, own)] for key, own in self.backend.time(request, methods).items()}
        if any(timing.reply.failure for *_, timing in bursts[Method()]):
            raise Disturbed("base failed while it was timed")
        labelled = {BASE: UNCHANGED} | {each.label: each for each in settings if each != UNCHANGED}
        self.rounds.append(
            {label: self._as_stored(each, bursts[each.method], bursts[Method()]) for label, each in labelled.items()}
        )
        self._fresh |= {label: self._fresh.get(label, 0) + 1 for label in labelled}
        self.on_round()

    def _under_load(self, methods: Sequence[Method], samples: Sequence[str]) -> dict[Method, Burst]:
        """Has each setting answer one burst of the same samples, which goes on where the last round's ended."""
        size, bursts = replies_in_a_round(self.in_flight), {}
        names = [samples[(len(self.rounds) * size + index) % len(samples)] for index in range(size)]
        for method in methods:
            asked = {replace(self.workload.request(name, method), copy=index): name for index, name in enumerate(names)}
            timings = self.backend.time_under_load(list(asked), self.in_flight)
            bursts[method] = [(asked[request], request, timing) for request, timing in timings.items()]
        return bursts

    def _as_stored(self, setting: Candidate, burst: Burst, of_base: Burst) -> TimedReply:
        replies = []
        for (sample, request, timing), (*_, base) in zip(burst, of_base, strict=True):
            if timing.reply.failure:  # A failure may be quick, but it leaves base to give the reply.
                timing = replace(base, ms=base.ms + timing.ms)
            tokens = later_tokens(timing.reply.trace, written_tokens(timing.reply, request.strategy))
            replies.append((timing.ms, self.costs.size(setting, sample)[0], tokens, timing.vision_ms, timing.decode_ms))
        ms, work, tokens_after, vision_ms, decode_ms = np.mean(replies, axis=0).tolist()
        waits = tuple(each[0] for each in replies) if self.in_flight else ()
        return TimedReply(burst[0][0], ms / (self.in_flight or 1), work, tokens_after, vision_ms, decode_ms, waits)

    def _rounds_of(self, label: str) -> list[TimedRound]:
        return [each for each in self.rounds if label in each]

    def _estimate(self, setting: Candidate) -> tuple[TimeSaved | None, str | None]:
        """Returns its saving if it has had enough rounds, and any sample that is unlike all that it was timed on."""
        rounds, samples = self._rounds_of(setting.label), self.costs.samples_of(setting)
        if len(rounds) < FEWEST_ROUNDS:
            return None, None
        if (key := (setting.label, len(rounds), len(samples))) not in self._estimates:
            own, base = _timed(rounds, setting.label), _timed(rounds, BASE)
            if self.in_flight:  # Each burst is a draw from the samples, so nothing is extrapolated.
                return time_saved_in_bursts(own.ms, base.ms), None
            # A reply that came out otherwise when it was timed still counts as tried.
            mix, timed = self.costs.mix(setting), {each[BASE].sample for each in rounds}
            tried = np.hstack([mix.own, mix.base])[[name in timed for name in samples]]
            outlier = beyond_the_timed(np.vstack([np.hstack([own.sizes, base.sizes]), tried]), mix)
            self._estimates[key] = time_saved(own, base, mix), None if outlier is None else samples[outlier]
        return self._estimates[key]

    def rows(self, settings: Sequence[Candidate]) -> list[Row]:
        """Returns the rows of `Costs`, with the COLUMNS of time. Those are null for a setting that was not timed."""
        base, *rows = (row | dict.fromkeys(COLUMNS) for row in self.costs.rows(settings))
        if self.rounds:
            mix, timed = self.costs.mix(UNCHANGED), _timed(self.rounds, BASE)
            whole = float(timed.ms.mean()) if self.in_flight else mean_ms(timed, mix.base, mix.weights)
            base |= self._columns(BASE, whole, TimeSaved(0, 0, 0, 0))
            for setting, row in zip(settings, rows, strict=True):
                if saved := self._estimate(setting)[0]:
                    row |= self._columns(setting.label, whole * (1 - saved.share), saved)
        return [base, *rows]

    def _columns(self, label: str, whole_ms: float, saved: TimeSaved) -> Row:
        """Returns the COLUMNS of one setting. The parts are those of its timed replies, scaled to `whole_ms`."""
        replies = [each[label] for each in self._rounds_of(label)]
        spent, tokens = [each.ms for each in replies], sum(each.later_tokens for each in replies)
        vision, decode = (sum(getattr(each, part) for each in replies) for part in ("vision_ms", "decode_ms"))
        parts = [whole_ms * ms / sum(spent) for ms in (vision, sum(spent) - vision - decode)]
        values = (*parts, decode / tokens if tokens else 0, whole_ms, *saved[:3], len(spent), min(spent), max(spent))
        row = dict(zip(COLUMNS, (*values, TIMED), strict=True))
        if waits := [wait for each in replies for wait in each.waits_ms]:
            load = (self.in_flight, 1000 / whole_ms, *np.percentile(waits, [50, 95]).tolist())
            row |= dict(zip(UNDER_LOAD, load, strict=True))
        return row


def replies_in_a_round(in_flight: int) -> int:
    """Returns how many replies each side gives in one round under this load."""
    return BURST * in_flight or 1


def _timed(rounds: Iterable[TimedRound], label: str) -> Timed:
    replies = [each[label] for each in rounds]
    return Timed(
        np.array([(each.work, each.later_tokens) for each in replies]), np.array([each.ms for each in replies])
    )


def expected_time_saved(row: Mapping[str, float], base: Mapping[str, float]) -> float:
    """Returns what a setting would save if each part of base's time shrank as its FLOPs do, at base's reply length."""
    if not base.get("vision_ms") or row["flops_saved"] is None or "vision_gflops" not in row:
        return work_saved(row)
    spent = {
        ("vision_gflops",): base["vision_ms"],
        ("prefill_gflops", "scoring_gflops"): base["first_token_ms"],
        ("decode_gflops",): base["latency_ms"] - base["vision_ms"] - base["first_token_ms"],
    }
    saved = (
        ms * (1 - sum(row.get(key) or 0 for key in keys) / whole)
        for keys, ms in spent.items()
        if (whole := sum(base.get(key) or 0 for key in keys))
    )
    return float(sum(saved) / base["latency_ms"])
