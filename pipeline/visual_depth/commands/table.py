"""Prints a stored table."""

import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import polars as pl

from visual_depth.errors import InputError, nearest
from visual_depth.report.table_formats import FORMATS
from visual_depth.stats.comparisons import at_equal_budgets
from visual_depth.store import parquet
from visual_depth.store.schemas import SCHEMAS
from visual_depth.study.layout import table_path

BUDGETS = (0.75, 0.5, 0.25)


def table(
    results: Path,
    name: str,
    style: str,
    where: list[str] | None,
    long: bool,
    budgets: list[float] | None,
    of: str | None,
) -> None:
    name = name.removeprefix("tables/").removesuffix(".parquet")
    is_by_budget = name == "methods" and not long
    if (budgets or of) and not is_by_budget:
        raise InputError("--budgets and --of are for the table `methods`, without --long")
    if not all(0 < budget <= 1 for budget in budgets or ()):
        raise InputError("--budgets are shares of base's cost, above 0 and at most 1, such as 0.5")
    table = _filtered(_read(results, name), where or ())
    if is_by_budget and table.height:
        costs, controls = _read(results, "method_costs"), _read(results, "controls/methods")
        table = at_equal_budgets(table, costs, controls, _best_setting(results), budgets or BUDGETS, of or "decoder")
    if style != "csv" and table.height:  # A script wants the same columns every time.
        table = table.select(column for column in table if column.count())
    if style == "text":
        print(FORMATS[style](table), end="")
    else:  # For a file, whatever the terminal can show.
        sys.stdout.buffer.write(FORMATS[style](table).encode())


def _read(results: Path, name: str) -> pl.DataFrame:
    folder = results.expanduser() / "tables"
    stored = {path.relative_to(folder).with_suffix("").as_posix(): path for path in folder.rglob("[!.]*.parquet")}
    if not stored:
        raise InputError(f"{folder} holds no tables: name the `results` folder of a study that has run")
    if name not in stored:
        raise InputError(f"{folder} has no table '{name}'; it has {', '.join(sorted(stored))}")
    parquet.verified(stored[name])
    return parquet.read(stored[name])


def _best_setting(results: Path) -> pl.DataFrame:
    """Returns the table `best_setting`, which is empty if the run stopped before making it."""
    is_stored = (results.expanduser() / table_path("best_setting")).exists()
    return _read(results, "best_setting") if is_stored else pl.DataFrame(SCHEMAS["best_setting"].empty_table())


def _filtered(table: pl.DataFrame, conditions: Sequence[str]) -> pl.DataFrame:
    """Returns the rows that have, in each named column, one of the values that are given for it."""
    wanted = defaultdict(list)
    for column, equals, value in (condition.partition("=") for condition in conditions):
        if not equals:
            raise InputError(f"--where takes COLUMN=VALUE, not '{column}'")
        if column not in table.columns:
            raise InputError(
                f"--where: no column is named '{column}'; the nearest is '{nearest(column, table.columns)}'"
            )
        if table[column].dtype.is_nested():
            raise InputError(f"--where: '{column}' holds lists, which it cannot compare")
        wanted[column].append(value.lower() if table[column].dtype == pl.Boolean else value)
    for column, values in wanted.items():
        known = table[column].cast(pl.String).drop_nulls().unique().to_list()
        for value in set(values) - set(known):
            hint = f"; the nearest is '{nearest(value, known)}'" if known else ""
            raise InputError(f"--where: no row has '{value}' as its {column}{hint}")
    return table.filter(*(pl.col(column).cast(pl.String).is_in(values) for column, values in wanted.items()), True)
