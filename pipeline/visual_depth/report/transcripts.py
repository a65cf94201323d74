"""What the models said about one sample, in as few lines as tell it all."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import groupby

import polars as pl

from visual_depth.names import Form
from visual_depth.store.parquet import Row

_IS_BASE = pl.col("control").eq_missing("base")
# The stages that are shown, and their rows that truncation does not show already.
ROWS_OF = {
    "methods": pl.lit(True),
    "truncation": pl.lit(True),
    "recovery": _IS_BASE | pl.col("adapted"),
    "cost": _IS_BASE | (pl.col("method") != "cut"),
    "reasoning": pl.col("form") == "chain",
}
STAGE_NAMES = {"truncation": "cuts", "recovery": "cuts with adapters", "cost": "pruning", "reasoning": "cuts"}
FORM_NAMES = {"letter": "letter", "index_answer": "index and answer", "chain": "reasoning chain"}
PRUNINGS = {"fastv": "FastV at the cost of ", "random": "random tokens at the cost of "}
CONTROLS = {"style_only": "cut 0, style alone", "base": "base", "no_image": "no image", "wrong_image": "wrong image"}


@dataclass(frozen=True)
class Line:
    label: str
    text: str
    same_as_base: bool


@dataclass(frozen=True)
class Transcript:
    model: str
    stage: str
    form: Form
    lines: list[Line]

    @property
    def title(self) -> str:
        stage = STAGE_NAMES.get(self.stage, self.stage)
        return ", ".join(filter(None, (self.model, stage, FORM_NAMES.get(self.form))))


def transcripts(rows: pl.DataFrame) -> list[Transcript]:
    """`rows` are one sample's scores, with a column `stage`."""
    stage = pl.col("stage").replace_strict({name: place for place, name in enumerate(ROWS_OF)})
    ordered = rows.sort("model", stage, pl.col("form") != "letter", "form", maintain_order=True)
    parts = ordered.group_by("model", "stage", "form", maintain_order=True)
    return [Transcript(model, stage, form, _lines(_whole_replies(part))) for (model, stage, form), part in parts]


def _whole_replies(rows: pl.DataFrame) -> list[Row]:
    """A chain is stored as a row for each section."""
    text = pl.coalesce(pl.col("section").str.to_titlecase() + ": " + pl.col("text"), "text")
    replies = rows.group_by("control", "method", "setting", "cut", maintain_order=True).agg(text=text.str.join("\n"))
    return replies.sort("method", "cut", maintain_order=True).to_dicts()


def _lines(replies: list[Row]) -> list[Line]:
    """A line for the settings, or the run of cuts, that share a text. Then the controls."""
    controls = {row["control"]: row["text"] for row in replies if row["control"]}
    settings_of = defaultdict(list)
    for row in replies:
        if row["setting"]:
            settings_of[row["text"]].append(row["setting"])
    cuts = (row for row in replies if not row["control"] and not row["setting"])
    unchanged = settings_of.pop(controls["base"], []) if settings_of else []
    lines = [(", ".join(settings), text) for text, settings in settings_of.items()]
    if unchanged:
        lines.append(("every other setting" if lines else "every setting", controls["base"]))
    lines += [
        (PRUNINGS.get(method, "") + _name_cuts([row["cut"] for row in run]), text)
        for (method, text), run in groupby(cuts, key=lambda row: (row["method"], row["text"]))
    ]
    lines += [(label, controls[name]) for name, label in CONTROLS.items() if name in controls]
    return [Line(label, text, text == controls["base"]) for label, text in lines]


def _name_cuts(cuts: list[int]) -> str:
    if len(cuts) == 1:
        return f"cut {cuts[0]}"
    # A range would speak for cuts that were never run.
    unbroken = cuts[-1] - cuts[0] == len(cuts) - 1
    return f"cuts {cuts[0]}\N{EN DASH}{cuts[-1]}" if unbroken else f"cuts {', '.join(map(str, cuts))}"
