"""From replies to scores, and from scores to the quality that a setting is judged by."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache

import polars as pl
import pyarrow as pa

from visual_depth.data.sample import Sample
from visual_depth.errors import InputError
from visual_depth.names import BASE, Form
from visual_depth.scoring.benchmark import BenchmarkScores
from visual_depth.scoring.cider import Cider
from visual_depth.scoring.conventions import Conventions
from visual_depth.scoring.default_metric import REFERENCES_READ, Reference, default_metric
from visual_depth.scoring.metric import KEY, Metric, name_of, own_score
from visual_depth.scoring.replies import Context, scored
from visual_depth.stats.noninferiority import Totals
from visual_depth.stats.summaries import SUMS, UNWEIGHTED, weighted_mean
from visual_depth.store.parquet import Row
from visual_depth.store.schemas import SCHEMAS

KEYS = ("stage", "sample", "image", *UNWEIGHTED, "control", "setting", "cut", "adapted")
REPLY = ("text", "subsets", "field_scores")
SAID = ("form", "truth", "token_ids", "new_tokens", "logged_limit", "letter_mass")
# This share of the images count for all their samples.
TYPICAL_IMAGES = 0.9
# Where one of these does not suit a reference, the next scores it.
FALLBACKS = ("box_iou", "json_fields", "exact_match", "edit_similarity")


def score(
    batches: Iterable[list[Row]],
    bases: Sequence[Row],
    embedder: str,
    benchmark: BenchmarkScores | None = None,
    templated: bool = False,
    conventions: Conventions = Conventions(),  # noqa: B008 - it is a tuple
) -> Iterator[list[Row]]:
    """Yields each batch of whole samples, scored against base and the truth. `bases` are base's rows of all."""
    references = [row["truth"] for row in _in_form(bases, "caption", "open") if row["truth"]]
    context = Context(Cider(references) if len(references) > 1 else None, benchmark, templated, conventions)
    return (scored(rows, embedder, context) for rows in batches)


def unreadable(bases: Sequence[Row], embedder: str) -> Iterator[str]:
    """Yields why the embedder may say little. It reads base's replies, as a shallow cut writes nonsense anyway."""
    if described := _in_form(bases, "caption", "open"):
        from visual_depth.scoring.text import embedder_warnings  # Takes seconds, which answers need not wait for.

        truths = [text for row in described for text in row["truth"] or ()]
        for which, texts in (("base's replies", [row["text"] for row in described]), ("the truths", truths)):
            yield from (f"in {which}, {each}" for each in (embedder_warnings(texts, embedder) if texts else ()))


def _in_form(bases: Sequence[Row], *forms: Form) -> list[Row]:
    """Returns one row for each sample that was asked in one of these forms."""
    return list({row["sample"]: row for row in bases if row["form"] in forms}.values())


@dataclass(frozen=True)
class Quality:
    """The scores by which the settings of one model on one dataset are judged."""

    metric: str
    against: str
    scores: pl.DataFrame
    """The KEYS and the REPLY of each scored row, its `value`, the `reference` beside it, and `has_image`."""
    bases: pl.DataFrame
    """Base's scored reply to each sample, with the columns of SAID too."""
    failures: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """For base and for each setting, the cause of each failure by its sample. Base's samples count for nothing."""

    def totals(self, orders: Mapping[str, Sequence[str]] = {}, most_rows: int | None = None) -> dict[str, Totals]:
        """Returns each setting's scores by image, in the order that `orders` gives for it, if any.

        A sample without an image counts only if the setting changed its score. An image with over `most_rows` samples
        weighs no more than that many. By default that follows from these scores.
        """
        most_rows = most_rows or row_limit(self.bases.filter("has_image")["image"])
        rows = self.scores.filter(pl.col("control").is_null()).sort("setting")
        counts = pl.col("has_image") | (pl.col("value") != pl.col("reference"))
        return {
            (label := own["setting"][0]): _totals(own.filter(counts), most_rows, orders.get(label))
            for own in rows.partition_by("setting")
        }

    def of_control(self, control: str) -> Totals:
        """Returns a control's scores on the samples that have an image."""
        pictured = self.bases.filter("has_image")["image"]
        return _totals(self.scores.filter("has_image", control=control), row_limit(pictured), None)

    @property
    def base_score(self) -> float | None:
        """Base's mean score on all the samples that it has answered."""
        return self.bases.select(weighted_mean(pl.col("value"))).item()


