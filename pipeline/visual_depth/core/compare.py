"""The whole path in one call, for a notebook or a script: ask, score, price, decide."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import cast

import polars as pl
import pyarrow as pa

from visual_depth.backends.backend import Backend
from visual_depth.config import sections
from visual_depth.config.files import checked
from visual_depth.core.ask import Asking, Case, Outline, Setting, ask, settings_and_controls
from visual_depth.core.decide import Minimise, Verdict, candidates_of, decide, leading, promise_of
from visual_depth.core.doubts import doubts
from visual_depth.core.price import price
from visual_depth.core.score import quality_of, score, unreadable
from visual_depth.data.images import open_image
from visual_depth.data.prompts import NEW_TOKENS, Wording
from visual_depth.data.sample import Sample
from visual_depth.data.tasks import check_one_kind_of_answer, check_question, defaults_for, implied_task
from visual_depth.errors import InputError
from visual_depth.methods.method import Method, steps_of
from visual_depth.names import BASE, Task
from visual_depth.scoring.metric import Metric, check_metric, check_signature, is_own, metric_for, name_of
from visual_depth.stats.summaries import with_default_weights
from visual_depth.store.parquet import Row
from visual_depth.store.replies import ReplyStore
from visual_depth.store.schemas import SCHEMAS, TIME_SAVED

TABLE = {"setting": pl.String, "n": pl.Int64, "retained": pl.Float64, "low": pl.Float64, "confirmed": pl.Boolean}
TABLE |= {"flops_saved": pl.Float64, **dict.fromkeys(TIME_SAVED, pl.Float64), "runs_in": pl.String}


@dataclass(frozen=True)
class Comparison:
    """What `compare` found."""

    table: pl.DataFrame
    """By `setting`: `n`, `retained`, `low`, `confirmed`, `flops_saved`, `latency_saved` with its ends, `runs_in`."""
    best: Method | None
    """The confirmed setting to use, or None. As in a study, it must save at least 5% of the time."""
    note: str
    """The answer in words: what it was measured by, and why it is the answer or why there is none."""
    replies: pl.DataFrame
    """Every reply with its scores, base's and the controls' too."""


def compare(
    backend: Backend,
    samples: Iterable[Sample],
    settings: Iterable[Method],
    *,
    retain: float = 0.95,
    max_new_tokens: int | None = None,
    metric: Metric | None = None,
    store: str | PathLike[str] | None = None,
    task: Task | None = None,
    prompt: str | None = None,
    template: str | None = None,
    system: str | None = None,
    confidence: float = 0.95,
    looks: int = 1,
    minimise: Minimise = "latency",
    seed: int = 0,
) -> Comparison:
    """Finds which `settings` keep `retain` of the unchanged model's quality on the `samples`, and what each saves.

    `backend` is what `load_model` returns. `metric` is a built-in name, or a function that scores a text against a list
    of references from 0 to 1. Replies are kept in the folder `store` and taken from there next time; without it no
    file is written. The other arguments mean what they do in a config.
    """
    bar = checked(
        sections.Recommendation,
        {"retain": retain, "confidence": confidence, "looks": looks, "minimise": minimise},
        "compare",
    )
    draw, tried = list(samples), _checked_settings(settings, backend.layers)
    asking = _asking(draw, task, Wording(prompt, template, system), max_new_tokens)
    metric = _checked_metric(metric, asking.task, any(sample.truth for sample in draw))
    kept = None if store is None else _store(Path(store).expanduser(), backend)

    cases = (Case(draw, index, asking, Outline(backend.layers, {})) for index in range(len(draw)))
    answered = ask(backend, (settings_and_controls(case, tried) for case in cases), kept)
    rows = [{"task": asking.task, "control": None, "section": None} | row for rows in answered for row in rows]
    replies, remarks = _scored(rows, metric, bool(template))
    quality = quality_of(with_default_weights(replies.lazy()).with_columns(stage=pl.lit("")), metric, "samples")
    prices = price(backend, draw, asking, rows, tried, sections.Cost().timed_samples)
    verdict = decide(quality, prices, doubts(quality, bar.retain, remarks), promise_of(bar), bar.minimise, seed)

    lead = leading(verdict.answers)
    best = next((each.method for each in tried if lead["recommended"] and each.label == lead["setting"]), None)
    notes = [f"By {lead['metric']} against {'the truth' if quality.against == 'truth' else BASE}.", lead["note"]]
    return Comparison(_table(prices[1:], verdict), best, " ".join(notes), replies)


def _store(folder: Path, backend: Backend) -> ReplyStore:
    inputs = backend.identity.get("inputs")
    return ReplyStore(
        folder,
        backend.identity,
        is_void=lambda made: any(each.get("inputs") != inputs for each in made["models"].values()),
    )


def _checked_settings(settings: Iterable[Method], layers: int) -> list[Setting]:
    by_label: dict[str, Setting] = {}
    for method in [settings] if isinstance(settings, Method) else settings:
        steps_of(method, layers)
        if (other := by_label.setdefault(method.label, Setting(method))).method != method or method.label == BASE:
            raise InputError(f"{method} and {other.method} would both be called {method.label}")
    if not by_label:
        raise InputError("there are no settings to compare: give some, such as [Resolution(0.5)]")
    return list(by_label.values())


def _asking(draw: Sequence[Sample], task: Task | None, wording: Wording, max_new_tokens: int | None) -> Asking:
    """The task follows from the samples as it does from a table's rows."""
    if not draw or not all(isinstance(sample, Sample) for sample in draw):
        raise InputError("`samples` is a list of one or more Sample(id=..., images=[...], question=...)")
    name, count = Counter(sample.id for sample in draw).most_common(1)[0]
    if count > 1:
        raise InputError(f"{count} samples have the id '{name}'")
    if (chosen := task or implied_task(draw)) not in NEW_TOKENS:
        raise InputError(f"task '{chosen}' is not one of {', '.join(NEW_TOKENS)}")
    if not task and chosen in ("short", "open"):
        check_one_kind_of_answer(draw)
    new_tokens, template = defaults_for(draw, chosen)
    wording = wording if wording.prompt or wording.template else replace(wording, template=template)
    for sample in draw:
        try:
            if not sample.messages:
                check_question(cast(Task, chosen), wording, sample.question, sample.choices)
            elif sum(parts.count(None) for _, parts in sample.messages) != len(sample.images):
                raise InputError("its `messages` need a None for each of its images")
            if sample.choices and (strays := set(sample.truth) - set(sample.letters)):
                raise InputError(f"its truth is the letter of an option, not '{min(strays)}'")
            for image in sample.images:
                open_image(image)
        except InputError as error:
            raise InputError(f"sample '{sample.id}': {error}") from None
    return Asking("", chosen, wording, new_tokens if max_new_tokens is None else max_new_tokens)


