"""Formats a table as text, CSV, Markdown or LaTeX, escaping users' text so that it is not read as commands."""

import codecs
import json
import re
from collections.abc import Callable
from dataclasses import dataclass

import polars as pl
from tabulate import tabulate

LARGEST_DOWNLOAD_BYTES = 2_000_000
# A spreadsheet would run a cell that starts so as a formula.
FORMULA = r"^([=+\-@\t\r])"
LATEX_WORDS = {
    "\\": "textbackslash",
    "~": "textasciitilde",
    "^": "textasciicircum",
    "<": "textless",
    ">": "textgreater",
    "|": "textbar",
}


def as_csv(table: pl.DataFrame) -> str:
    return _flat(table).with_columns(pl.col(pl.String).str.replace(FORMULA, "'$1")).write_csv()


def as_text(table: pl.DataFrame) -> str:
    return _laid_out(table, "simple", str)


def as_markdown(table: pl.DataFrame) -> str:
    return _laid_out(table, "pipe", lambda text: re.sub(r"[\\`*_\[\]<>|&~$@]|:(?=//)", r"\\\g<0>", text))


def as_latex(table: pl.DataFrame) -> str:
    return _laid_out(table, "latex_raw", lambda text: re.sub(r"[\\~^<>|&%$#_{}\[*]|-(?=-)", _for_latex, text))


FORMATS = {"text": as_text, "csv": as_csv, "markdown": as_markdown, "latex": as_latex}


def _for_latex(match: re.Match[str]) -> str:
    if (mark := match[0]) in LATEX_WORDS:
        return f"\\{LATEX_WORDS[mark]}{{}}"
    # Braces keep [ and * from joining the line break before them, and two hyphens from becoming a dash.
    return f"{{{mark}}}" if mark in "[*-" else f"\\{mark}"


def _flat(table: pl.DataFrame) -> pl.DataFrame:
    """Returns the table with each list written as JSON."""
    lists = [column for column in table if column.dtype == pl.List]
    return table.with_columns(
        pl.Series(column.name, [_as_json(cell) for cell in column.to_list()], pl.String) for column in lists
    )


def _as_json(cell: list[object] | None) -> str | None:
    return None if cell is None else json.dumps(cell, ensure_ascii=False)


def _laid_out(table: pl.DataFrame, style: str, escape: Callable[[str], str]) -> str:
    def written(cell: object) -> str:
        if isinstance(cell, float):
            return f"{cell:.3f}" if abs(cell) >= 0.01 or not cell else f"{cell:.2g}"
        # Line breaks would end the row, and other control characters would steer a terminal.
        plain = re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]", lambda match: ascii(match[0])[1:-1], str(cell))
        return "" if cell is None else escape(plain)

    rows = [list(map(written, row)) for row in _flat(table).iter_rows()]
    sides = ["right" if kind.is_numeric() else "left" for kind in table.dtypes] if rows else None
    return tabulate(rows, list(map(written, table.columns)), style, disable_numparse=True, colalign=sides) + "\n"


@dataclass(frozen=True)
class Download:
    """A table as a CSV file inside the page."""

    path: str
    """The path of its Parquet file, under the results folder."""
    csv: bytes | None
    """The table as CSV, or None if that would make the page too large."""

    @property
    def name(self) -> str:
        return self.path.removeprefix("tables/").removesuffix(".parquet").replace("/", "_") + ".csv"


def download(path: str, table: pl.DataFrame) -> Download:
    # Excel reads a file without the mark in the system's own encoding.
    csv = codecs.BOM_UTF8 + as_csv(table).encode()
    return Download(path, csv if len(csv) <= LARGEST_DOWNLOAD_BYTES else None)
