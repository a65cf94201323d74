"""A figure's tables as CSV files inside the page."""

import codecs
from dataclasses import dataclass

import polars as pl

LARGEST_BYTES = 2_000_000
# A spreadsheet would run a cell that starts so as a formula.
FORMULA = r"^([=+\-@\t\r])"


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
    text = table.with_columns(pl.col(pl.String).str.replace(FORMULA, "'$1")).write_csv()
    # Excel reads a file without the mark in the system's own encoding.
    csv = codecs.BOM_UTF8 + text.encode()
    return Download(path, csv if len(csv) <= LARGEST_BYTES else None)
