"""How each schedule's work becomes jobs. The rest of a study asks `job_of_schedule`, and never which one it is.

A grid's one round is known beforehand, so it is spread over shards, and timed and decided by later jobs. A search
chooses each round from the last, so it is one job.
"""

import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, ClassVar

from pydantic import Field

from visual_depth.config import sections
from visual_depth.config.metrics import AddedMetric
from visual_depth.core.answer_table import answer_rows
from visual_depth.core.ask import Candidate, LabeledRequest, ModelInfo, SampleContext, settings_and_controls
from visual_depth.core.evaluate import evaluate
from visual_depth.core.evidence import Collector
from visual_depth.core.latency import replies_in_a_round
from visual_depth.core.savings import Goal
from visual_depth.core.schedules.grid import Grid
from visual_depth.core.schedules.schedule import Schedule, Size
from visual_depth.core.schedules.search import Search
from visual_depth.core.schedules.search_state import LEDGERS, SearchKey, SearchState, StateFile
from visual_depth.core.score import Scorer
from visual_depth.core.verdict import Verdict
from visual_depth.core.workload import Workload, equal_weights
from visual_depth.data.sample import Sample
from visual_depth.files import digest_of, fingerprint
from visual_depth.scoring.metric import files_of, named_metric, own_metric, resolved
from visual_depth.stats.noninferiority import QualityTarget
from visual_depth.store import parquet
from visual_depth.store.identity import model_key, servers_key, weights_fingerprint
from visual_depth.store.parquet import Row
from visual_depth.store.replies import ReplyStore
from visual_depth.study import layout
from visual_depth.study.decision import UNTIMED, UNTIMED_REASON, deciding_entries, workload_of
from visual_depth.study.experiment import Experiment, benchmark_scores
from visual_depth.study.layout import Outputs
from visual_depth.study.settings import StoredSetting
from visual_depth.study.study import Pair, Study
from visual_depth.study.training import Calibration, adapter_files

NAMES_SHOWN = 5


class OnSettings(Experiment):
    """A job that asks a model about the settings of `methods`, as its schedule says."""

    stage = "methods"
    schedule: ClassVar[type[Schedule]]
    generations: ClassVar[Outputs]
    costs: ClassVar[str]
    """The file of one model's and dataset's costs."""
    deciding: ClassVar[Mapping[str, str]]
    """The files from which `best_setting` is made, by the name of its input."""
    tables: ClassVar[tuple[str, ...]] = ()
    """The tables that only this schedule fills."""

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

    def size(self, target: QualityTarget) -> Size:
        """Returns the work that it is expected to do, beyond what an earlier run of its schedule has done."""
        return self.schedule.size(target, len(range(*self.samples)))

    @property
    def most_seconds(self) -> float:
        """The limit on its time."""
        return math.inf

    def answer_so_far(self) -> list[Row]:
        """Returns the rows of `tables/best_setting.parquet` that it has reached, if it decides as it goes."""
        return []


class GridShard(OnSettings):
    """Has every setting and control answer a shard of the samples."""

    rule = "methods"
    schedule = Grid
    generations = layout.generations(rule)
    costs = layout.METHOD_COSTS["costs"]
    deciding: ClassVar = {"scores": layout.SCORES["scores"].replace("{stage}", "methods"), "costs": costs}

    @classmethod
    def files(cls, study: Study, pair: Pair, outputs: Outputs | None = None) -> list[str]:
        """Returns the stage's generations, which are those of whichever job runs the study's schedule."""
        job = job_of_schedule(study)
        return [
            layout.path(job.generations, **pair._asdict(), shard=each) for each in range(len(job.places(study, pair)))
        ]


