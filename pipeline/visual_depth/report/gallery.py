"""Builds the gallery: a dataset's samples that lost the most quality, each with every model's replies in brief."""

import io
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import polars as pl

from visual_depth.data.images import open_image
from visual_depth.data.prompts import Wording, forms_of
from visual_depth.data.sample import Sample
from visual_depth.data.stored_samples import StoredSamples
from visual_depth.names import Form
from visual_depth.paper.claims.evidence import IS_BASE, main_metric
from visual_depth.store.parquet import Row
from visual_depth.store.schemas import SCHEMAS

# The stages that are shown, and their rows that truncation does not show already.
ROWS_OF = {
    "methods": pl.lit(True),
    "truncation": pl.lit(True),
    "recovery": IS_BASE | pl.col("adapted"),
    "cost": IS_BASE | (pl.col("method") != "cut"),
    "reasoning": pl.col("form") == "chain",
}
STAGE_NAMES = {"truncation": "cuts", "recovery": "cuts with adapters", "cost": "pruning", "reasoning": "cuts"}
FORM_NAMES = {"letter": "letter", "index_answer": "index and answer", "chain": "reasoning chain"}
PRUNINGS = {"fastv": "FastV at the cost of ", "random": "random tokens at the cost of "}
CONTROLS = {"style_only": "cut 0, style alone", "base": "base", "no_image": "no image", "wrong_image": "wrong image"}
SAMPLES_SHOWN = 12
THUMBNAIL_SIDE, PICTURE_SIDE = 152, 1024


@dataclass(frozen=True)
class Line:
    label: str
    text: str
    same_as_base: bool
    is_named: bool = False
    """Whether this line is of the setting that the report's summary names."""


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


def transcripts(rows: pl.DataFrame, named: Mapping[str, str | None] = {}) -> list[Transcript]:
    """Returns a sample's replies by model, stage and form.

    `rows` are its scores, with a column `stage`. `named` has each model's setting in the summary.
    """
    stage = pl.col("stage").replace_strict({name: place for place, name in enumerate(ROWS_OF)})
    ordered = rows.sort("model", stage, pl.col("form") != "letter", "form", maintain_order=True)
    parts = ordered.group_by("model", "stage", "form", maintain_order=True)
    return [
        Transcript(model, stage, form, _lines(_whole_replies(part), stage, named.get(model)))
        for (model, stage, form), part in parts
    ]


def _whole_replies(rows: pl.DataFrame) -> list[Row]:
    """Returns one row for each reply, joining the sections of a chain, which are stored as a row each."""
    text = pl.coalesce(pl.col("section").str.to_titlecase() + ": " + pl.col("text"), "text")
    replies = rows.group_by("control", "method", "setting", "cut", maintain_order=True).agg(text=text.str.join("\n"))
    return replies.sort("method", "cut", maintain_order=True).to_dicts()


def _label(row: Row, stage: str) -> str:
    return {"truncation": "Cut({})", "recovery": "Cut({})+adapter"}.get(stage, "").format(row["cut"])


def _lines(replies: list[Row], stage: str, named: str | None) -> list[Line]:
    """Returns a transcript's lines: the settings, the `named` one first, then the cuts in order, then the controls.

    Settings that gave the same text share a line, and so do consecutive cuts. The named one has a line of its own.
    """
    controls = {row["control"]: row["text"] for row in replies if row["control"]}
    base, settings_of, lines = controls["base"], defaultdict(list), []
    for row in (row for row in replies if row["setting"]):
        if row["setting"] == named:
            lines.append(Line(row["setting"], row["text"], row["text"] == base, is_named=True))
        else:
            settings_of[row["text"]].append(row["setting"])
    unchanged = settings_of.pop(base, [])
    lines += [Line(", ".join(settings), text, False) for text, settings in settings_of.items()]
    if unchanged:
        lines.append(Line("every other setting" if lines else "every setting", base, True))
    cuts = (row for row in replies if not row["control"] and not row["setting"])
    for (method, text, is_named), run in groupby(
        cuts, key=lambda row: (row["method"], row["text"], _label(row, stage) == named)
    ):
        label = PRUNINGS.get(method, "") + _name_cuts([row["cut"] for row in run])
        lines.append(Line(label, text, text == base, is_named))
    shown = (name for name in CONTROLS if name in controls)
    return lines + [Line(CONTROLS[name], controls[name], controls[name] == base and name != "base") for name in shown]


def _name_cuts(cuts: list[int]) -> str:
    if len(cuts) == 1:
        return f"cut {cuts[0]}"
    # A range would speak for cuts that were never run.
    unbroken = cuts[-1] - cuts[0] == len(cuts) - 1
    return f"cuts {cuts[0]}\N{EN DASH}{cuts[-1]}" if unbroken else f"cuts {', '.join(map(str, cuts))}"


@dataclass(frozen=True)
class Exhibit:
    name: str
    loss: float | None
    against: str
    truth: Sequence[str]
    thumbnails: list[bytes]
    pictures: list[bytes]
    """The images at their larger size, as JPEG files like the thumbnails."""
    prompts: dict[str, str]
    """The sample's prompts, by the name of their form."""
    transcripts: list[Transcript]