def row_limit(images: Iterable[str]) -> int:
    """Returns the most samples that an image counts for, given the image of each sample.

    Bets are sized for the heaviest image, so without a limit one image with many samples would slow the whole test.
    """
    counts = sorted(Counter(images).values())
    return counts[math.ceil(TYPICAL_IMAGES * len(counts)) - 1] if counts else 1


def _totals(rows: pl.DataFrame, most_rows: int, order: Sequence[str] | None) -> Totals:
    """Sums the rows of each image. Images keep their places in an `order`, so one with no row counts for nothing."""
    scale = (most_rows / pl.len().over("image")).clip(upper_bound=1)
    base = (pl.col("reference") * pl.col("weight")).sort().sum()
    images = rows.with_columns(pl.col(*UNWEIGHTED) * scale).group_by("image").agg(**SUMS, base=base).sort("image")
    if order is not None:
        places = pl.DataFrame({"image": order}, {"image": pl.String})
        images = places.join(images, on="image", how="left", maintain_order="left")
    kept, of_base, heaviest, sizes = images["total", "base", "heaviest", "size"].fill_null(0).to_numpy().T
    return Totals(kept, of_base, heaviest.max(initial=0) or 1, len(rows), sizes.sum(), images["total"].null_count())


def metric_of(scores: pl.LazyFrame, task: str, format: str | None = None) -> str:
    """Returns the metric that the truths or base's replies call for. No setting has a part in the choice."""
    bases = scores.filter(pl.col("form").ne_missing("index_answer"), pl.col("failure").is_null(), control=BASE)
    said = bases.select(pl.col("truth").list.first(), pl.col("text").fill_null(""), "asks_for").collect()
    truths = said.drop_nulls("truth")["truth", "asks_for"]
    references = (truths if len(truths) else said["text", "asks_for"]).head(REFERENCES_READ).iter_rows()
    return default_metric([Reference(*each) for each in references], bool(len(truths)), task, format)[0]


def quality_of(scores: pl.LazyFrame, metric: Metric, dataset: str) -> Quality:
    """Returns the quality of weighted `scores`, whose column `stage` says where each row is from."""
    scores = scores.with_columns(pl.col("adapted").fill_null(False))
    against, scored = _own_values(scores, metric) if callable(metric) else _stored_values(scores, metric)
    failed = scores.filter(pl.col("failure").is_not_null()).select("sample", "control", "setting", "failure").collect()
    is_left_out = pl.col("sample").is_in(failed.filter(control=BASE)["sample"].to_list())
    # A cosine can dip below 0, and the bound needs a floor.
    value = pl.when(is_left_out | pl.col("failure").is_not_null()).then(0.0).otherwise(pl.col("value").clip(0, 1))
    # A setting keeps its row of a sample that is left out, as it does that of one without an image.
    rows = scored.filter(~is_left_out | pl.col("control").is_null())
    values = rows.select(*KEYS, *REPLY, value=value).drop_nulls("value").collect()
    values = values.with_columns(has_image=_has_image(values) & ~is_left_out)
    if values.is_empty() and failed.is_empty():
        raise InputError(f"{KEY}: dataset '{dataset}' has no '{metric}' scores; does it have answers?")
    said = scores.filter(pl.col("form").ne_missing("index_answer"), control="base").select("stage", "sample", *SAID)
    bases = values.filter(control="base").join(said.collect(), on=["stage", "sample"]).unique("sample", keep="first")
    if against == "truth":
        references = values.filter(control="base").select("stage", "sample", reference="value")
    else:  # Recovery does not measure the noise floor; truncation's serves its samples too.
        references = values.filter(control="noise_floor").select("sample", reference="value")
    known = pl.col("reference").fill_null(1) if against == BASE else pl.col("reference")
    reference = pl.when(is_left_out).then(0.0).otherwise(known)
    values = values.join(references, on=references.columns[:-1], how="left").with_columns(reference=reference)
    return Quality(name_of(metric), against, values.drop_nulls("reference"), bases, _by_setting(failed))


