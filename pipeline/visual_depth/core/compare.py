"""The evaluation loop in one call, for a notebook or a script."""

import json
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
from visual_depth.core.answer_table import answer_rows
from visual_depth.core.ask import Candidate, ModelInfo, PromptFormat, RepliesInMemory
from visual_depth.core.evaluate import evaluate
from visual_depth.core.evidence import Collector
from visual_depth.core.savings import Goal, check_aim
from visual_depth.core.schedules.grid import Grid
from visual_depth.core.schedules.schedule import Schedule
from visual_depth.core.schedules.search import Search
from visual_depth.core.schedules.search_state import LEDGERS, SearchKey, StateFile, metric_identity
from visual_depth.core.score import Scorer
from visual_depth.core.stored_answer import StoredAnswer
from visual_depth.core.verdict import Verdict
from visual_depth.core.workload import Workload
from visual_depth.data.chat_body import limited
from visual_depth.data.images import open_image
from visual_depth.data.prompts import NEW_TOKENS, Wording
from visual_depth.data.sample import Sample
from visual_depth.data.tasks import check_one_kind_of_answer, check_question, defaults_for, implied_task
from visual_depth.errors import InputError
from visual_depth.methods.method import Method
from visual_depth.methods.suits import ANY_DEPTH, steps_of
from visual_depth.names import BASE, Minimise, Task
from visual_depth.scoring.added import check_signature
from visual_depth.scoring.metric import KEY, Metric, check_metric, name_of, resolved
from visual_depth.stats.summaries import PAIR
from visual_depth.store.parquet import Row
from visual_depth.store.replies import ReplyStore
from visual_depth.store.schemas import SCHEMAS, TIME_SAVED

TABLE = {"setting": pl.String, "n": pl.Int64, "retained": pl.Float64, "low": pl.Float64, "confirmed": pl.Boolean}
TABLE |= {"flops_saved": pl.Float64, **dict.fromkeys(TIME_SAVED, pl.Float64), "runs_in": pl.String}
TABLE |= {"tokens_saved": pl.Float64, "money_saved": pl.Float64, "ignored": pl.Boolean, "latency_source": pl.String}


@dataclass(frozen=True)
class Comparison:
    """What `compare` found."""

    table: pl.DataFrame
    """A row for each `setting`, with `n`, `retained`, `low`, `confirmed`, `flops_saved`, `latency_saved` and more."""
    best: Method | None
    """The confirmed setting to use, or None. As in a study, it must save at least 5% of the time."""
    note: str
    """The answer in words: base's own score, and why this is the answer or why there is none."""
    replies: pl.DataFrame
    """Every reply with its scores, base's and the controls' too."""
    rounds: pl.DataFrame
    """The rounds of a search, as in `tables/search.parquet`."""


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
    minimise: Minimise = "latency",
    every_subset: bool = False,
    seed: int = 0,
    search: bool = False,
    minutes: float | None = None,
) -> Comparison:
    """Finds which `settings` keep `retain` of the unchanged model's quality on the `samples`, and what each saves.

    `backend` comes from `load_model` or `connect`. `metric` is a name or a function. Replies are kept in the folder
    `store`, and without it no file is written. With `search` the settings race, for at most so many `minutes`. The
    other arguments mean what they do in a config.
    """
    asked = {"retain": retain, "confidence": confidence, "minimise": minimise, "every_subset": every_subset}
    bar = checked(sections.Recommendation, asked, "compare")
    if checked(sections.SearchOptions, {"minutes": minutes}, "compare").minutes is not None and not search:
        raise InputError("`minutes` limits a search: give `search=True` too")
    given, tried = list(samples), _checked_settings(settings, backend.layers or ANY_DEPTH)
    given = [_limited(sample, max_new_tokens) for sample in given]
    prompt_format = _prompt_format(given, task, Wording(prompt, template, system), max_new_tokens)
    _check_metric(metric, prompt_format.task, any(sample.truth for sample in given))
    backend.prepare(each.method for each in tried.values())
    if bar.minimise in ("tokens", "money"):
        check_aim(bar.minimise, [each["prices"] for each in backend.identity.get("servers", {}).values()])
    folder, goal = None if store is None else Path(store).expanduser(), Goal.of(bar, seed)
    workload = Workload.of(given, prompt_format, ModelInfo(backend.layers, {}), seed)

    schedule: Schedule = Grid(goal)
    if search:
        key = SearchKey.of([dict(backend.identity), repr(prompt_format)], goal, metric_identity(metric), list(tried))
        schedule = Search(goal, workload, tried, StateFile(folder and folder / LEDGERS, key), minutes=minutes)
    deciding = metric if callable(metric) else resolved(metric)
    scorer = Scorer("samples", prompt_format.task, deciding, sections.Scoring().embedder, bool(template))
    replies = _store(folder, backend) if folder else RepliesInMemory()
    load = goal.load(backend.in_flight)
    collector = Collector(backend, workload, tried, scorer, sections.Cost().timed_samples, replies, in_flight=load)
    verdict = evaluate(collector, schedule)

    lead, answer = verdict.lead, StoredAnswer(answer_rows(verdict))
    best = tried[lead.best.label].method if lead.best and lead.is_recommended else None
    places = {sample.id: place for place, sample in enumerate(given)}
    scores = collector.scores.sort(pl.col("sample").replace_strict(places), maintain_order=True)
    rounds = pl.DataFrame(pa.Table.from_pylist(list(schedule.history), SCHEMAS["search"])).drop(PAIR)
    return Comparison(_table(verdict), best, f"{answer.about_base} {answer.lead['note']}", scores, rounds)


