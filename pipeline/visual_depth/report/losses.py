"""Prepares what got worse under a named setting: each sample that lost, with its image, both replies and scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from visual_depth.data.stored_samples import StoredSamples
from visual_depth.report.gallery import jpeg_within
from visual_depth.report.table_formats import Download, download
from visual_depth.store.parquet import Row

# The longest side of the pictures, by the most losses that get it. It keeps the page under about 20 MB.
SIDES = {50: 1024, 200: 640, 2000: 256}
LOST, WON = pl.col("score") < pl.col("base_score"), pl.col("score") > pl.col("base_score")


@dataclass(frozen=True)
class Loss:
    row: Row
    """Its row of `tables/changes.parquet`."""
    question: str
    truth: Sequence[str]
    pictures: list[bytes]


@dataclass(frozen=True)
class Losses:
    """One setting's changes on one dataset."""

    answered: int
    lost: int
    won: int
    shown: list[Loss]
    subsets: list[Row]
    table: Download

    @property
    def counts(self) -> str:
        return f"lost on {self.lost:,} of {self.answered:,}, won on {self.won:,}"


def losses_of(changes: pl.DataFrame, subsets: pl.DataFrame, samples: Path) -> Losses:
    """Takes one setting's rows of both tables, and decodes only the samples that lost."""
    lost = changes.filter(LOST).sort(pl.col("score") - pl.col("base_score"), "sample")
    side = next((side for most, side in SIDES.items() if len(lost) <= most), min(SIDES.values()))
    stored, shown = StoredSamples(samples), []
    for row in lost.head(max(SIDES)).to_dicts():
        sample = stored.named(row["sample"])
        shown.append(Loss(row, sample.question, sample.truth, [jpeg_within(each, side) for each in sample.images]))
    weakest_first = subsets.sort("retained", "subset", nulls_last=True).to_dicts()
    table = download("tables/changes.parquet", changes)
    return Losses(len(changes), len(lost), len(changes.filter(WON)), shown, weakest_first, table)
