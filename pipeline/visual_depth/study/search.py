"""The job that races one model's settings on one dataset."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl
from pydantic import Field

from visual_depth.config import sections
from visual_depth.core import search
from visual_depth.core.ask import LabeledRequest, ModelInfo, SampleContext, settings_and_controls
from visual_depth.core.course import Course
from visual_depth.core.latency import FEWEST_ROUNDS
from visual_depth.core.ledger import LEDGERS, Ledger
from visual_depth.core.score import Scorer
from visual_depth.core.verdict import UNTIMED, leading
from visual_depth.data.sample import Sample
from visual_depth.files import digest_of, fingerprint
from visual_depth.scoring.metric import metric_files, named_metric
from visual_depth.store import parquet
from visual_depth.store.identity import Identity, model_key, servers_key, weights_fingerprint
from visual_depth.store.replies import ReplyStore
from visual_depth.study.experiment import Experiment, benchmark_scores
from visual_depth.study.samples import subsets_of
from visual_depth.study.settings import StoredSetting
from visual_depth.study.study import Pair, Study
from visual_depth.study.training import Calibration, adapter_files

# A change to these lets the same race go on.
NOT_OF_THE_RACE = ("limit_minutes", "samples", "timed_samples")
NAMES_SHOWN = 5


class OnSettings(Experiment):
    stage = "methods"

    methods: list[StoredSetting]

    @property
    def runs_own_code(self) -> bool:
        return any(each.runs_own_code for each in self.methods)

    @classmethod
    def settings_for(cls, study: Study, pair: Pair) -> dict[str, Any]:
        return {"methods": study.methods(pair).settings}

    @classmethod
    def inputs_for(cls, study: Study, pair: Pair) -> dict[str, list[str]]:
        settings = study.methods(pair).settings
        adapters = adapter_files(pair, (each.adapter for each in settings if each.adapter))
        return adapters | Calibration.needed_by(study, pair, settings)

    def requests(self, context: SampleContext) -> Iterator[LabeledRequest]:
        return settings_and_controls(context, (each.rebuilt(context.model.layer_order) for each in self.methods))


class Search(OnSettings, sections.Cost, sections.Scoring):
    """It stores its ledger after each round, so a job that is stopped or requeued goes on from there."""

    rule = "search"
    fingerprinted = "the metric or the embedder"
    cores = "all"
    minutes = 240
    # It comes last, so that its answer ends the run and nothing waits for its cores.
    priority = -1

    bar: sections.Recommendation
    limit_minutes: float | None = None
    fingerprint: list[str | None] = Field(default_factory=list)

    @property
    def runs_own_code(self) -> bool:
        return super().runs_own_code or bool(metric_files(self.bar.metric))

    @classmethod
    def places(cls, study: Study, pair: Pair) -> list[tuple[int, int]]:
        return [(0, cls.count(study.datasets[pair.dataset]))]

    @classmethod
    def plan(cls, study: Study, model: str, dataset: str, shard: str = "0") -> dict[str, Any]:
        config = study.config
        if not config.search:
            raise KeyError(cls.rule)
        code = [fingerprint(metric_files(config.recommendation.metric)), weights_fingerprint(config.scoring.embedder)]
        own = {"bar": config.recommendation, "limit_minutes": config.search.minutes, "fingerprint": code}
        return super().plan(study, model, dataset, shard) | own | config.cost.model_dump() | config.scoring.model_dump()

    def ledger_path(self, weights: Identity) -> Path:
        own = {key: value for key, value in self.settings.items() if key not in NOT_OF_THE_RACE}
        key = digest_of(
            [
                self.version,
                own,
                model_key({**weights, **self.loading.model_dump()}),
                *servers_key(weights, "fingerprint"),
            ]
        )
        return self.root / LEDGERS / self.model / self.dataset / f"{key}.parquet"

    @property
    def ledger(self) -> Ledger | None:
        return Ledger.read(self.ledger_path(self.weights)) if self.input("models").exists() else None

    def course(self, draw: Sequence[Sample], model: ModelInfo) -> Course:
        settings = [each.rebuilt(model.layer_order) for each in self.methods]
        so_far = self.ledger or search.new_ledger(self.bar, self.seed)
        return Course(_First(draw, self.samples[1]), self.prompt_format, model, settings, so_far)

    def asked(self, draw: Sequence[Sample], model: ModelInfo) -> Iterator[Iterator[LabeledRequest]]:
        """So far."""
        course = self.course(draw, model)
        return course.asked(course.reached)

    def needs_model(self) -> bool:
        return True

    def stale_reason(self, provenance: Any) -> str | None:
        return "the machine was too busy to time it" if provenance.get("untimed") else super().stale_reason(provenance)

    def run(self) -> None:
        course, weights = self.course(self.draw, self.model_info), self.weights
        vlm = self.backend(course.draw[0])
        provenance, so_far = self.provenance(**self.made_by(vlm.identity)), course.ledger
        if so_far.timed_on != (machine := f"{vlm.identity['device']} {vlm.identity['dtype']}"):
            so_far.times, so_far.timed_on = {}, machine
        store = ReplyStore(self.reply_folder, vlm.identity, provenance, self.stale_reason)
        progress = _Progress(self, course)
        racing = search.Search(
            vlm, course, self._judge(course), self.bar, self.timed_samples, store, self.limit_minutes, progress.begin
        )
        vlm.on_progress, said = progress.advance, ""
        for _ in racing.rounds():
            so_far.write(self.ledger_path(weights), provenance)
            if said != (said := standing(so_far)):
                self.say(f"after {len(so_far.order):,} images, {said}")

        keys = self.keys(course.draw, course.model)
        provenance["made_with"] = self.made_with(store, keys)
        if self.runs_own_code:
            provenance["reads"] = self.provenance()["reads"] | store.files_read_for(keys)
        stored = {each.label: each for each in self.methods}
        tried = {label: stored.get(label) or StoredSetting.of(each) for label, each in course.settings.items()}
        provenance |= {"tried": [each.model_dump() for each in tried.values()], "untimed": racing.is_untimed}
        if racing.is_untimed:
            self.say(UNTIMED)
        costs = racing.costs.rows
        for row in costs[1:]:
            row |= tried[row["setting"]].cost_columns(course.settings[row["setting"]], self.model, self.dataset)
        outputs = {
            "rounds": ("search", [so_far.rounds]),
            "costs": ("method_costs", [costs]),
            "answers": ("best_setting", [so_far.answers]),
            "shard": ("generations", racing.replies.values()),
        }
        for name, (kind, batches) in outputs.items():
            rows = ([self.columns | row for row in batch] for batch in batches)
            parquet.write(self.output(name), kind, rows, provenance)

    def _judge(self, course: Course) -> Scorer:
        names = pl.scan_parquet(self.input("samples"), glob=False).select("sample").head(len(course.draw))
        weights = subsets_of(self).weigh(names.with_columns(model=pl.lit(self.model), dataset=pl.lit(self.dataset)))
        return Scorer(
            self.dataset,
            self.task,
            named_metric(self.bar.metric, self.task),
            self.embedder,
            weights.drop("model", "dataset").collect(),
            bool(self.template),
            self.provenance()["datasets"][self.dataset]["format"],
            partial(benchmark_scores, self),
        )


@dataclass(frozen=True)
class _First(Sequence[Sample]):
    draw: Sequence[Sample]
    most: int

    def __len__(self) -> int:
        return min(len(self.draw), self.most)

    def __getitem__(self, index: Any) -> Any:
        return self.draw[range(len(self))[index]]


def standing(so_far: Ledger) -> str:
    lead, racing = leading(so_far.answers), so_far.race.among("racing")
    names = sorted(racing, key=lambda label: (label != so_far.race.leader, -racing[label].saving))
    more = f" and {len(names) - NAMES_SHOWN} more" * (len(names) > NAMES_SHOWN)
    best = f"the best confirmed setting is {lead['setting']}" if lead["recommended"] else "nothing is confirmed"
    return f"{best}; still racing: {', '.join(names[:NAMES_SHOWN]) or 'none'}{more}"


class _Progress:
    """In images, of those that the race is expected to see. A round of timing counts as one."""

    def __init__(self, job: Search, course: Course) -> None:
        self._job, self._course, self._start = job, course, time.monotonic()
        self._before, self._done, self._each, self._most, self._total = course.ledger.race.seen, 0.0, 0.0, 0.0, 1

    def begin(self, first: int, last: int, replies: int) -> None:
        so_far, done = self._course.ledger, self._most
        images = max(0, last - max(first, self._before)) if replies else FEWEST_ROUNDS
        rest = max(0, so_far.race.expected_end(len(self._course.order)) - last)
        self._done, self._each, self._most = done, images / replies if replies else 1, done + images
        self._total = max(1, round(self._most + rest + FEWEST_ROUNDS * bool(replies)))

    def advance(self, amount: float) -> None:
        self._done = min(self._done + amount * self._each, self._most)
        gone, limit = time.monotonic() - self._start, self._job.limit_minutes
        by_the_clock = self._total * min(1, gone / 60 / limit) if limit else 0
        self._job.tell_progress(max(self._done, by_the_clock), self._total, "images", gone)
