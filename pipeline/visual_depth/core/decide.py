"""Which settings are confirmed to keep enough of base's quality, and which of them is the one to use."""

import json
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

from visual_depth.config.sections import Recommendation
from visual_depth.core.latency import LEAST_LATENCY_SAVED
from visual_depth.core.score import Quality
from visual_depth.names import ANY_ENGINE, BASE, OUR_RUNTIME
from visual_depth.stats.promise import (
    Promise,
    Totals,
    fewest_images,
    most_kept,
    outlook_for,
    samples_needed,
    shares_kept,
    walk,
)
from visual_depth.store.parquet import Row
from visual_depth.store.schemas import TIME_SAVED

UNTIMED = "other work kept the machine too busy to time anything; run again when it is idle"
# With fewer images, nothing is said against a setting either.
FEWEST_TO_REJECT = 10
NO_CHANGE, NO_ANSWER, TOO_FEW = "Change nothing.", "No answer.", "Too little evidence to tell."
FASTER = f"saves at least {LEAST_LATENCY_SAVED:.0%} of the time"
NONE_TRIED = "was tried."
NO_SETTING = {ANY_ENGINE: "No lower resolution", OUR_RUNTIME: "No setting for visual-depth's runtime"}
UNCONFIRMED = {"confirmed": False, "recommended": False, "n_needed": None}
Minimise = Literal["latency", "flops"]


@dataclass(frozen=True)
class Candidate:
    """A setting with its price."""

    label: str
    method: str
    series: str
    """Settings of one series are tested in turn, from the costliest to the cheapest."""
    runs_in: str
    flops_saved: float
    latency_saved: float
    latency_saved_low: float
    latency_saved_high: float

    @classmethod
    def of(cls, price: Row, series: str, runs_in: str) -> Self:
        savings = (price[key] for key in ("flops_saved", *TIME_SAVED))
        return cls(price["setting"], price.get("method", "Cut"), series, runs_in, *savings)

    def saved(self, minimise: Minimise) -> tuple[float, float]:
        """A saving in time counts only as far as its interval's lower end."""
        both = (self.latency_saved_low, self.flops_saved)
        return both if minimise == "latency" else both[::-1]


def promise_of(bar: Recommendation) -> Promise:
    return Promise(bar.retain, bar.confidence, bar.looks)


def candidates_of(prices: Sequence[Row]) -> list[Candidate]:
    """From the rows that `price` gave."""
    tried = [(json.loads(row["entry"]), bool(row["adapted"])) for row in prices]
    return [Candidate.of(row, series, row["runs_in"]) for row, series in zip(prices, series_of(tried), strict=True)]


def series_of(tried: Sequence[tuple[Mapping[str, Any], bool]]) -> list[str]:
    """For each entry, adapted or not. A series is a method or a combination of methods, with adapters or without.

    Where both halves of a combination vary, FLOPs say little about which setting keeps more, and an early failure
    would rule out good ones. So there each setting of the first half gets a series of its own.
    """
    kinds = [(*_methods_in(entry), adapted) for entry, adapted in tried]
    pairs = defaultdict(list)
    for kind, (entry, _) in zip(kinds, tried, strict=True):
        if entry["use"] == "Then":
            pairs[kind].append((str(entry["first"]), str(entry["second"])))
    return [
        f"{kind} {entry['first'] if _is_grid(pairs[kind]) else ''}"
        for kind, (entry, _) in zip(kinds, tried, strict=True)
    ]


def _is_grid(pairs: Sequence[tuple[str, str]]) -> bool:
    """Pairs whose first halves never repeat are one range already."""
    return 1 < len({first for first, _ in pairs}) < len(pairs) and len({second for _, second in pairs}) > 1


def _methods_in(entry: Mapping[str, Any]) -> list[str]:
    return [*_methods_in(entry["first"]), *_methods_in(entry["second"])] if entry["use"] == "Then" else [entry["use"]]


@dataclass(frozen=True)
class Assessed:
    candidate: Candidate
    retained: float
    low: float
    """The least of its own bound and those of the costlier settings, all of which must clear the bar."""
    confirmed: bool
    promising: bool
    """Its mean keeps enough, as do those of the costlier settings of its series."""
    columns: list[int]
    """In the totals: its own, and then those of the costlier settings."""


