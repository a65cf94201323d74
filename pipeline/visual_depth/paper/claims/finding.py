"""A claim's verdict, and the arithmetic that its statistics share."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl

from visual_depth.stats.bounds import Floats

SUPPORTED, CONTRADICTED, INCONCLUSIVE = "supported", "contradicted", "inconclusive"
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
