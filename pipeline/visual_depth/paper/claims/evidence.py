"""Holds the parts of every claim's test: a study's results, means resampled over images, and a verdict."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Self

import numpy as np
import polars as pl

from visual_depth.names import MAIN_METRIC
from visual_depth.stats.bounds import (
    TAIL,
    Floats,
    Limits,
    bayesian_sums,
    extrapolated,
    is_ample,
    low_quantile,
    narrowed,
    varies,
)
from visual_depth.stats.summaries import IS_VARIANT, SCORE_LIMITS, SUMS, UNWEIGHTED

IS_BASE = pl.col("control").eq_missing("base")
# Base's rows carry the layer count as their cut.
IS_CUT = IS_VARIANT & (pl.col("cut") < pl.col("cut").max())
SUPPORTED, CONTRADICTED, INCONCLUSIVE = "supported", "contradicted", "inconclusive"
# A difference in scores smaller than this counts as none.
SMALLEST_EFFECT = 0.02
MIN_IMAGES = 10
# Picks cells by their keys, as in `at(adapted=True)`: [resamples, the cells that match], in the keys' order.
At = Callable[..., Floats]
# A claim holds if all its parts pass the threshold. A part is [resamples]. One of unbounded values may be
# [resamples, ways], if any of the ways will do.
Parts = Callable[[At], Sequence[Floats]]


def main_metric(suffix: str = "") -> pl.Expr:
    return pl.coalesce(pl.when(task=task).then(metric + suffix) for task, metric in MAIN_METRIC.items())


def truth_or_base(truth: pl.Expr, base: pl.Expr) -> pl.Expr:
    return pl.when(truth.count().over("dataset") > 0).then(truth).otherwise(base)


AGREEMENT = main_metric()
AGREEMENT_OF_ANY_FORM = pl.coalesce(AGREEMENT, "index_answer_match")
QUALITY = truth_or_base(main_metric("_truth"), AGREEMENT)


@dataclass(frozen=True)
class Results:
    # Each generating stage's scores under its name and geometry, all weighted; stabilisation, costs and models.
    # What did not run is an empty frame.
    frames: Mapping[str, pl.LazyFrame]
    seed: int
    tolerance: float
    parts_of: int = 1
    """The number of sub-claims in the claim that is being tested, any of which could contradict it."""

    def __getitem__(self, name: str) -> pl.LazyFrame:
        return self.frames[name]

    def models(self) -> list[str]:
        named = pl.concat(frame.select("model").unique() for frame in self.frames.values())
        return named.unique().collect(engine="streaming")["model"].sort().to_list()

    def of(self, model: str) -> Self:
        return replace(self, frames={name: frame.filter(model=model) for name, frame in self.frames.items()})


class Untestable(Exception):
    """An error whose message says why a claim cannot be tested on these results."""

    def __init__(self, why: str, ran: bool = False) -> None:
        super().__init__(why)
        self.finding = Finding(note=why, ran=ran)


@dataclass(frozen=True)
class Finding:
    verdict: str = INCONCLUSIVE
    note: str = ""
    dataset: str = ""
    value: float | None = None
    low: float | None = None
    high: float | None = None
    n: int = 0
    ran: bool = True
    """Whether the study has what the claim needs."""

    def noting(self, note: str) -> Self:
        return replace(self, note=f"{self.note} {note}".strip())


def dataset_names(rows: pl.DataFrame) -> str:
    return ", ".join(rows["dataset"].unique().sort())


def ratio(top: Floats, bottom: Floats, least: float = 0) -> Floats:
    """Returns `top / bottom`, or NaN where `bottom` does not exceed `least`."""
    return top / np.where(bottom > least, bottom, np.nan)


def rise(curves: Floats, positions: Sequence[int], of: str) -> Floats:
    """Returns how far each curve's least-squares line climbs from the first position to the last."""
    if len(positions) < 2:
        raise Untestable(f"Needs at least two {of}.")
    centred = np.array(positions) - np.mean(positions)
    return curves @ centred / (centred @ centred) * np.ptp(positions)


def curve_mean(curves: Floats, cuts: Sequence[int]) -> Floats:
    """Returns the mean height of each curve, however unevenly the cuts are spaced."""
    return np.trapezoid(curves, cuts, axis=1) / np.ptp(cuts)