class Decision:
    """`totals` has a column for each candidate, and base must have scored somewhere.

    The series share the error rate, so the promise holds for whichever confirmed setting is then picked.
    With any of the `doubts`, none is confirmed.
    """

    def __init__(
        self, candidates: Sequence[Candidate], totals: Totals, promise: Promise, seed: int, doubts: Sequence[str] = ()
    ) -> None:
        series: dict[str, list[int]] = {}
        # By FLOPs, so that the noise of a timing cannot change what is confirmed.
        for column in sorted(range(len(candidates)), key=lambda column: candidates[column].flops_saved):
            series.setdefault(candidates[column].series, []).insert(0, column)
        self.totals, self.promise, self._seed = totals, promise.shared_among(len(series)), seed
        self.doubts = doubts
        self._by_setting = promise.shared_among(len(candidates))
        retained, low = shares_kept(totals, self.promise, seed)
        self.assessed: list[Assessed] = []
        """Within a series, the cheapest comes first."""
        for columns in series.values():
            found = walk(retained[columns], low[columns], promise.retain)
            for index, column in enumerate(columns):
                shares = (float(retained[column]), float(low[columns[index:]].min()))
                passed = (index >= found.confirmed_from and not doubts, index >= found.estimated_from)
                self.assessed.append(Assessed(candidates[column], *shares, *passed, columns[index:]))

    def outlook(self, assessed: Assessed) -> tuple[int | None, str]:
        """How many samples would confirm it, and that as a clause."""
        needed = samples_needed(self.totals.of(assessed.columns), 0, self.promise, self._seed)
        return needed, outlook_for(needed, len(self.totals.base), self.promise)

    def rules_out(self, settings: Sequence[Assessed]) -> bool:
        """Whether there is evidence that each falls short, and not only a lack of evidence that it does not."""
        most = most_kept(self.totals.of([each.columns[0] for each in settings]), self._by_setting, self._seed)
        return len(self.totals.base) >= FEWEST_TO_REJECT and bool((most < self.promise.retain).all())

    @property
    def too_few(self) -> str:
        """Opens a note where the samples settle nothing."""
        samples, images, fewest = self.totals.samples, len(self.totals.base), fewest_images(self.promise)
        least = (
            f" Even with no reply changed, a confirmation takes {fewest:,} images." if images < (fewest or 0) else ""
        )
        return f"{TOO_FEW} There are {samples:,} samples.{least}"

    def sure_share(self, assessed: Assessed) -> str:
        """The setting was picked for its scores and no bar was fixed, so here every setting shares the error rate."""
        _, low = shares_kept(self.totals.of(assessed.columns), self._by_setting, self._seed)
        return f"This study can promise only that it keeps {math.floor(100 * low.min())}%."


def pick(preferred_first: Sequence[Assessed]) -> tuple[Assessed | None, Assessed | None]:
    """The first that is confirmed, and the first whose mean keeps enough: the best estimate."""
    confirmed = next((each for each in preferred_first if each.confirmed), None)
    return confirmed, next((each for each in preferred_first if each.promising), None)


class Verdict(NamedTuple):
    answers: list[Row]
    """The best setting for any engine, and for our runtime. At most one is `recommended`."""
    assessed: list[Assessed]


def decide(
    quality: Quality, prices: Sequence[Row], doubts: Sequence[str], promise: Promise, minimise: Minimise, seed: int
) -> Verdict:
    """For one model and dataset."""
    (labels, totals), priced = quality.totals(), {row["setting"]: row for row in prices}
    doubts, assessed = [*doubts, *[UNTIMED] * (priced[BASE]["latency_ms"] is None)], []
    if totals.base.any():
        decision = Decision(candidates_of([priced[label] for label in labels]), totals, promise, seed, doubts)
        assessed = decision.assessed
    if assessed and not doubts:
        answers = best_settings(decision, minimise)
    else:
        note = withheld(doubts if assessed else [no_quality(quality), *doubts], totals)
        answers = [_no_setting(note) | {"runs_in": place, "retained": None, "low": None} for place in NO_SETTING]
    remarks = measured_against(quality)
    if not doubts and not any(row["recommended"] for row in answers):
        remarks += _where_the_time_goes(priced[BASE])
    shared = {"metric": quality.metric, "against": quality.against, "n": totals.samples}
    return Verdict([shared | row | {"note": row["note"] + remarks} for row in answers], assessed)


def withheld(doubts: Sequence[str], totals: Totals) -> str:
    opening = NO_ANSWER if len(totals.base) >= FEWEST_TO_REJECT else f"{TOO_FEW} There are {totals.samples} samples."
    return " ".join([opening, *(f"{doubt[0].upper()}{doubt[1:]}." for doubt in doubts)])


def no_quality(quality: Quality) -> str:
    return f"base scores 0 on {quality.metric}, so there is no quality to keep; read its replies in the report"


def measured_against(quality: Quality) -> str:
    """A sentence for a note, where quality is not what a reader would take it for."""
    return " There are no truths, so quality is agreement with base's own replies." * (quality.against == BASE)


def leading(answers: Sequence[Row]) -> Row:
    """The recommended row, or else the best estimate."""

    def rank(row: Row) -> tuple[bool, ...]:
        """The advice to change nothing leads only if it holds wherever something was tried."""
        return row["recommended"], row["setting"] is not None, TOO_FEW in row["note"], NONE_TRIED not in row["note"]

    return max(answers, key=rank)


