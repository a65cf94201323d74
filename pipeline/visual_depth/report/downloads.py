"""A figure's tables as CSV files inside the page."""

import codecs
from dataclasses import dataclass

import polars as pl

from visual_depth.report.table_formats import as_csv

LARGEST_BYTES = 2_000_000


@dataclass(frozen=True)
class Download:
    path: str
    """Of its Parquet file, under the results folder."""
    csv: bytes | None
    """None if it would make the page too large."""

    @property
    def name(self) -> str:
        return self.path.removeprefix("tables/").removesuffix(".parquet").replace("/", "_") + ".csv"


def download(path: str, table: pl.DataFrame) -> Download:
    # Excel reads a file without the mark in the system's own encoding.
    csv = codecs.BOM_UTF8 + as_csv(table).encode()
    return Download(path, csv if len(csv) <= LARGEST_BYTES else None)