class Means:
    """The mean `value` of each cell of `keys`. All cells share the resampled images, so differences are paired."""

    def __init__(
        self,
        results: Results,
        values: pl.LazyFrame,
        keys: Sequence[str],
        needs: str,
        limits: Limits | None = SCORE_LIMITS,
    ) -> None:
        rows = values.select("dataset", "sample", "image", *keys, "value", *UNWEIGHTED).drop_nans("value")
        scored = rows.drop_nulls("value").collect(engine="streaming")
        self._results, self._limits, self._needs = results, limits, Untestable(f"Needs {needs}.")
        if scored.is_empty():
            raise self._needs
        self._cells = scored.select(keys).unique().sort(keys).with_row_index("cell")
        self._matching = cache(self._match)
        self._levels = cache(lambda key, **where: self._matching(**where)[key].unique().sort().to_list())
        sums = scored.group_by(*keys, "image").agg(**SUMS).join(self._cells, on=keys, nulls_equal=True)
        image = sums["image"].rank("dense").to_numpy() - 1
        by_image = np.zeros((len(SUMS), image.max() + 1, len(self._cells)))
        by_image[:, image, sums["cell"].to_numpy()] = sums.select(*SUMS).to_numpy().T
        self._totals, self._sizes, self._heaviest = by_image[0], by_image[1], by_image[2].max(0)
        self._described = Finding(dataset=dataset_names(scored), n=scored.n_unique(["dataset", "sample"]))
        # The means as observed, in one row.
        self.observed = self._reader(self._totals.sum(0, keepdims=True) / self._sizes.sum(0))

    def levels(self, key: str, **where: Any) -> list[Any]:
        return self._levels(key, **where)

    def judge(
        self, parts: Parts, above: float, below: float | None = None, implied: Parts | None = None, linear: bool = False
    ) -> Finding:
        """Returns the verdict on a claim that is made of these parts.

        It is supported if every part's lower bound is over `above`, and contradicted if one's upper bound is under
        `below`, which by default is the same. If the parts hide a minimum, whose resamples run low, the upper bounds
        are taken from `implied`: parts that pass the threshold whenever these do. A `linear` claim is one weighted
        sum of the means, such as a paired difference, whose interval is kept near Student's as a mean's is.
        """
        value = float(np.min([np.max(part) for part in parts(self.observed)]))
        found = replace(self._described, value=None if np.isnan(value) else value)
        if (images := int((self._sizes > 0).sum(0).min())) < MIN_IMAGES:
            return found.noting(
                f"Too few images for a verdict: each of the means that it compares needs {MIN_IMAGES}, "
                f"and one has only {images}."
            )
        if np.isnan(value):
            return found.noting("The statistic is undefined on these samples.")
        low, high = self._bound(parts, sign=1), self._bound(implied or parts, sign=-1)
        if linear and self._shows_spread(influences := self._influences(parts)[0]):
            ends = narrowed(np.array(low), np.array(value), np.array(high), influences, TAIL / self._results.parts_of)
            low, high = map(float, ends)
        found = replace(found, low=low if np.isfinite(low) else None, high=high if np.isfinite(high) else None)
        if low > above:
            return replace(found, verdict=SUPPORTED)
        if high < (above if below is None else below):
            return replace(found, verdict=CONTRADICTED)
        if None in (found.low, found.high):
            return found.noting("The statistic is undefined on many resamples.")
        return found.noting("The interval is not clear of the bar.")

    def _bound(self, parts: Parts, sign: int) -> float:
        """Returns a confidence bound on the smallest part: the lower if `sign` is 1, and the upper if it is -1.

        Support needs every part, so the parts need no correction there, but the ways of one part do. Any part can
        contradict, so there the parts share the error rate.
        """
        ways = [part.size for part in parts(self.observed)]
        errors = [TAIL / count if sign > 0 else TAIL / (len(ways) * self._results.parts_of) for count in ways]
        total, size, weight = bayesian_sums(self._totals, self._sizes, min(errors), self._results.seed)
        bounds = []
        for index, (error, influences) in enumerate(zip(errors, self._influences(parts), strict=True)):
            if self._limits and not self._shows_spread(influences):
                worst_total, worst_size = self._heaviest * self._worst_possible(parts, index, sign), self._heaviest
            else:
                worst_total, worst_size = self._worst_seen(influences, sign)
            part = parts(self._reader((total + weight * worst_total) / (size + weight * worst_size)))[index]
            # A resample in which the part is undefined counts against the verdict.
            signed = np.where(np.isnan(part), -np.inf, sign * part)
            bounds.append(np.max(sign * low_quantile(signed, error)))
        return float(np.min(bounds))

    def _influences(self, parts: Parts) -> list[Floats]:
        """Returns each image's pull on each part, by the jackknife. It is 0 where the part is undefined without it."""
        count, total, size = len(self._totals), self._totals.sum(0), self._sizes.sum(0)
        without = parts(self._reader(ratio(total - self._totals, size - self._sizes)))
        return [
            np.nan_to_num((count - 1) * (np.max(whole) - part.reshape(count, -1).max(1)))
            for whole, part in zip(parts(self.observed), without, strict=True)
        ]

    def _shows_spread(self, influences: Floats) -> bool:
        return bool(is_ample(self._sizes, self._heaviest).all() and varies(influences))

    def _worst_seen(self, influences: Floats, sign: int) -> tuple[Floats, Floats]:
        """Returns each cell's total and size in the image that pulls `sign` times a part lowest.

        If the images do not show their spread, it is moved further from the mean.
        """
        total, size = (each[np.argmin(sign * influences)] for each in (self._totals, self._sizes))
        if not self._shows_spread(influences):
            total = extrapolated(total, size * self.observed()[0], len(influences))
        return total, size

    def _worst_possible(self, parts: Parts, index: int, sign: int) -> Floats:
        """Returns the scores, one for each cell, of an image that would take `sign` times one part lowest."""
        total, size = self._totals.sum(0), self._sizes.sum(0)
        scores = total / size
        for cell in range(len(scores)):
            trials = np.array([scores, scores])
            trials[:, cell] = self._limits
            outcomes = sign * parts(self._reader((total + self._heaviest * trials) / (size + self._heaviest)))[index]
            scores = trials[outcomes.argmin()]
        return scores

    def _reader(self, means: Floats) -> At:
        return lambda **where: means[:, self._matching(**where)["cell"].to_numpy()]

    def _match(self, **where: Any) -> pl.DataFrame:
        cells = self._cells.filter(**where) if where else self._cells
        if cells.is_empty():
            raise self._needs
        return cells
