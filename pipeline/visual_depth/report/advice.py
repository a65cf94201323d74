"""The recommended cuts as the report shows them, and the checks that a reader of the figures needs."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from visual_depth.core.stored_answer import cut_for_all_tasks
from visual_depth.core.validity import LOW_LETTER_MASS
from visual_depth.store.parquet import Footer, Row


@dataclass(frozen=True)
class CutVerdict:
    """The recommended cut for all of a model's tasks, in words."""

    headline: str
    detail: str
    confirmed: bool


@dataclass(frozen=True)
class Advice:
    model: str
    verdicts: list[CutVerdict]
    """The verdicts on the one cut for all of the model's tasks: without adapters, then with any that were trained."""
    rows: list[Row]


def advise(recommendation: pl.DataFrame, layers: dict[str, int]) -> list[Advice]:
    advice = []
    for rows in recommendation.partition_by("model", maintain_order=True):
        model, for_all = rows["model"][0], pl.col("task").is_null()
        for_all_tasks = rows.filter(for_all).sort("adapted").to_dicts()
        verdicts = [CutVerdict(*cut_for_all_tasks(row, layers[model]), row["confirmed"]) for row in for_all_tasks]
        advice.append(Advice(model, verdicts, rows.sort(for_all, "dataset", "adapted").to_dicts()))
    return advice


def unsure_of_letters(controls: pl.DataFrame, truncation: pl.DataFrame, layers: dict[str, int]) -> list[Row]:
    """Returns the models and datasets where base puts little probability on the options' letters, and how little."""
    depth = pl.col("model").replace_strict(layers, return_dtype=pl.Int64)
    base = pl.concat([controls.filter(control="base"), truncation.filter(cut=depth)], how="diagonal")
    mass = base.filter(metric="letter_mass").group_by("model", "dataset").agg(mass=pl.col("mean").min())
    return mass.filter(pl.col("mass") < LOW_LETTER_MASS).sort("model", "dataset").to_dicts()


@dataclass(frozen=True)
class Note:
    model: str
    dataset: str
    stages: list[str]
    text: str


def lengths(scores: Mapping[Path, Footer]) -> list[Note]:
    """Returns the lengths of prompts and replies, as the scoring noted them."""
    return _notes({path: [footer.provenance.get("lengths")] for path, footer in scores.items()})


def warnings(scores: Mapping[Path, Footer]) -> list[Note]:
    return _notes({path: footer.provenance.get("warnings", []) for path, footer in scores.items()})


def _notes(texts: Mapping[Path, list[str | None]]) -> list[Note]:
    """Returns one note for all the stages that say the same."""
    stages = defaultdict(list)
    for path, said in texts.items():
        for text in filter(None, said):
            stages[path.parent.name, path.stem, text].append(path.parent.parent.name)
    notes = (Note(model, dataset, names, text) for (model, dataset, text), names in stages.items())
    return sorted(notes, key=lambda note: (note.model, note.dataset))
