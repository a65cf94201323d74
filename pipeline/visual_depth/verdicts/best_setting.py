"""The cheapest setting that keeps enough of base's quality: one for any engine, and one for our runtime."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from visual_depth.names import ANY_ENGINE, OUR_RUNTIME
from visual_depth.stats.promise import Promise, Totals, outlook_for, samples_needed, shares_kept, walk
from visual_depth.store.parquet import Row

# A smaller share of the time cannot be told from the noise of a short timing.
LEAST_LATENCY_SAVED = 0.05
FASTER = f"saves at least {LEAST_LATENCY_SAVED:.0%} of the time"
BASE = {"method": None, "setting": None, "retained": 1.0, "low": 1.0, "flops_saved": 0.0, "latency_saved": 0.0}
UNCONFIRMED = {"confirmed": False, "recommended": False, "n_needed": None}
NONE_TRIED = "was tried."
NO_SETTING = {ANY_ENGINE: "No lower resolution", OUR_RUNTIME: "No setting for visual-depth's runtime"}
Minimise = Literal["latency", "flops"]


@dataclass(frozen=True)
class Setting:
    label: str
    method: str
    series: str
    """Settings of one series are tested in turn, from the costliest to the cheapest."""
    runs_in: str
    flops_saved: float
    latency_saved: float

    def saved(self, minimise: Minimise) -> tuple[float, float]:
        both = (self.latency_saved, self.flops_saved)
        return both if minimise == "latency" else both[::-1]


@dataclass(frozen=True)
class Assessed:
    setting: Setting
    retained: float
    low: float
    """The least of its own bound and those of the costlier settings, all of which must clear the bar."""
    confirmed: bool
    promising: bool
    """Its mean keeps enough, as do those of the costlier settings of its series."""
    columns: list[int]
    """In the totals: its own, and then those of the costlier settings."""


def best_settings(
    settings: Sequence[Setting], totals: Totals, promise: Promise, minimise: Minimise, seed: int
) -> list[Row]:
    """A row for each place to run. `totals` has a column for each setting, and base must have scored somewhere."""
    search = _Search(settings, totals, promise, minimise, seed)
    plain, ours = ({"runs_in": place} | search.answer(place) for place in (ANY_ENGINE, OUR_RUNTIME))
    if plain["confirmed"] and ours["confirmed"] and not _beats(ours, plain, minimise):
        ours["note"] += f" It is no better than {plain['setting']}, which runs in any engine."
        plain["recommended"] = True
    elif confirmed := [row for row in (ours, plain) if row["confirmed"]]:
        confirmed[0]["recommended"] = True
    return [plain, ours]


def assess_settings(settings: Sequence[Setting], totals: Totals, promise: Promise, seed: int) -> list[Assessed]:
    """The series share the error rate, so the promise holds for whichever confirmed setting is then picked."""
    series: dict[str, list[int]] = {}
    # By FLOPs, so that the noise of a timing cannot change what is confirmed.
    for column in sorted(range(len(settings)), key=lambda column: settings[column].flops_saved):
        series.setdefault(settings[column].series, []).insert(0, column)
    retained, low = shares_kept(totals, _per_series(settings, promise), seed)
    assessed = []
    for columns in series.values():
        found = walk(retained[columns], low[columns], promise.retain)
        for index, column in enumerate(columns):
            shares = (float(retained[column]), float(low[columns[index:]].min()))
            passed = (index >= found.confirmed_from, index >= found.estimated_from)
            assessed.append(Assessed(settings[column], *shares, *passed, columns[index:]))
    return assessed


def _per_series(settings: Sequence[Setting], promise: Promise) -> Promise:
    return promise.shared_among(len({setting.series for setting in settings}))


def change_nothing(why: str) -> Row:
    return BASE | UNCONFIRMED | {"note": f"Change nothing. {why}"}


def _beats(ours: Row, plain: Row, minimise: Minimise) -> bool:
    if minimise == "flops":
        return bool(ours["flops_saved"] > plain["flops_saved"])
    return bool(1 - ours["latency_saved"] <= (1 - plain["latency_saved"]) * (1 - LEAST_LATENCY_SAVED))


class _Search:
    def __init__(
        self, settings: Sequence[Setting], totals: Totals, promise: Promise, minimise: Minimise, seed: int
    ) -> None:
        self._assessed = assess_settings(settings, totals, promise, seed)
        self._totals, self._minimise, self._seed = totals, minimise, seed
        self._by_series, self._by_setting = _per_series(settings, promise), promise.shared_among(len(settings))

    def answer(self, place: str) -> Row:
        tried = [each for each in self._assessed if each.setting.runs_in == place]
        if not tried:
            return change_nothing(f"{NO_SETTING[place]} {NONE_TRIED}")
        faster = [each for each in tried if each.setting.latency_saved >= LEAST_LATENCY_SAVED]
        if not faster:
            return change_nothing(f"{NO_SETTING[place]} saves even {LEAST_LATENCY_SAVED:.0%} of base's time.")
        faster.sort(key=lambda each: (each.setting.saved(self._minimise), each.retained), reverse=True)
        estimate = next((each for each in faster if each.promising), None)
        if estimate is None:
            return change_nothing(self._shortfall(max(faster, key=lambda each: each.retained)))
        if best := next((each for each in faster if each.confirmed), None):
            note = f"Confirmed on {len(self._totals.base):,} images to keep at least {100 * self._by_series.retain:g}%."
            if estimate is not best:
                note += f" {estimate.setting.label} saves more and may do as well; {self._outlook(estimate)[1]}."
            return _row(best) | {"confirmed": True, "note": note}
        needed, outlook = self._outlook(estimate)
        note = (
            f"Change nothing yet. {NO_SETTING[place]} that {FASTER} is confirmed on {self._totals.samples:,} samples. "
            f"{estimate.setting.label} is the best estimate; {outlook}. {self._sure_share(estimate)}"
        )
        return _row(estimate) | {"n_needed": needed, "note": note}

    def _outlook(self, assessed: Assessed) -> tuple[int | None, str]:
        needed = samples_needed(self._totals.of(assessed.columns), 0, self._by_series, self._seed)
        return needed, outlook_for(needed, len(self._totals.base), self._by_series)

    def _shortfall(self, nearest: Assessed) -> str:
        setting, retain = nearest.setting, self._by_series.retain
        found = f"{setting.label} saves {setting.latency_saved:.0%} of the time and keeps {nearest.retained:.1%}"
        if nearest.retained >= retain - 1e-9:
            return f"{found} of base's quality, but that may be luck: a costlier setting of its method falls short."
        return (
            f"{NO_SETTING[setting.runs_in]} that {FASTER} keeps {100 * retain:g}% of base's quality. "
            f"At best, {found}. {self._sure_share(nearest)}"
        )

    def _sure_share(self, assessed: Assessed) -> str:
        """The setting was picked for its scores and no bar was fixed, so here every setting shares the error rate."""
        _, low = shares_kept(self._totals.of(assessed.columns), self._by_setting, self._seed)
        return f"This study can promise only that it keeps {math.floor(100 * low.min())}%."


def _row(assessed: Assessed) -> Row:
    setting = assessed.setting
    return UNCONFIRMED | {
        "method": setting.method,
        "setting": setting.label,
        "retained": assessed.retained,
        "low": assessed.low,
        "flops_saved": setting.flops_saved,
        "latency_saved": setting.latency_saved,
    }
