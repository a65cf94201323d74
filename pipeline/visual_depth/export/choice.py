"""Which setting is exported: a cut or a method's, the recommended one or one that the user names."""

import json
from dataclasses import dataclass
from typing import Any

import polars as pl

from visual_depth.errors import InputError, nearest
from visual_depth.export.results import Results
from visual_depth.names import ALL_TASKS, BASE
from visual_depth.study import layout
from visual_depth.study.layout import table_path

NO_METHODS = "give the config `methods: auto`, and run the study"


@dataclass(frozen=True)
class Choice:
    label: str
    stage: str
    """The one that tried it."""
    keys: dict[str, Any]
    """Of its rows in that stage's table."""
    record: dict[str, Any]
    """What `load_cut` rebuilds it from."""
    adapter: str | None
    """A folder of the results."""


def best_setting(results: Results) -> Choice:
    dataset = results.one_dataset()
    rows = results.rows(table_path("best_setting"), NO_METHODS).filter(dataset=dataset)
    if not rows["recommended"].any():
        notes = "".join(f"\n  {place}: {note}" for place, note in rows["runs_in", "note"].iter_rows())
        raise InputError(
            f"no setting is confirmed for '{results.model}' on '{dataset}'. "
            f"To export one anyway, give --setting.{notes}"
        )
    return named_setting(results, rows.filter("recommended")["setting"].item())


def named_setting(results: Results, label: str) -> Choice:
    costs = results.rows(
        layout.path(layout.METHOD_COSTS, model=results.model, dataset=results.one_dataset()), NO_METHODS
    )
    tried = {row["setting"]: row for row in costs.to_dicts() if row["setting"] != BASE}
    alike = [each for each in tried if "".join(each.split()).casefold() == "".join(label.split()).casefold()]
    if not (row := tried.get(alike[0] if len(alike) == 1 else label)):
        raise InputError(
            f"--setting: '{label}' was not tried; the nearest is '{nearest(label, tried)}'. "
            f"These were: {'; '.join(tried)}"
        )
    entry = json.loads(row["entry"])
    record = (
        {"cut": entry["layer"]} if entry["use"] == "Cut" else {"method": entry, "sources": json.loads(row["sources"])}
    )
    return Choice(row["setting"], "methods", {"setting": row["setting"]}, record, row["adapter"])


def a_cut(results: Results, cut: int | None, with_adapter: bool) -> Choice:
    """By default the recommended one."""
    with_adapter &= results.dataset is not None
    if cut is None:
        cut, with_adapter = _recommended_cut(results, with_adapter)
    layers = results.rows(layout.path(layout.MODEL, model=results.model))["layers"].item()
    if not 0 <= cut <= layers:
        raise InputError(f"cut {cut} is outside the 0..{layers} layers of '{results.model}'")
    adapter = f"adapters/{results.model}/{results.dataset}/cut-{cut}"
    if with_adapter and (results.root / adapter).is_dir():
        return Choice(f"Cut({cut})+adapter", "recovery", {"cut": cut, "adapted": True}, {"cut": cut}, adapter)
    return Choice(f"Cut({cut})", "truncation", {"cut": cut}, {"cut": cut}, None)


def _recommended_cut(results: Results, with_adapter: bool) -> tuple[int, bool]:
    """The shallowest confirmed cut, and whether it needs its adapter."""
    dataset = results.dataset or ALL_TASKS
    rows = results.rows(table_path("recommendation"), "finish the study, or give --cut, --best or --setting")
    rows = rows.filter(with_adapter | ~pl.col("adapted"), dataset=dataset)
    if not rows["confirmed"].any():
        notes = "".join(f"\n  cut {cut}: {note}" for cut, note in rows["cut", "note"].iter_rows())
        raise InputError(
            f"no cut is confirmed for '{results.model}' on '{dataset}'. To export one anyway, give --cut; "
            f"for the best setting of any method, give --best.{notes}"
        )
    cut, adapted = rows.filter("confirmed").sort("cut", "adapted")["cut", "adapted"].row(0)
    return cut, adapted