def best_settings(decision: Decision, minimise: Minimise) -> list[Row]:
    """A row for each place to run."""
    plain, ours = ({"runs_in": place} | _best_in(place, decision, minimise) for place in (ANY_ENGINE, OUR_RUNTIME))
    if plain["confirmed"] and ours["confirmed"] and not _beats(ours, plain, minimise):
        ours["note"] += f" It is no better than {plain['setting']}, which needs only transformers."
        plain["recommended"] = True
    elif confirmed := [row for row in (ours, plain) if row["confirmed"]]:
        confirmed[0]["recommended"] = True
    return [plain, ours]


def _beats(ours: Row, plain: Row, minimise: Minimise) -> bool:
    if minimise == "flops":
        return bool(ours["flops_saved"] > plain["flops_saved"])
    return bool(1 - ours["latency_saved_low"] <= (1 - plain["latency_saved"]) * (1 - LEAST_LATENCY_SAVED))


def _best_in(place: str, decision: Decision, minimise: Minimise) -> Row:
    tried = [each for each in decision.assessed if each.candidate.runs_in == place]
    if not tried:
        return _no_setting(f"{NO_SETTING[place]} {NONE_TRIED}")
    faster = [each for each in tried if each.candidate.latency_saved_low >= LEAST_LATENCY_SAVED]
    faster.sort(key=lambda each: (each.candidate.saved(minimise), each.retained), reverse=True)
    best, estimate = pick(faster)
    if not estimate:
        return _no_setting(_shortfall(tried, faster, decision))
    if best:
        note = f"Confirmed on {len(decision.totals.base):,} images to keep at least {100 * decision.promise.retain:g}%."
        if estimate is not best:
            note += f" {estimate.candidate.label} saves more and may do as well; {decision.outlook(estimate)[1]}."
        return _row(best) | {"confirmed": True, "note": note}
    needed, outlook = decision.outlook(estimate)
    note = (
        f"{TOO_FEW} {NO_SETTING[place]} that {FASTER} is confirmed on {decision.totals.samples:,} samples. "
        f"{estimate.candidate.label} is the best estimate; {outlook}. {decision.sure_share(estimate)}"
    )
    return _row(estimate) | {"n_needed": needed, "note": note}


def _shortfall(tried: Sequence[Assessed], faster: Sequence[Assessed], decision: Decision) -> str:
    """Where no setting is known to be faster and also looks good enough."""
    none, retain = NO_SETTING[tried[0].candidate.runs_in], decision.promise.retain
    if len(decision.totals.base) < FEWEST_TO_REJECT:
        return decision.too_few
    if not (possible := [each for each in tried if each.candidate.latency_saved_high >= LEAST_LATENCY_SAVED]):
        return f"{NO_CHANGE} {none} saves even {LEAST_LATENCY_SAVED:.0%} of base's time."
    nearest = max(possible, key=lambda each: each.retained)
    found = f"{nearest.candidate.label} {saving(vars(nearest.candidate))} and keeps {nearest.retained:.1%}"
    if decision.rules_out(possible):
        return (
            f"{NO_CHANGE} {none} that {FASTER} keeps {100 * retain:g}% of base's quality. "
            f"At best, {found}. {decision.sure_share(nearest)}"
        )
    if nearest.promising and nearest not in faster:
        return f"{TOO_FEW} {found} of base's quality, but the timing cannot show that it {FASTER}."
    if nearest.retained >= retain - 1e-9:
        return f"{TOO_FEW} {found} of base's quality, which may be luck: a costlier setting of its method falls short."
    return f"{decision.too_few} At best, {found} of base's quality. {decision.sure_share(nearest)}"


def saving(row: Mapping[str, Any]) -> str:
    saved, low, high = (row[key] for key in TIME_SAVED)
    return f"saves {saved:.0%} of the time ({low:.0%} to {high:.0%})"


def _row(assessed: Assessed) -> Row:
    own = assessed.candidate
    saved = {key: getattr(own, key) for key in ("flops_saved", *TIME_SAVED)}
    return (
        UNCONFIRMED
        | saved
        | {"method": own.method, "setting": own.label, "retained": assessed.retained, "low": assessed.low}
    )


def _no_setting(note: str) -> Row:
    base = {"method": None, "setting": None, "retained": 1.0, "low": 1.0, "flops_saved": 0.0}
    return base | dict.fromkeys(TIME_SAVED, 0.0) | UNCONFIRMED | {"note": note}


def _where_the_time_goes(base: Row) -> str:
    whole = base["latency_ms"]
    vision, prefill = base["vision_ms"] / whole, base["first_token_ms"] / whole
    return (
        f" Of base's {whole:,.0f} ms a reply, the vision tower takes {vision:.0%}, the decoder's prefill "
        f"{prefill:.0%} and decoding {max(0, 1 - vision - prefill):.0%}."
    )
