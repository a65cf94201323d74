"""What every claim is made of: means resampled over images, a statistic of them, and its verdict."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import polars as pl

from visual_depth.measures.intervals import Floats, resampling_weights

SUPPORTED, CONTRADICTED, INCONCLUSIVE = "supported", "contradicted", "inconclusive"
MIN_IMAGES = 10
# A difference in scores smaller than this counts as none.
SMALLEST_EFFECT = 0.02


class Untestable(Exception):
    """Says why a claim cannot be tested on these results."""


@dataclass(frozen=True)
class Finding:
    verdict: str = INCONCLUSIVE
    note: str = ""
    dataset: str = ""
    value: float | None = None
    low: float | None = None
    high: float | None = None
    n: int = 0

    def noting(self, note: str) -> Self:
        return replace(self, note=f"{self.note} {note}".strip())


def dataset_names(rows: pl.DataFrame) -> str:
    return ", ".join(rows["dataset"].unique().sort())


class Means:
    """The mean `value` of each cell of `keys`, as observed (row 0) and in each resample (the other rows).

    All cells share the resampled images, so differences between them are paired.
    """

    def __init__(self, values: pl.LazyFrame, keys: Sequence[str], seed: int, needs: str) -> None:
        rows = values.select("dataset", "sample", "image", *keys, "value").drop_nans("value")
        scored = rows.drop_nulls("value").collect(engine="streaming")
        self._needs = Untestable(f"Needs {needs}.")
        if scored.is_empty():
            raise self._needs
        self._cells = scored.select(keys).unique().sort(keys).with_row_index("cell")
        sums = (
            scored.group_by(*keys, "image")
            .agg(total=pl.col("value").sort().sum(), count=pl.len())
            .join(self._cells, on=keys, nulls_equal=True)
        )
        image = sums["image"].rank("dense").to_numpy() - 1
        totals, counts = np.zeros((2, image.max() + 1, len(self._cells)))
        totals[image, sums["cell"]], counts[image, sums["cell"]] = sums["total"], sums["count"]
        weights = np.vstack([np.ones(len(totals)), resampling_weights(len(totals), seed)])
        self._means = ratio(weights @ totals, weights @ counts)
        self._images = int((counts > 0).sum(0).min())
        self._all_or_nothing = scored["value"].is_in([0.0, 1.0]).all()
        self._described = Finding(dataset=dataset_names(scored), n=scored.n_unique(["dataset", "sample"]))

    def at(self, **where: Any) -> Floats:
        """[1 + resamples, the cells that match], in the keys' order."""
        return self._means[:, self._matching(where)["cell"].to_numpy()]

    def levels(self, key: str, **where: Any) -> list[Any]:
        return self._matching(where)[key].unique().sort().to_list()

    def _matching(self, where: dict[str, Any]) -> pl.DataFrame:
        cells = self._cells.filter(**where) if where else self._cells
        if cells.is_empty():
            raise self._needs
        return cells

    def judge(self, statistic: Floats, above: float, below: float | None = None) -> Finding:
        """Supported if the 95% interval lies over `above`, contradicted if under `below` (the same bar)."""
        value = float(statistic[0])
        found = replace(self._described, value=None if np.isnan(value) else value)
        if self._images < MIN_IMAGES:
            return found.noting(f"Too few images ({self._images}); a verdict needs {MIN_IMAGES}.")
        if np.isnan(value) or np.isnan(statistic).mean() > 0.025:
            return found.noting("The statistic is undefined on these samples, or on many resamples of them.")
        low, high = np.nanquantile(statistic[1:], [0.025, 0.975]).tolist()
        if self._all_or_nothing and np.isclose(low, high):
            # The rule of three: with no exception among n images, up to 3 in n may still be one.
            low, high = value - 3 / self._images, min(value + 3 / self._images, max(value, 1))
        found = replace(found, low=low, high=high)
        if low > above:
            return replace(found, verdict=SUPPORTED)
        if high < (above if below is None else below):
            return replace(found, verdict=CONTRADICTED)
        return found.noting("The interval is not clear of the bar.")


def ratio(top: Floats, bottom: Floats, least: float = 0) -> Floats:
    """NaN unless `bottom` exceeds `least`."""
    return top / np.where(bottom > least, bottom, np.nan)


def rise(curves: Floats, positions: Sequence[int], of: str) -> Floats:
    """How far each curve's least-squares line climbs from the first position to the last."""
    if len(positions) < 2:
        raise Untestable(f"Needs at least two {of}.")
    centred = np.array(positions) - np.mean(positions)
    return curves @ centred / (centred @ centred) * np.ptp(positions)


def curve_mean(curves: Floats, cuts: Sequence[int]) -> Floats:
    """The mean height of each curve, however unevenly the cuts are spaced."""
    return np.trapezoid(curves, cuts, axis=1) / np.ptp(cuts)
