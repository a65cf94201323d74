"""From replies to scores, and from scores to the quality that a setting is judged by."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial

import polars as pl
import pyarrow as pa

from visual_depth.errors import InputError
from visual_depth.names import BASE, Form
from visual_depth.scoring.benchmark import BenchmarkScores
from visual_depth.scoring.cider import Cider
from visual_depth.scoring.metric import KEY, Metric, is_own, metric_for, name_of, own_score
from visual_depth.scoring.replies import Context, scored
from visual_depth.stats.noninferiority import Totals
from visual_depth.stats.summaries import SUMS, UNWEIGHTED
from visual_depth.store.parquet import Row
from visual_depth.store.schemas import SCHEMAS

KEYS = ("stage", "sample", "image", *UNWEIGHTED, "control", "setting", "cut", "adapted")
SAID = ("form", "text", "truth", "token_ids", "new_tokens", "logged_limit", "letter_mass")


def score(
    batches: Iterable[list[Row]],
    bases: Sequence[Row],
    embedder: str,
    benchmark: BenchmarkScores | None = None,
    templated: bool = False,
) -> Iterator[list[Row]]:
    """Each batch of whole samples, scored against base and the truth. `bases` are base's rows of all the batches."""
    references = [row["truth"] for row in _in_form(bases, "caption", "open") if row["truth"]]
    context = Context(Cider(references) if len(references) > 1 else None, benchmark, templated)
    return (scored(rows, embedder, context) for rows in batches)


def unreadable(bases: Sequence[Row], embedder: str) -> Iterator[str]:
    """Why the embedder may say little. Told from base's replies, as a shallow cut writes nonsense in any language."""
    if described := _in_form(bases, "caption", "open"):
        from visual_depth.scoring.text import embedder_warnings  # Takes seconds, which answers need not wait for.

        truths = [text for row in described for text in row["truth"] or ()]
        for which, texts in (("base's replies", [row["text"] for row in described]), ("the truths", truths)):
            yield from (f"in {which}, {each}" for each in (embedder_warnings(texts, embedder) if texts else ()))


def _in_form(bases: Sequence[Row], *forms: Form) -> list[Row]:
    """One for each sample that was asked in one of these forms."""
    return list({row["sample"]: row for row in bases if row["form"] in forms}.values())


@dataclass(frozen=True)
class Quality:
    metric: str
    against: str
    scores: pl.DataFrame
    """Columns: the KEYS, `value` and, beside each value, the `reference`."""
    bases: pl.DataFrame
    """Base's scored reply to each sample, with the columns of SAID."""

    def totals(self, *where: pl.Expr, order: Sequence[str] | None = None, **equal: object) -> dict[str, Totals]:
        """Of each setting whose rows these conditions pick, on the images that it has answered."""
        rows = self.scores.filter(pl.col("control").is_null(), *where, **equal).sort("setting")
        return {own["setting"][0]: _totals(own, order) for own in rows.partition_by("setting")}

    def of_control(self, control: str) -> Totals:
        return _totals(self.scores.filter(control=control), None)


def _totals(rows: pl.DataFrame, order: Sequence[str] | None) -> Totals:
    """In a race the images keep their places in its `order`, so one without a score counts for nothing."""
    base = (pl.col("reference") * pl.col("weight")).sort().sum()
    images = rows.group_by("image").agg(**SUMS, base=base).sort("image")
    if order is not None:
        placed = pl.DataFrame({"image": order}).join(images, on="image", how="left", maintain_order="left")
        images = placed.head(1 + placed["total"].is_not_null().arg_true().to_list()[-1]).fill_null(0)
    kept, of_base, heaviest, sizes = images["total", "base", "heaviest", "size"].to_numpy().T
    return Totals(kept, of_base, heaviest.max(initial=0), len(rows), sizes.sum())


def default_metric(scores: pl.LazyFrame, task: str, format: str | None = None) -> str:
    """It is told from base and the truths, and from no setting."""
    bases = scores.filter(pl.col("form").ne_missing("index_answer"), control=BASE)
    has_truth = pl.col("truth").list.len() > 0
    parsed = pl.when(has_truth.any()).then(pl.col("json_fields_truth").count() / has_truth.sum())
    structured = parsed.otherwise(pl.col("json_fields").count() / pl.len()) >= 0.5
    answered, is_structured = bases.select(pl.col("answer_match_truth").count() > 0, structured).collect().row(0)
    return "json_fields" if is_structured else metric_for(None, task, answered, format)