class SearchJob(OnSettings, sections.Cost, sections.Scoring):
    """Runs a search. It stores its state after each round, so a job that is stopped or requeued goes on from there."""

    rule = "search"
    version = 3
    fingerprinted = "the metric or the embedder"
    cores = "all"
    embeds = True
    schedule = Search
    generations = layout.SEARCH
    costs = layout.SEARCH["costs"]
    deciding: ClassVar = {"answers": layout.SEARCH["answers"]}
    tables = ("search",)

    bar: sections.Recommendation
    added: list[AddedMetric] = Field(default_factory=list)
    """The entry of `metrics` that decides."""
    limit_minutes: float | None = None
    load_in_flight: int = 0
    fingerprint: list[str | None] = Field(default_factory=list)

    @property
    def runs_own_code(self) -> bool:
        return super().runs_own_code or bool(own_metric(named_metric(self.bar.metric, self.task), self.added))

    @classmethod
    def places(cls, study: Study, pair: Pair) -> list[tuple[int, int]]:
        return [(0, cls.count(study.datasets[pair.dataset]))]

    @classmethod
    def plan(cls, study: Study, model: str, dataset: str, shard: str = "0") -> dict[str, Any]:
        config = study.config
        if not config.search:
            raise KeyError(cls.rule)
        # It holds only its own task's metric, so that a change of another's leaves it alone.
        task = study.datasets[dataset].survey.task
        metric, added = named_metric(config.recommendation.metric, task), deciding_entries(study, task)
        code = [fingerprint(files_of([own_metric(metric, added)])), weights_fingerprint(config.scoring.embedder)]
        bar = config.recommendation.model_copy(update={"metric": metric})
        own: dict[str, Any] = {"bar": bar, "added": added, "limit_minutes": config.search.minutes, "fingerprint": code}
        own["load_in_flight"] = Goal.of(bar).load(study.models[model].entry.in_flight)
        return super().plan(study, model, dataset, shard) | own | config.cost.model_dump() | config.scoring.model_dump()

    def size(self, target: QualityTarget) -> Size:
        state = self._state()
        size = self.schedule.size(target, self.samples[1], state.race.seen if state else 0)
        return size._replace(timed_rounds=size.timed_rounds * replies_in_a_round(self.load_in_flight))

    @property
    def most_seconds(self) -> float:
        return super().most_seconds if self.limit_minutes is None else 60 * self.limit_minutes

    def answer_so_far(self) -> list[Row]:
        return [self.columns | row for row in state.answers] if (state := self._state()) else []

    def asked(self, drawn_samples: Sequence[Sample], model: ModelInfo) -> Iterator[Iterator[LabeledRequest]]:
        """Yields each sample's requests that the search has made so far."""
        if state := self._state():
            workload = Workload(
                drawn_samples,
                equal_weights(drawn_samples).head(self.samples[1]),
                self.prompt_format,
                model,
                self.seed,
            )
            yield from Search(self._goal, workload, self._settings(model), self._file, state.data).requests_so_far()

    def needs_model(self) -> bool:
        return True

    def stale_reason(self, provenance: Any) -> str | None:
        return UNTIMED_REASON if provenance.get(UNTIMED) else super().stale_reason(provenance)

    @property
    def _goal(self) -> Goal:
        return Goal.of(self.bar, self.seed)

    @cached_property
    def _file(self) -> StateFile:
        weights, wording = self.weights, self.model_dump(include={"prompt", "template", "system", "max_new_tokens"})
        model = [model_key({**weights, **self.loading.model_dump()}), *servers_key(weights, "fingerprint")]
        metric = [self.bar.metric, self.embedder, self.fingerprint, *self.settings["added"]]
        key = SearchKey.of([model, self.task, wording], self._goal, metric, self.settings["methods"])
        return StateFile(self.root / LEDGERS / self.model / self.dataset, key)

    def _state(self) -> SearchState | None:
        return self._file.read() if self.input("models").exists() else None

    def _settings(self, model: ModelInfo) -> dict[str, Candidate]:
        return {each.label: each.rebuilt(model.layer_order) for each in self.methods}

    def _source_fingerprint(self) -> str:
        """Returns a digest of the source and of how it is read, which a larger `limit` leaves as it is."""
        drawn = self.footers[self.input("samples")].provenance["settings"]
        return digest_of([drawn["fingerprint"], drawn["entry"] | {"limit": None}, drawn["seed"]])

    def run(self) -> None:
        model, settings = self.model_info, self._settings(self.model_info)
        workload = workload_of(self, self.samples[1], self.prompt_format, model)
        file = StateFile(self._file.folder, self._file.key, self.provenance())
        search = Search(self._goal, workload, settings, file, self._source_fingerprint(), self.limit_minutes)
        backend = self.backend(workload.samples[0])
        provenance = self.provenance(**self.made_by(backend.identity))
        store = ReplyStore(self.reply_folder, backend.identity, provenance, self.stale_reason)
        progress = _Progress(self, search)
        collector = Collector(
            backend,
            workload,
            settings,
            self._scorer,
            self.timed_samples,
            store,
            on_round=progress.begin,
            in_flight=self.load_in_flight,
        )
        backend.on_progress = progress.advance
        verdict = evaluate(collector, search, progress.tell_standing)

        keys = self.keys(workload.samples, model)
        provenance["made_with"] = self.made_with(store, keys)
        if self.runs_own_code:
            provenance["reads"] = self.provenance()["reads"] | store.files_read_for(keys)
        stored = {each.label: each for each in self.methods}
        tried = {label: stored.get(label) or StoredSetting.of(each) for label, each in settings.items()}
        passing = [settings[each.label] for each in verdict.assessments if each.passes]
        provenance["tried"] = [each.model_dump() for label, each in tried.items() if label in collector.answered]
        provenance[UNTIMED] = not verdict.lead.is_recommended and collector.meter.needs_another_run(passing)
        for row in verdict.costs[1:]:
            row |= tried[row["setting"]].cost_columns(settings[row["setting"]], self.model, self.dataset)
        outputs: dict[str, tuple[str, Iterable[Sequence[Row]]]] = {
            "rounds": ("search", [search.history]),
            "costs": ("method_costs", [verdict.costs]),
            "answers": ("best_setting", [answer_rows(verdict)]),
            "shard": ("generations", collector.replies.values()),
        }
        for name, (kind, batches) in outputs.items():
            rows = ([self.columns | row for row in batch] for batch in batches)
            parquet.write(self.output(name), kind, rows, provenance)

    @property
    def _scorer(self) -> Scorer:
        metric = resolved(named_metric(self.bar.metric, self.task), self.added)
        origin = self.provenance()["datasets"][self.dataset]
        of_a_benchmark = partial(benchmark_scores, self)
        return Scorer(
            self.dataset, self.task, metric, self.embedder, bool(self.template), origin["format"], of_a_benchmark
        )


