"""What the jobs share that measure settings' costs, and those that decide among settings from stored scores."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import pyarrow.parquet as pq

from visual_depth.config import sections
from visual_depth.config.metrics import AddedMetric
from visual_depth.core.ask import Candidate, ModelInfo, PromptFormat
from visual_depth.core.costs import Costs
from visual_depth.core.evidence import Stored
from visual_depth.core.latency import FEWEST_ROUNDS, UNCHANGED, USUAL_ROUNDS, LatencyMeter
from visual_depth.core.savings import Goal
from visual_depth.core.score import Quality, metric_of, quality_of
from visual_depth.core.workload import Workload
from visual_depth.files import fingerprint
from visual_depth.names import INTERPOLATED
from visual_depth.scoring.metric import files_of, named_metric, own_metric, resolved
from visual_depth.store.parquet import Row
from visual_depth.store.schemas import TIME_SAVED
from visual_depth.study.job import Job
from visual_depth.study.model import OnModel
from visual_depth.study.reuse import Reusable
from visual_depth.study.samples import subsets_of
from visual_depth.study.study import Study

COUNTED_COLUMNS = {"sample", "image", "form", "control", "setting", "method", "cut", "adapted"}
COUNTED_COLUMNS |= {"trace", "new_tokens", "failure"}
# A footer has this key if its job should run again when the machine is quieter.
UNTIMED = "untimed"
UNTIMED_REASON = "the machine was too busy or too noisy to time it"


def workload_of(job: OnModel, count: int, prompt_format: PromptFormat, model: ModelInfo) -> Workload:
    """Returns the first `count` samples of a job's dataset, weighted by their subsets."""
    names = pl.scan_parquet(job.input("samples"), glob=False).select("sample").head(count)
    names = names.with_columns(model=pl.lit(job.model), dataset=pl.lit(job.dataset))
    weights = subsets_of(job).weigh(names).drop("model", "dataset").collect()
    return Workload(job.drawn_samples, weights, prompt_format, model, job.seed, source_of(job, job.dataset))


def source_of(job: Job, dataset: str) -> str:
    """Returns the name of a dataset's file or folder, or else of the dataset."""
    return Path(job.provenance()["datasets"].get(dataset, {}).get("source") or dataset).name


def deciding_entries(study: Study, task: str) -> list[AddedMetric]:
    """Returns the entry of `metrics` that `recommendation.metric` names for a task, if it names one."""
    named = named_metric(study.config.recommendation.metric, task)
    return [each for each in study.config.metrics_of(task) if each.name == named]


class MeasureCosts(Reusable, sections.Cost):
    """Counts and times the costs of settings whose replies are stored. It runs alone, so that no job disturbs it."""

    cores = "all"

    load_in_flight: int = 0
    """The load under which they are timed, or 0 for one request at a time."""

    def measured(
        self, settings: Sequence[Candidate], untimed_cuts: Collection[int] = ()
    ) -> tuple[list[Row], dict[str, Any]]:
        """Returns base's row and the settings', and what their footer must say.

        The latency of the `untimed_cuts` is interpolated between the other cuts.
        """
        (first, *_), replies = self.paths("generations"), list(self._replies())
        backend, longest = (
            self.backend(self.drawn_samples[0]),
            self.footers[first].provenance["settings"]["max_new_tokens"],
        )
        samples, whole = len({row["sample"] for row in replies}), replace(self.prompt_format, max_new_tokens=longest)
        workload = workload_of(self, samples, whole, ModelInfo(backend.layers, {}))
        (costs := Costs(backend, workload)).add(replies)
        advance = self.counter(min(USUAL_ROUNDS, max(FEWEST_ROUNDS, self.timed_samples)), "timings")
        meter = LatencyMeter(
            backend, workload, costs, self.timed_samples, self.load_in_flight, on_round=lambda: advance(1)
        )
        counted = zip(settings, costs.rows(settings)[1:], strict=True)
        timed = [each for each, row in counted if row["cut"] not in untimed_cuts and not row["ignored"]]
        meter.measure([*timed, UNCHANGED])
        rows = meter.rows(settings)
        _interpolate(rows, untimed_cuts)
        provenance = self.made_by(backend.identity) | {UNTIMED: meter.needs_another_run(timed)}
        return [self.columns | row for row in rows], provenance

    def stale_reason(self, provenance: Mapping[str, Any]) -> str | None:
        return UNTIMED_REASON if provenance.get(UNTIMED) else super().stale_reason(provenance)

    def _replies(self) -> Iterator[Row]:
        for path in self.paths("generations"):
            columns = COUNTED_COLUMNS.intersection(self.footers[path].schema.names)
            yield from pq.read_table(path, columns=list(columns)).to_pylist()


def _interpolate(rows: Sequence[Row], cuts: Collection[int]) -> None:
    known = sorted((row for row in rows if row["cut"] is not None and row["timings"]), key=lambda row: row["cut"])
    for row in (row for row in rows if row["cut"] in cuts and len(known) > 1):
        for key in ("vision_ms", "latency_ms", *TIME_SAVED):
            row[key] = float(np.interp(row["cut"], [each["cut"] for each in known], [each[key] for each in known]))
        row["latency_source"] = INTERPOLATED


class Decide(Job, sections.Recommendation):
    """Runs the evaluation loop on the scores and costs that other jobs have stored."""

    fingerprinted = "the metric"

    seed: int
    fingerprint: str | None = None
    added: dict[str, list[AddedMetric]] = {}  # noqa: RUF012
    """By task, the entry of `metrics` that decides."""

    @property
    def runs_own_code(self) -> bool:
        return self.fingerprint is not None

    @classmethod
    def on(cls, study: Study, **inputs: Sequence[str]) -> dict[str, Any]:
        section, tasks = study.config.recommendation, sorted({each.survey.task for each in study.datasets.values()})
        added = {task: entries for task in tasks if (entries := deciding_entries(study, task))}
        files = files_of([own_metric(named_metric(section.metric, task), added.get(task, ())) for task in tasks])
        own = {"seed": study.config.seed, "fingerprint": fingerprint(files), "added": added}
        return section.model_dump() | own | {"inputs": inputs}

    @property
    def goal(self) -> Goal:
        return Goal.of(self, self.seed)

    def weighted(self, name: str, stage: str) -> pl.LazyFrame:
        """Returns the inputs of this name, which are a stage's scores, with their weights."""
        return subsets_of(self).weigh(self.scan(name, "scores")).with_columns(stage=pl.lit(stage))

    def stored_evidence(self, scores: pl.LazyFrame, costs: Sequence[Row]) -> Stored:
        """Returns the evidence about the model and dataset of these `costs`, of which base's come first."""
        model, dataset, task = (costs[0][key] for key in ("model", "dataset", "task"))
        own = (footer for path, footer in self.footers.items() if (path.parent.name, path.stem) == (model, dataset))
        warnings = dict.fromkeys(each for footer in own for each in footer.provenance.get("warnings", ()))
        return Stored(self.quality(scores, model, dataset, task), costs, list(warnings), source_of(self, dataset))

    def quality(self, scores: pl.LazyFrame, model: str, dataset: str, task: str, default: str | None = None) -> Quality:
        """Returns one model's quality on a dataset, by the config's metric, the `default`, or the one that suits it."""
        scores, origin = scores.filter(model=model, dataset=dataset), self.provenance()["datasets"].get(dataset, {})
        metric = resolved(named_metric(self.metric, task), self.added.get(task, ())) or default
        return quality_of(scores, metric or metric_of(scores, task, origin.get("format")), dataset)