def _by_setting(failed: pl.DataFrame) -> dict[str, dict[str, str]]:
    found: dict[str, dict[str, str]] = {BASE: dict(failed.filter(control=BASE)["sample", "failure"].iter_rows())}
    for sample, control, setting, failure in failed.iter_rows():
        if not control and sample not in found[BASE]:
            found.setdefault(setting, {})[sample] = failure
    return {label: own for label, own in found.items() if own}


def _has_image(rows: pl.DataFrame) -> pl.Expr:
    """Tells the rows apart by their image's key, which for a sample without one follows from its name alone."""
    return ~pl.col("image").is_in([Sample(name, ()).image_key for name in rows["sample"].unique()])


def _stored_values(scores: pl.LazyFrame, metric: str) -> tuple[str, pl.LazyFrame]:
    if metric in FALLBACKS[:2]:  # A reference of another kind must not leave its sample out of the guarantee.
        names = FALLBACKS[FALLBACKS.index(metric) :]
        scores = scores.with_columns(pl.coalesce(name + against for name in names) for against in ("", "_truth"))
    if scores.select(pl.col(f"{metric}_truth").count()).collect().item():
        return "truth", scores.with_columns(value=f"{metric}_truth")
    return "base", scores.with_columns(value=metric)


def _own_values(scores: pl.LazyFrame, metric: Callable[[str, list[str]], float]) -> tuple[str, pl.LazyFrame]:
    columns = (*KEYS, *REPLY, "truth", "base_text", "failure")
    rows = scores.filter(pl.col("form").ne_missing("index_answer")).select(columns).collect()
    answered = rows.filter(pl.col("truth").list.len() > 0)
    against, rows = ("truth", answered) if len(answered) else ("base", rows)
    references = pl.col("truth") if against == "truth" else pl.concat_list("base_text")
    # Deep cuts mostly repeat base's text, and the function may be slow.
    score = cache(lambda text, references: own_score(metric, text, list(references)))
    said = rows.select("text", references, "failure").iter_rows()
    values = [0.0 if failure else score(text, tuple(given)) for text, given, failure in said]
    return against, rows.with_columns(value=pl.Series(values, dtype=pl.Float64)).lazy()


@dataclass(frozen=True)
class Scorer:
    """Scores the replies to one dataset as they come, without a file in between."""

    dataset: str
    task: str
    metric: Metric | None
    """The metric that the user chose, or None for the default."""
    embedder: str
    templated: bool = False
    format: str | None = None
    benchmark: Callable[[list[Row]], BenchmarkScores | None] = lambda replies: None
    follows_the_image: bool | None = None
    """Whether the replies' coordinates are mapped back to the sample's own image, or None to infer that."""

    def scores(self, replies: Iterable[Row], bases: Sequence[Row], conventions: Conventions) -> pl.DataFrame:
        """Scores `replies`, among which is base's to each sample. A user's function needs no embedder."""
        rows: list[Row] = [{"task": self.task, "control": None, "section": None} | row for row in replies]
        if callable(self.metric):
            texts = {row["sample"]: row["text"] for row in bases}
            for row in rows:
                row |= {"text": conventions.in_own_pixels(row["text"], row), "base_text": texts[row["sample"]]}
        else:
            (rows,) = score([rows], bases, self.embedder, self.benchmark(rows), self.templated, conventions)
        return pl.DataFrame(pa.Table.from_pylist(rows, SCHEMAS["scores"])).drop("model", "dataset")

    def quality(self, scores: pl.DataFrame, weights: pl.DataFrame, default: str | None = None) -> Quality:
        """Returns the quality of these scores by its own metric, or else by the `default` or the one they imply."""
        weighted = scores.lazy().join(weights.lazy(), on="sample").with_columns(stage=pl.lit(""))
        metric = self.metric or default or metric_of(weighted, self.task, self.format)
        return quality_of(weighted, metric, self.dataset)

    def remarks(self, bases: Sequence[Row]) -> Iterable[str]:
        return () if callable(self.metric) else unreadable(bases, self.embedder)