SCHEDULE_JOBS = (GridShard, SearchJob)


def job_of_schedule(study: Study) -> type[OnSettings]:
    """Returns the kind of job that runs the study's settings."""
    return SearchJob if study.config.search else GridShard


class _Progress:
    """Reports how many images base has answered in this run, of those that the search is still expected to see.

    The images of earlier runs are left out, since they would make the pace seem faster than it is.
    """

    def __init__(self, job: SearchJob, search: Search) -> None:
        self._job, self._search, self._start, self._said = job, search, time.monotonic(), ""
        self._before, self._seconds = search.race.seen, job.most_seconds - search.state.seconds
        self._done, self._each, self._last = 0.0, 0.0, 0

    def begin(self, first: int, last: int, replies: int) -> None:
        self._done, self._last = max(first - self._before, 0), max(last - self._before, 0)
        self._each = (self._last - self._done) / replies

    def advance(self, replies: float) -> None:
        self._done = min(self._done + replies * self._each, self._last)
        gone = time.monotonic() - self._start
        expected = max(self._last, self._search.race.expected_end(len(self._search.state.order)) - self._before)
        in_time = self._done * self._seconds / gone if self._done else expected
        self._job.tell_progress(self._done, max(1, math.ceil(max(self._done, min(expected, in_time)))), "images", gone)

    def tell_standing(self, verdict: Verdict) -> None:
        race, lead = self._search.race, verdict.lead
        racing = race.among("racing")
        names = sorted(racing, key=lambda label: (label != race.leader, -racing[label].saving))
        more = f" and {len(names) - NAMES_SHOWN} more" * (len(names) > NAMES_SHOWN)
        best = f"the best confirmed setting is {lead.best.label}" if lead.best else "nothing is confirmed"
        if self._said != (said := f"{best}; still racing: {', '.join(names[:NAMES_SHOWN]) or 'none'}{more}"):
            self._job.say(f"after {verdict.coverage.images:,} images, {said}")
            self._said = said
