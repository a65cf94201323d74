"""The first samples of a dataset, each with what every model said about it at each cut."""

import io
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import polars as pl

from visual_depth.store.parquet import row_groups
from visual_depth.tasks.images import open_image

SAMPLES_SHOWN = 12
THUMBNAIL_SIZE = (480, 480)
FORMS = {"letter": "letter", "index_answer": "index and answer"}
CONTROLS = {"base": "base", "no_image": "no image", "wrong_image": "wrong image"}


@dataclass(frozen=True)
class Line:
    label: str
    text: str
    same_as_base: bool


@dataclass(frozen=True)
class Transcript:
    title: str
    lines: list[Line]


@dataclass(frozen=True)
class Exhibit:
    name: str
    prompt: str
    truth: list[str]
    thumbnails: list[bytes]
    """JPEG files."""
    transcripts: list[Transcript]


def exhibits(samples: Path, scores: list[Path]) -> list[Exhibit]:
    """From a dataset's samples and its truncation scores, reading only the rows that are shown."""
    rows = [
        row | {"images": [_thumbnail(image) for image in row["images"]]}
        for group in row_groups(samples, stop=SAMPLES_SHOWN)
        for row in group.to_pylist()
    ]
    said = _said(scores, [row["sample"] for row in rows]) if scores else {}
    return [
        Exhibit(row["sample"], row["prompt"], row["truth"] or [], row["images"], said.get(row["sample"], []))
        for row in rows
    ]


def _thumbnail(encoded: bytes) -> bytes:
    image, file = open_image(encoded), io.BytesIO()
    image.thumbnail(THUMBNAIL_SIZE)
    image.save(file, "JPEG", quality=82)
    return file.getvalue()


def _said(scores: list[Path], samples: list[str]) -> dict[str, list[Transcript]]:
    rows = (
        pl.scan_parquet(scores, glob=False)
        .filter(pl.col("sample").is_in(samples))
        .select("sample", "model", "form", "control", "cut", "text")
        .sort("model", pl.col("form") != "letter", "cut")
        .collect(engine="streaming")
    )
    said: dict[str, list[Transcript]] = {}
    for (sample, model, form), part in rows.group_by("sample", "model", "form", maintain_order=True):
        title = f"{model}, {FORMS[form]}" if form in FORMS else model
        said.setdefault(sample, []).append(Transcript(title, _lines(part)))
    return said


def _lines(rows: pl.DataFrame) -> list[Line]:
    """A line for each run of cuts with the same text, then the controls."""
    controls = dict(rows.drop_nulls("control").select("control", "text").iter_rows())
    cuts = rows.filter(pl.col("control").is_null()).select("cut", "text").iter_rows()
    lines = []
    for text, run in groupby(cuts, key=lambda row: row[1]):
        lines.append((_name_cuts([cut for cut, _ in run]), text))
    lines += [(label, controls[name]) for name, label in CONTROLS.items() if name in controls]
    return [Line(label, text, text == controls["base"]) for label, text in lines]


def _name_cuts(cuts: list[int]) -> str:
    if len(cuts) == 1:
        return f"cut {cuts[0]}"
    # A range would speak for cuts that were never run.
    unbroken = cuts[-1] - cuts[0] == len(cuts) - 1
    return f"cuts {cuts[0]}\N{EN DASH}{cuts[-1]}" if unbroken else f"cuts {', '.join(map(str, cuts))}"
