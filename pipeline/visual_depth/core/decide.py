"""Which settings are confirmed to keep enough of base's quality."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from visual_depth.config.sections import Recommendation
from visual_depth.core.price import work_saved
from visual_depth.core.race import FEWEST_TO_REJECT, Trial
from visual_depth.errors import InputError
from visual_depth.names import Minimise
from visual_depth.stats.noninferiority import (
    AlphaShare,
    QualityTarget,
    Totals,
    least_kept,
    most_kept,
    samples_needed,
)
from visual_depth.store.parquet import Row
from visual_depth.store.schemas import TIME_SAVED


@dataclass(frozen=True)
class Candidate:
    """A setting with its price."""

    label: str
    method: str
    series: str
    """Settings of one series are tested in turn, from the costliest to the cheapest."""
    runs_in: str
    flops_saved: float | None
    latency_saved: float
    latency_saved_low: float
    latency_saved_high: float
    latency_ms: float | None = None
    is_timed: bool = True
    """If not, the three savings in time are what its FLOPs let a search expect."""
    trial: Trial | None = None
    """Its part in a race, if it ran in one."""
    is_favourite: bool = False

    tokens_saved: float | None = None
    money_saved: float | None = None
    ignored: bool | None = None
    """Whether its prompts had just base's tokens, on the same weights. It then saves nothing, whatever a clock says."""
    minimise: Minimise = "latency"

    @classmethod
    def of(cls, price: Row, series: str, runs_in: str) -> Self:
        keys = ("flops_saved", *TIME_SAVED, "latency_ms", "tokens_saved", "money_saved", "ignored")
        costs: Row = {key: price.get(key) for key in keys}
        costs |= dict.fromkeys(TIME_SAVED, 0.0) | {"is_timed": False} if costs["ignored"] else {}
        return cls(price["setting"], price.get("method", "Cut"), series, runs_in, **costs)

    @property
    def work_saved(self) -> float:
        return work_saved(vars(self))

    @property
    def gain(self) -> tuple[float, float]:
        """The least and the most that it saves of what must go down. Fewer FLOPs must also take less time."""
        if self.minimise in ("latency", "flops"):
            return self.latency_saved_low, self.latency_saved_high
        exact = 0.0 if self.ignored else getattr(self, f"{self.minimise}_saved")
        return exact, exact

    @property
    def rank(self) -> tuple[float, float]:
        """A saving in time counts only as far as its interval's lower end."""
        both = (self.gain[0], self.work_saved)
        return both[::-1] if self.minimise == "flops" else both


def target_of(bar: Recommendation) -> QualityTarget:
    return QualityTarget(bar.retain, bar.confidence)


def check_aim(minimise: Minimise, prices: Sequence[object]) -> None:
    """`prices` has an item for each server that a model's settings ask, so none for a local model."""
    if minimise in ("tokens", "money") and not prices:
        raise InputError(f"recommendation.minimise: `{minimise}` is for a model with an `endpoint`")
    if minimise == "money" and not all(prices):
        raise InputError("recommendation.minimise: `money` needs the `prices` of the model, and of each Served")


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
    if entry["use"] == "Then":
        return [*_methods_in(entry["first"]), *_methods_in(entry["second"])]
    # A cascade's FLOPs follow from its replies, so only the order of its thresholds is fixed beforehand.
    if entry["use"] == "Cascade":
        return [str({**entry, "threshold": None})]
    # Nothing says that one model, or one field, keeps more than another.
    if entry["use"] in ("Served", "Options"):
        return [str(entry)]
    is_other_kind = (entry["use"] == "ToMe" and entry["share"] is None) or (
        entry["use"] == "PixelPrune" and entry["merge"]
    )
    return [entry["use"] + "*" * is_other_kind]


@dataclass(frozen=True)
class Assessed:
    candidate: Candidate
    totals: Totals
    alphas: Sequence[AlphaShare]
    low: float
    """The least of its own bound and those of the costlier settings, all of which must clear the bar."""
    confirmed: bool
    promising: bool
    """Its mean keeps enough, as do those of the costlier settings of its series."""
    costlier: Sequence[Totals] = ()

    @property
    def retained(self) -> float:
        return self.totals.retained


class Decision:
    """The stakes of all the candidates share the error rate, so the promise holds for whichever is then picked.

    A race has placed its runners' stakes. Otherwise each series gets an equal one, which a confirmed setting passes on
    to the next cheaper one. A false promise then needs the costliest bad setting to pass, so many need no correction.
    With any of the `doubts`, none is confirmed.
    """

    def __init__(
        self,
        candidates: Sequence[Candidate],
        totals: Mapping[str, Totals],
        target: QualityTarget,
        seed: int,
        doubts: Sequence[str] = (),
    ) -> None:
        series: dict[str, list[Candidate]] = defaultdict(list)
        # By work, so that the noise of a timing cannot change what is confirmed.
        for each in sorted(candidates, key=lambda each: each.work_saved):
            series[each.label if each.trial else each.series].append(each)
        self.target, self.doubts, self.minimise, self._seed = target, doubts, candidates[0].minimise, seed
        self.is_race, self.share = any(each.trial for each in candidates), 1 / len(series)
        self.totals = max(totals.values(), key=lambda each: each.images)
        """Those with the most images."""
        self.assessed = [each for own in series.values() for each in reversed(list(self._walk(own, totals)))]
        """Within a series, the cheapest comes first."""

    def _walk(self, series: Sequence[Candidate], totals: Mapping[str, Totals]) -> Iterator[Assessed]:
        retain, low, promising, costlier = self.target.retain, math.inf, True, list[Totals]()
        for each in series:
            own, alphas = totals[each.label], each.trial.alphas if each.trial else [AlphaShare(self.share)]
            low = min(low, least_kept(own, alphas, self.target))
            # Of a race's unconfirmed settings, only the favourite has the images to be judged by its mean.
            promising &= own.retained >= retain - 1e-9 and (each.is_favourite or not each.trial)
            passes = low >= retain and not each.ignored
            yield Assessed(each, own, alphas, low, passes and not self.doubts, promising or passes, tuple(costlier))
            costlier.append(own)

    def samples_needed(self, assessed: Assessed) -> int | None:
        series = (assessed.totals, *assessed.costlier)
        needs = [samples_needed(each, assessed.alphas, self.target, self._seed) for each in series]
        return max(filter(None, needs)) if all(needs) else None

    def rules_out(self, settings: Sequence[Assessed]) -> bool:
        """Whether there is evidence that each falls short, and not only a lack of evidence that it does not."""

        def falls_short(each: Assessed) -> bool:
            if each.candidate.trial:
                return each.candidate.trial.state != "racing"
            return most_kept(each.totals, 1 / len(self.assessed), self.target) < self.target.retain

        return self.totals.images >= FEWEST_TO_REJECT and all(map(falls_short, settings))

    def sure_share(self, assessed: Assessed) -> float:
        """It was picked for its scores and no bar was fixed, so no stake can be passed on to it."""
        alphas = assessed.alphas if self.is_race else [AlphaShare(1 / len(self.assessed))]
        return least_kept(assessed.totals, alphas, self.target)


def pick(preferred_first: Sequence[Assessed]) -> tuple[Assessed | None, Assessed | None]:
    """The first that is confirmed, and the first whose mean keeps enough: the best estimate."""
    confirmed = next((each for each in preferred_first if each.confirmed), None)
    return confirmed, next((each for each in preferred_first if each.promising), None)
