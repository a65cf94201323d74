"""What an evaluation aims for, and what each setting saves by that aim."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from visual_depth.config.sections import Recommendation
from visual_depth.core.costs import work_saved
from visual_depth.core.latency import LEAST_LATENCY_SAVED, expected_time_saved
from visual_depth.errors import InputError
from visual_depth.names import NOT_TIMED, TIMED, TIMED_AIMS, Minimise
from visual_depth.stats.noninferiority import QualityTarget
from visual_depth.store.parquet import Row
from visual_depth.store.schemas import TIME_SAVED

OTHER_SAVINGS = ("flops_saved", "tokens_saved", "money_saved")


@dataclass(frozen=True)
class Goal:
    """The quality that a setting must keep, and the cost that the best one has least of."""

    target: QualityTarget
    minimise: Minimise = "latency"
    seed: int = 0
    least_saving: float | None = LEAST_LATENCY_SAVED
    """The share that a setting must be shown to save in order to be named, or None if any will do."""
    every_subset: bool = False
    hourly_rate: float | None = None

    @classmethod
    def of(cls, bar: Recommendation, seed: int = 0) -> Self:
        own = bar.model_dump(include={"every_subset", "hourly_rate"})
        return cls(QualityTarget(bar.retain, bar.confidence), bar.minimise, seed, **own)

    def load(self, in_flight: int) -> int:
        """Returns the load under which settings are timed: the model's, or 0 for one request at a time."""
        return in_flight if self.minimise == "throughput" else 0


@dataclass(frozen=True)
class Savings:
    """The shares of base's costs that one setting saves."""

    label: str
    method: str
    series: str
    """The name of its series. A grid tests the settings of one series in turn, from the costliest to the cheapest."""
    runs_in: str
    flops_saved: float | None
    latency_saved: float
    latency_saved_low: float
    latency_saved_high: float
    latency_source: str = TIMED
    """Where the three savings in time come from. If it was not timed, they are what its work lets one expect."""
    latency_ms: float | None = None
    tokens_saved: float | None = None
    money_saved: float | None = None
    ignored: bool | None = None
    """Whether the same server counted just base's tokens. It then saves nothing, whatever a clock says."""

    @property
    def work_saved(self) -> float:
        return work_saved(vars(self))

    def gain(self, minimise: Minimise) -> tuple[float, float, float]:
        """Returns its saving in what must go down, with the least and the most. Fewer FLOPs must also be faster."""
        # A server that leaves the images out of its count shows neither tokens nor money.
        if minimise in TIMED_AIMS or self.tokens_saved is None:
            return self.latency_saved, self.latency_saved_low, self.latency_saved_high
        exact = 0.0 if self.ignored else getattr(self, f"{minimise}_saved")
        return exact, exact, exact

    def rank(self, minimise: Minimise) -> tuple[float, float]:
        """Returns a key that is largest for the best setting. Time counts only as far as its interval's lower end."""
        both = (self.gain(minimise)[1], self.work_saved)
        return both[::-1] if minimise == "flops" else both


def savings_of(base: Row, rows: Sequence[Row]) -> list[Savings]:
    """Returns the savings in some settings' rows of costs."""
    found, tried = [], [(json.loads(row["entry"]), bool(row["adapted"])) for row in rows]
    for row, series in zip(rows, series_of(tried), strict=True):
        own: Row = {key: row.get(key) for key in (*OTHER_SAVINGS, "latency_ms", "ignored")}
        if row["latency_saved"] is None or row.get("ignored"):
            own |= dict.fromkeys(TIME_SAVED, 0.0 if row.get("ignored") else expected_time_saved(row, base))
            own["latency_source"] = NOT_TIMED
        else:
            own |= {key: row[key] for key in TIME_SAVED} | {"latency_source": row.get("latency_source") or TIMED}
        found.append(Savings(row["setting"], row["method"], series, row["runs_in"], **own))
    return found


def of_unknown_cost(rows: Sequence[Row]) -> list[str]:
    """Returns the settings that have not been timed, though their work says nothing about their time."""
    return [row["setting"] for row in rows if row.get("runs_otherwise") and row["latency_saved"] is None]


def cost_of_1000(costs: Row, goal: Goal) -> float | None:
    """Returns what 1,000 requests cost by a server's prices, or else by the hourly rate and the time that they take."""
    if costs.get("money") is not None:
        return 1000 * costs["money"]
    return goal.hourly_rate * costs["latency_ms"] / 3600 if goal.hourly_rate and costs.get("latency_ms") else None


def check_aim(minimise: Minimise, prices: Sequence[object]) -> None:
    """Refuses what cannot be minimised. `prices` has an item for each server that is asked, so none if it is local."""
    if minimise in ("tokens", "money") and not prices:
        raise InputError(f"recommendation.minimise: `{minimise}` is for a model with an `endpoint`")
    if minimise == "money" and not all(prices):
        raise InputError("recommendation.minimise: `money` needs the `prices` of the model, and of each Served")


def series_of(tried: Sequence[tuple[Mapping[str, Any], bool]]) -> list[str]:
    """Returns each entry's series: its method or combination of methods, with adapters or without.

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
    """Says whether both halves vary. Pairs whose first halves never repeat are one range already."""
    return 1 < len({first for first, _ in pairs}) < len(pairs) and len({second for _, second in pairs}) > 1


def _methods_in(entry: Mapping[str, Any]) -> list[str]:
    if entry["use"] == "Then":
        return [*_methods_in(entry["first"]), *_methods_in(entry["second"])]
    # A cascade's FLOPs follow from its replies, so only the order of its thresholds is fixed beforehand.
    if entry["use"] == "Cascade":
        return [str({**entry, "threshold": None})]
    # Nothing says that one model, or one field, keeps more than another.
    if entry["use"] in ("Served", "Options", "Model", "Precision"):
        return [str(entry)]
    # A pack leaves out the parameters that are null.
    is_other_kind = (entry["use"] == "ToMe" and entry.get("share") is None) or (
        entry["use"] == "PixelPrune" and entry["merge"]
    )
    return [entry["use"] + "*" * is_other_kind]