def quality_of(scores: pl.LazyFrame, metric: Metric, dataset: str) -> Quality:
    """`scores` holds weighted rows, and a column `stage` that says where each is from."""
    scores = scores.with_columns(pl.col("adapted").fill_null(False))
    against, scored = _own_values(scores, metric) if is_own(metric) else _stored_values(scores, str(metric))
    # A cosine can dip below 0, and the bound needs a floor.
    values = scored.select(*KEYS, pl.col("value").clip(0, 1)).drop_nulls("value").collect()
    if values.is_empty():
        raise InputError(f"{KEY}: dataset '{dataset}' has no '{metric}' scores; does it have answers?")
    said = scores.filter(pl.col("form").ne_missing("index_answer"), control="base").select("stage", "sample", *SAID)
    bases = values.filter(control="base").join(said.collect(), on=["stage", "sample"]).unique("sample", keep="first")
    quality = partial(Quality, name_of(metric), against, bases=bases)
    if against == "truth":
        base = values.filter(control="base").select("stage", "sample", reference="value")
        return quality(values.join(base, on=["stage", "sample"]))
    # Recovery does not measure the noise floor; truncation's serves its samples too.
    floor = values.filter(control="noise_floor").select("sample", reference="value")
    return quality(values.join(floor, on="sample", how="left").with_columns(pl.col("reference").fill_null(1)))


def _stored_values(scores: pl.LazyFrame, metric: str) -> tuple[str, pl.LazyFrame]:
    if metric == "json_fields":  # A reference that is not JSON must not leave its sample out of the promise.
        scores = scores.with_columns(pl.coalesce(f"{metric}{each}", f"exact_match{each}") for each in ("", "_truth"))
    if scores.select(pl.col(f"{metric}_truth").count()).collect().item():
        return "truth", scores.with_columns(value=f"{metric}_truth")
    return "base", scores.with_columns(value=metric)


def _own_values(scores: pl.LazyFrame, metric: Metric) -> tuple[str, pl.LazyFrame]:
    rows = (
        scores.filter(pl.col("form").ne_missing("index_answer")).select(*KEYS, "text", "truth", "base_text").collect()
    )
    answered = rows.filter(pl.col("truth").list.len() > 0)
    against, rows = ("truth", answered) if len(answered) else ("base", rows)
    references = pl.col("truth") if against == "truth" else pl.concat_list("base_text")
    # Deep cuts mostly repeat base's text, and the function may be slow.
    score = cache(lambda text, references: own_score(metric, text, list(references)))
    values = [score(text, tuple(given)) for text, given in rows.select("text", references).iter_rows()]
    return against, rows.with_columns(value=pl.Series(values, dtype=pl.Float64)).lazy()


@dataclass(frozen=True)
class Scorer:
    """Scores the replies to one dataset as they come, without a file in between."""

    dataset: str
    task: str
    metric: Metric | None
    """None for the default."""
    embedder: str
    weights: pl.DataFrame
    """For each `sample` of the draw in turn, the columns of `Subsets.weigh`."""
    templated: bool = False
    format: str | None = None
    benchmark: Callable[[list[Row]], BenchmarkScores | None] = lambda replies: None

    def scores(self, replies: Iterable[Row], bases: Sequence[Row]) -> pl.DataFrame:
        """Base's reply to each sample must be among `replies`. A user's function needs no embedder."""
        rows = [{"task": self.task, "control": None, "section": None} | row for row in replies]
        if callable(self.metric):
            texts = {row["sample"]: row["text"] for row in bases}
            rows = [row | {"base_text": texts[row["sample"]]} for row in rows]
        else:
            (rows,) = score([rows], bases, self.embedder, self.benchmark(rows), self.templated)
        return pl.DataFrame(pa.Table.from_pylist(rows, SCHEMAS["scores"])).drop("model", "dataset")

    def quality(self, scores: pl.DataFrame, default: str | None = None) -> Quality:
        weighted = scores.lazy().join(self.weights.lazy(), on="sample").with_columns(stage=pl.lit(""))
        metric = self.metric or default or default_metric(weighted, self.task, self.format)
        return quality_of(weighted, metric, self.dataset)

    def remarks(self, bases: Sequence[Row]) -> Iterable[str]:
        return () if callable(self.metric) else unreadable(bases, self.embedder)
