"""From replies to scores, and from scores to the quality that a setting is judged by."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial

import polars as pl

from visual_depth.errors import InputError
from visual_depth.names import Form
from visual_depth.scoring.benchmark import BenchmarkScores
from visual_depth.scoring.cider import Cider
from visual_depth.scoring.metric import KEY, Metric, is_own, name_of, own_score
from visual_depth.scoring.replies import Context, scored
from visual_depth.stats.promise import Totals
from visual_depth.stats.summaries import SUMS, UNWEIGHTED
from visual_depth.store.parquet import Row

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

    def totals(self, *where: pl.Expr, **equal: object) -> tuple[list[str], Totals]:
        """The labels of the settings whose rows these conditions pick, and their totals in that order."""
        return _totals(self.scores.filter(pl.col("control").is_null(), *where, **equal))


def _totals(rows: pl.DataFrame) -> tuple[list[str], Totals]:
    """On the samples that have a score at all of the settings."""
    labels = rows["setting"].unique().sort().to_list()
    by_image = (
        rows.filter(pl.len().over("sample") == len(labels))
        .group_by("image", "setting")
        .agg(**SUMS, base=(pl.col("reference") * pl.col("weight")).sort().sum(), samples=pl.len())
        .sort("image", "setting")
    )
    kept, base, heaviest, samples = (
        by_image[column].to_numpy().reshape(-1, max(len(labels), 1))
        for column in ("total", "base", "heaviest", "samples")
    )
    return labels, Totals(kept, base[:, 0], heaviest.max(initial=0), int(samples[:, 0].sum()))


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
