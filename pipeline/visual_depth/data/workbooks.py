"""Reads an Excel workbook's sheets as rows of text, each cell as it was typed."""

import re
import warnings
from datetime import datetime, time
from decimal import Decimal
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from visual_depth.errors import InputError

MAX_UNPACKED_BYTES = 200_000_000
MAX_CELLS = 5_000_000
PLAIN_FORMAT = re.compile(r"(#,##)?(0+)(?:\.(0+))?(%?)")


def visible_sheets(path: Path) -> dict[str, list[list[str]]]:
    # A workbook gives either its formulas or their stored results.
    results, formulas = _load(path, data_only=True), _load(path, data_only=False)
    return {
        sheet.title: _grid(sheet, formulas[sheet.title], f"{path}, sheet '{sheet.title}'")
        for sheet in results.worksheets
        if sheet.sheet_state == "visible"
    }


def _load(path: Path, data_only: bool) -> Any:
    import openpyxl

    try:
        with ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise ValueError(f"it unpacks to more than the limit of {MAX_UNPACKED_BYTES:,} bytes; save it as CSV")
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which we do not read
            return openpyxl.load_workbook(path, data_only=data_only)
    except Exception as error:  # openpyxl passes on whatever its ZIP and XML readers raise
        raise InputError(f"{path} is not a readable Excel workbook: {error}") from None


def _grid(sheet: Any, formulas: Any, where: str) -> list[list[str]]:
    if sheet.max_row * sheet.max_column > MAX_CELLS:
        raise InputError(f"{where} spans more than the limit of {MAX_CELLS:,} cells; save it as CSV")
    for cell in (cell for row in formulas.iter_rows() for cell in row if cell.data_type == "f"):
        # A formula whose result is an empty text has the type "str".
        if (result := sheet[cell.coordinate]).value is None and result.data_type == "n":
            raise InputError(f"{where}: the formula in {cell.coordinate} has no result; open the file and save it")
    grid = [[_as_typed(cell.value, cell.number_format) for cell in row] for row in sheet.iter_rows()]
    for merged in sheet.merged_cells.ranges:  # one image beside several questions
        for row in grid[merged.min_row : merged.max_row]:
            row[merged.min_col - 1] = grid[merged.min_row - 1][merged.min_col - 1]
    return grid


def _as_typed(value: Any, number_format: str) -> str:
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number(Decimal(f"{value:.15g}"), number_format)
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    if isinstance(value, time) and "s" not in number_format:
        return f"{value:%H:%M}" if "hh" in number_format else f"{value.hour}:{value:%M}"
    return str(value)


def _number(value: Decimal, number_format: str) -> str:
    """Formats a number with the zeros and the percent sign of its Excel format, but never rounds it."""
    match = PLAIN_FORMAT.fullmatch(number_format)
    thousands, whole, decimals, percent = match.groups("") if match else ("", "0", "", "")
    value = (value * 100 if percent else value).normalize()
    before, _, after = format(abs(value), ",f" if thousands else "f").partition(".")
    digits = ".".join(filter(None, (before.zfill(len(whole)), after.ljust(len(decimals), "0"))))
    return "-" * (value < 0) + digits + percent
