"""The samples of a dataset that lost most, each with what every model said about it under each setting."""

import io
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from visual_depth.data.images import open_image
from visual_depth.data.prompts import Wording, forms_of
from visual_depth.data.sample import Sample
from visual_depth.names import Form
from visual_depth.paper.claims.results import main_metric
from visual_depth.report.transcripts import FORM_NAMES, ROWS_OF, Transcript, transcripts
from visual_depth.store.schemas import SCHEMAS
from visual_depth.study.samples import StoredSamples

SAMPLES_SHOWN = 12
THUMBNAIL_SIZE = (480, 480)


@dataclass(frozen=True)
class Exhibit:
    name: str
    loss: float | None
    against: str
    truth: Sequence[str]
    thumbnails: list[bytes]
    """JPEG files."""
    prompts: dict[str, str]
    """By the name of their form."""
    transcripts: list[Transcript]


def exhibits(samples: Path, wording: Wording, scores: Mapping[str, Sequence[Path]]) -> list[Exhibit]:
    """From a dataset's samples and its scores by stage. Only the samples that are shown are decoded."""
    frames = [_scan(stage, scores[stage]) for stage in ROWS_OF if scores.get(stage)]
    if not frames:
        return []
    rows = pl.concat(frames)
    worst = _worst(_losses(rows))
    shown = rows.filter(pl.col("sample").is_in(worst["sample"].to_list())).collect(engine="streaming")
    stored, names = StoredSamples(samples), pl.scan_parquet(samples, glob=False).select("sample").collect()["sample"]
    places = {name: place for place, name in enumerate(names)}
    return [
        _exhibit(stored[places[name]], loss, against, wording, shown.filter(sample=name))
        for name, loss, against in worst.select("sample", "loss", "against").iter_rows()
    ]


def first_prompts(samples: Path, wording: Wording, task: str, scores: Mapping[str, Sequence[Path]]) -> dict[str, str]:
    """The first sample's, in each form that was asked of it."""
    sample = StoredSamples(samples)[0]
    columns = (pl.scan_parquet(path, glob=False).select("form").unique() for each in scores.values() for path in each)
    asked = {form for column in columns for form in column.collect()["form"]}
    first, *others = forms_of(sample, task)
    if sample.choices:
        others.append("chain")
    return _prompts(sample, wording, [first, *(form for form in others if form in asked)])


def _prompts(sample: Sample, wording: Wording, forms: Iterable[Form]) -> dict[str, str]:
    system = {"system prompt": wording.system} if wording.system else {}
    return system | {FORM_NAMES.get(form, ""): wording.text(sample, form) for form in forms}


def _scan(stage: str, paths: Sequence[Path]) -> pl.LazyFrame:
    """An older file may lack the newer columns."""
    schema = pl.DataFrame(SCHEMAS["scores"].empty_table()).schema
    rows = pl.scan_parquet(list(paths), glob=False, schema=schema, missing_columns="insert")
    return rows.filter(ROWS_OF[stage]).with_columns(stage=pl.lit(stage))


def _losses(rows: pl.LazyFrame) -> pl.DataFrame:
    """For each sample, stage and form: how far the settings' scores fall under base's, in total, and their number."""
    reply = ("stage", "model", "sample", "form", "section")
    truth = pl.coalesce(main_metric("_truth"), "index_answer_match_truth")
    agreement = pl.coalesce(main_metric(), "index_answer_match", "semantic_similarity")
    is_base = pl.col("control").eq_missing("base")
    scored = (
        rows.filter(is_base | pl.col("control").is_null())
        .select(*reply, is_base=is_base, truth=truth, agreement=agreement)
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
    """The samples to show, worst first. A stage or form that only some samples have gets its worst one shown."""
    mean = (pl.col("total").sum().over("sample") / pl.col("count").sum().over("sample")).round(6).fill_nan(None)
    against = pl.when("has_truth").then(pl.lit("the truth")).otherwise(pl.lit("base"))
    ranked = losses.with_columns(loss=mean, against=against).sort(-pl.col("loss"), "sample", nulls_last=True)
    needed = ranked.unique(["stage", "form"], keep="first", maintain_order=True)["sample"].unique().to_list()
    samples = ranked.unique("sample", keep="first", maintain_order=True)
    is_needed = pl.col("sample").is_in(needed)
    return samples.filter(is_needed | ((~is_needed).cum_sum() <= SAMPLES_SHOWN - len(needed)))


def _exhibit(sample: Sample, loss: float | None, against: str, wording: Wording, rows: pl.DataFrame) -> Exhibit:
    said = transcripts(rows)
    prompts = _prompts(sample, wording, (each.form for each in said))
    return Exhibit(sample.id, loss, against, sample.truth, list(map(_thumbnail, sample.images)), prompts, said)


def _thumbnail(encoded: bytes) -> bytes:
    image, file = open_image(encoded), io.BytesIO()
    image.thumbnail(THUMBNAIL_SIZE)
    image.save(file, "JPEG", quality=82)
    return file.getvalue()