def _limited(sample: Sample, max_new_tokens: int | None) -> Sample:
    if not (isinstance(sample, Sample) and sample.request):
        return sample
    return replace(sample, request=json.dumps(limited(json.loads(sample.request), max_new_tokens)))


def _store(folder: Path, backend: Backend) -> ReplyStore:
    inputs = backend.identity.get("inputs")
    return ReplyStore(
        folder,
        backend.identity,
        is_stale=lambda made: any(each.get("inputs") != inputs for each in made["models"].values()),
    )


def _checked_settings(settings: Iterable[Method], layers: int) -> dict[str, Candidate]:
    by_label: dict[str, Candidate] = {}
    for method in [settings] if isinstance(settings, Method) else settings:
        steps_of(method, layers)
        if (other := by_label.setdefault(method.label, Candidate(method))).method != method or method.label == BASE:
            raise InputError(f"{method} and {other.method} would both be called {method.label}")
    if not by_label:
        raise InputError("there are no settings to compare: give some, such as [Resolution(0.5)]")
    return by_label


def _prompt_format(
    samples: Sequence[Sample], task: Task | None, wording: Wording, max_new_tokens: int | None
) -> PromptFormat:
    """Checks the samples and returns how they are asked. The task follows from them as from a table's rows."""
    if not samples or not all(isinstance(sample, Sample) for sample in samples):
        raise InputError("`samples` is a list of one or more Sample(id=..., images=[...], question=...)")
    name, count = Counter(sample.id for sample in samples).most_common(1)[0]
    if count > 1:
        raise InputError(f"{count} samples have the id '{name}'")
    if (chosen := task or implied_task(samples)) not in NEW_TOKENS:
        raise InputError(f"task '{chosen}' is not one of {', '.join(NEW_TOKENS)}")
    if not task and chosen in ("short", "open"):
        check_one_kind_of_answer(samples)
    new_tokens, template = defaults_for(samples, chosen, wording.prompt or wording.template)
    wording = wording if wording.prompt or wording.template else replace(wording, template=template)
    for sample in samples:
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
    return PromptFormat("", chosen, wording, new_tokens if max_new_tokens is None else max_new_tokens)


def _check_metric(metric: Metric | None, task: str, has_truth: bool) -> None:
    if callable(metric):
        check_signature(metric, f"{KEY}: {name_of(metric)}")
        return
    check_metric(metric, {task})
    if metric == "index_answer_match":
        raise InputError("settings are compared on the letter alone, so use 'choice_match'")
    if metric in ("answer_match", "relaxed_accuracy", "vqa_accuracy") and not has_truth:
        raise InputError(f"the metric '{metric}' needs samples with a `truth`")


def _table(verdict: Verdict) -> pl.DataFrame:
    rows, assessed = [], {each.label: each for each in verdict.assessments}
    for row in verdict.costs[1:]:
        own = assessed[row["setting"]]
        found: Row = {"n": own.totals.samples, "retained": own.retained, "low": own.low}
        found |= {"confirmed": verdict.confirms(own), "latency_source": own.savings.latency_source}
        rows.append({column: (row | found).get(column) for column in TABLE})
    return pl.DataFrame(rows, TABLE).fill_nan(None)
