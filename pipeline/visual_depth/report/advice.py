"""The best setting and the recommended cut in plain words, and the checks that a reader of the figures needs."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from visual_depth.core.validity import LOW_LETTER_MASS
from visual_depth.core.verdict import leading, saving
from visual_depth.names import ANY_ENGINE, BASE, PROSE_METRICS
from visual_depth.store.parquet import Footer, Row

SAVINGS = {"flops_saved": "FLOPs", "latency_saved_low": "latency", "cache_saved": "key/value cache"}


@dataclass(frozen=True)
class Answer:
    lead: Row
    """The recommended row, or else the best estimate."""
    rows: list[Row]

    @property
    def headline(self) -> str:
        row = self.lead
        if not row["recommended"]:
            return row["note"].partition(".")[0] + "."
        if row["flops_saved"] is None:  # It runs where base does.
            return f"Use {row['setting']}."
        where = "plain transformers" if row["runs_in"] == ANY_ENGINE else "visual-depth's runtime"
        return f"Use {row['setting']}, which runs in {where}."

    @property
    def sentences(self) -> list[str]:
        """What follows the headline."""
        lead = self.lead
        if not lead["recommended"]:
            return [lead["note"].removeprefix(self.headline).strip(), *from_and_to(lead)]
        others = [row for row in self.rows if row is not lead and row["confirmed"] and row["runs_in"] == ANY_ENGINE]
        in_any_engine = [f"In plain transformers, use {row['setting']}: it {_outcome(row)}." for row in others]
        return [f"It {_outcome(lead)}.", *from_and_to(lead), lead["note"], *in_any_engine]

    @property
    def others(self) -> list[str]:
        """Why each other setting lost."""
        return list(self.lead.get("others") or ())


def answers(best_setting: pl.DataFrame) -> list[Answer]:
    by_pair = (rows.to_dicts() for rows in best_setting.partition_by("model", "dataset", maintain_order=True))
    return [Answer(leading(rows), rows) for rows in by_pair]


def from_and_to(row: Row) -> Iterator[str]:
    if row.get("quality") is None:
        return
    spec = ".3f" if row["metric"] in PROSE_METRICS else ".0%"
    name = row["metric"].replace("_", " ") + " with base" * (row["against"] == BASE)
    changes = [f"{name} {row['base_quality']:{spec}} to {row['quality']:{spec}}"]
    if row["latency_ms"]:
        unit, scale = ("s", 1000) if row["base_latency_ms"] >= 1000 else ("ms", 1)
        changes.append(f"{row['base_latency_ms'] / scale:.1f} {unit} to {row['latency_ms'] / scale:.1f} {unit} a reply")
    yield f"From base to {row['setting']}: {', '.join(changes)}."


def savings(row: Row) -> str:
    others = {"flops_saved": "FLOPs", "tokens_saved": "prompt's tokens", "money_saved": "money"}
    parts = [f"{row[key]:.0%} of the {name}" for key, name in others.items() if row.get(key) is not None]
    return " and ".join([saving(row), *parts]) if row["latency_saved"] is not None else f"saves {' and '.join(parts)}"


def _outcome(row: Row) -> str:
    return f"{savings(row)}, and keeps {row['retained']:.1%} of base's quality"


@dataclass(frozen=True)
class Verdict:
    headline: str
    detail: str
    confirmed: bool


@dataclass(frozen=True)
class Advice:
    model: str
    verdicts: list[Verdict]
    """On the one cut for all of the model's tasks: without adapters, then with them if any were trained."""
    rows: list[Row]


def advise(recommendation: pl.DataFrame, layers: dict[str, int]) -> list[Advice]:
    advice = []
    for rows in recommendation.partition_by("model", maintain_order=True):
        model, for_all = rows["model"][0], pl.col("task").is_null()
        verdicts = [_verdict(row, layers[model]) for row in rows.filter(for_all).sort("adapted").to_dicts()]
        advice.append(Advice(model, verdicts, rows.sort(for_all, "dataset", "adapted").to_dicts()))
    return advice


def _verdict(row: Row, layers: int) -> Verdict:
    lead = "With adapters" if row["adapted"] else "For all tasks"
    if row["cut"] == layers:
        return Verdict(f"{lead}, no cut is confirmed.", row["note"], row["confirmed"])
    cut = f"drop the image tokens after layer {row['cut']} of {layers}"
    doubt = "" if row["confirmed"] else "no cut is confirmed. The best estimate is to "
    headline = f"{lead}, {doubt}{cut}."
    sentences = []
    if row["retained"] is not None:
        sentences.append(f"On the hardest task that keeps {row['retained']:.1%} of base's quality.")
    if saved := [f"{row[key]:.0%} of the {name}" for key, name in SAVINGS.items() if (row[key] or 0) > 0]:
        sentences.append(f"It saves at least {', '.join(saved)}.")
    sentences.append(row["note"])
    if row["n_needed"]:
        sentences.append(f"About {row['n_needed']:,} samples in all would confirm it.")
    return Verdict(headline, " ".join(sentences), row["confirmed"])


def unsure_of_letters(controls: pl.DataFrame, truncation: pl.DataFrame, layers: dict[str, int]) -> list[Row]:
    """The models and datasets where base puts little probability on the options' letters, and how little."""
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
    """Of prompts and replies, as the scoring noted them."""
    return _notes({path: [footer.provenance.get("lengths")] for path, footer in scores.items()})


def warnings(scores: Mapping[Path, Footer]) -> list[Note]:
    return _notes({path: footer.provenance.get("warnings", []) for path, footer in scores.items()})


def _notes(texts: Mapping[Path, list[str | None]]) -> list[Note]:
    """Stages that say the same share a note."""
    stages = defaultdict(list)
    for path, said in texts.items():
        for text in filter(None, said):
            stages[path.parent.name, path.stem, text].append(path.parent.parent.name)
    notes = (Note(model, dataset, names, text) for (model, dataset, text), names in stages.items())
    return sorted(notes, key=lambda note: (note.model, note.dataset))