def _checked_metric(metric: Metric | None, task: str, has_truth: bool) -> Metric:
    if callable(metric):
        check_signature(metric, name_of(metric))
        return metric
    check_metric(metric, {task})
    if (name := metric_for(metric, task, has_truth)) == "index_answer_match":
        raise InputError("settings are compared on the letter alone, so use 'choice_match'")
    if name in ("answer_match", "relaxed_accuracy", "vqa_accuracy") and not has_truth:
        raise InputError(f"the metric '{name}' needs samples with a `truth`")
    return name


def _scored(rows: list[Row], metric: Metric, templated: bool) -> tuple[pl.DataFrame, list[str]]:
    """And what the embedder cannot read. A function of the user's needs none of ours, nor the embedder."""
    bases, embedder = [row for row in rows if row["control"] == BASE], sections.Scoring().embedder
    if is_own(metric):
        texts = {row["sample"]: row["text"] for row in bases}
        rows, remarks = [row | {"base_text": texts[row["sample"]]} for row in rows], []
    else:
        (rows,), remarks = score([rows], bases, embedder, templated=templated), list(unreadable(bases, embedder))
    return pl.DataFrame(pa.Table.from_pylist(rows, SCHEMAS["scores"])).drop("model", "dataset"), remarks


def _table(prices: Sequence[Row], verdict: Verdict) -> pl.DataFrame:
    found = {each.candidate.label: vars(each) for each in verdict.assessed}
    rows = [
        vars(each)
        | {"setting": each.label, "n": verdict.answers[0]["n"], "confirmed": False}
        | found.get(each.label, {})
        for each in candidates_of(prices)
    ]
    return pl.DataFrame([{column: row.get(column) for column in TABLE} for row in rows], TABLE)