def exhibits(
    samples: Path, wording: Wording, scores: Mapping[str, Sequence[Path]], named: Mapping[str, str | None] = {}
) -> list[Exhibit]:
    """Builds the gallery's entries from a dataset's samples and its scores by stage.

    Only the samples that are shown are decoded.
    """
    frames = [_scan(stage, scores[stage]) for stage in ROWS_OF if scores.get(stage)]
    if not frames:
        return []
    rows = pl.concat(frames)
    worst = _worst(_losses(rows))
    shown = rows.filter(pl.col("sample").is_in(worst["sample"].to_list())).collect(engine="streaming")
    stored = StoredSamples(samples)
    return [
        _exhibit(stored.named(name), loss, against, wording, transcripts(shown.filter(sample=name), named))
        for name, loss, against in worst.select("sample", "loss", "against").iter_rows()
    ]


def first_prompts(samples: Path, wording: Wording, task: str, scores: Mapping[str, Sequence[Path]]) -> dict[str, str]:
    """Returns the first sample's prompt in each form that was asked."""
    sample = StoredSamples(samples)[0]
    columns = (pl.scan_parquet(path, glob=False).select("form").unique() for each in scores.values() for path in each)
    asked = {form for column in columns for form in column.collect()["form"]}
    first, *others = forms_of(sample, task)
    if sample.choices:
        others.append("chain")
    return _prompts(sample, wording, [first, *(form for form in others if form in asked)])


def _prompts(sample: Sample, wording: Wording, forms: Iterable[Form]) -> dict[str, str]:
    before = {"system prompt": system} if (system := wording.system or sample.system) else {}
    if earlier := [
        f"{role}: {' '.join(part or '(an image)' for part in parts)}" for role, parts in sample.messages[:-1]
    ]:
        before["earlier turns"] = "\n".join(earlier)
    return before | {FORM_NAMES.get(form, ""): wording.text(sample, form) for form in forms}


def _scan(stage: str, paths: Sequence[Path]) -> pl.LazyFrame:
    """Scans the scores that the gallery shows of a stage. Columns that an older file lacks are null."""
    schema = pl.DataFrame(SCHEMAS["scores"].empty_table()).schema
    rows = pl.scan_parquet(list(paths), glob=False, schema=schema, missing_columns="insert", extra_columns="ignore")
    return rows.filter(ROWS_OF[stage]).with_columns(stage=pl.lit(stage))


def _losses(rows: pl.LazyFrame) -> pl.DataFrame:
    """Returns the settings' total loss of score against base, and their number, for each sample, stage and form."""
    reply = ("stage", "model", "sample", "form", "section")
    truth = pl.coalesce(main_metric("_truth"), "index_answer_match_truth")
    agreement = pl.coalesce(main_metric(), "index_answer_match", "semantic_similarity")
    scored = (
        rows.filter(IS_BASE | pl.col("control").is_null())
        .select(*reply, is_base=IS_BASE, truth=truth, agreement=agreement)
        .collect(engine="streaming")
    )
    has_truth = pl.col("truth").count().over("sample") > 0
    score = pl.col("score")
    return (
        scored.with_columns(score=pl.when(has_truth).then("truth").otherwise("agreement"), has_truth=has_truth)
        .with_columns(loss=score.filter("is_base").first().over(reply) - score)
        .filter(~pl.col("is_base"))
        .group_by("sample", "stage", "form", "has_truth")
        .agg(total=pl.col("loss").sum(), count=pl.col("loss").count())
    )


def _worst(losses: pl.DataFrame) -> pl.DataFrame:
    """Returns the samples to show, worst first.

    A stage or form that only some samples have gets its worst one shown.
    """
    mean = (pl.col("total").sum().over("sample") / pl.col("count").sum().over("sample")).round(6).fill_nan(None)
    against = pl.when("has_truth").then(pl.lit("the truth")).otherwise(pl.lit("base"))
    ranked = losses.with_columns(loss=mean, against=against).sort(-pl.col("loss"), "sample", nulls_last=True)
    needed = ranked.unique(["stage", "form"], keep="first", maintain_order=True)["sample"].unique().to_list()
    samples = ranked.unique("sample", keep="first", maintain_order=True)
    is_needed = pl.col("sample").is_in(needed)
    return samples.filter(is_needed | ((~is_needed).cum_sum() <= SAMPLES_SHOWN - len(needed)))


def _exhibit(sample: Sample, loss: float | None, against: str, wording: Wording, said: list[Transcript]) -> Exhibit:
    prompts = _prompts(sample, wording, (each.form for each in said))
    thumbnails, pictures = (
        [jpeg_within(each, side) for each in sample.images] for side in (THUMBNAIL_SIDE, PICTURE_SIDE)
    )
    return Exhibit(sample.id, loss, against, sample.truth, thumbnails, pictures, prompts, said)


def jpeg_within(encoded: bytes, side: int) -> bytes:
    image, file = open_image(encoded), io.BytesIO()
    image.thumbnail((side, side))
    image.save(file, "JPEG", quality=82)
    return file.getvalue()
