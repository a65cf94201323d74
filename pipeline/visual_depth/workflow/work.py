"""What work a study has left, and the disk and device memory that it takes, told without a model.

It is counted from the very requests that the jobs will make.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, replace
from functools import cache, cached_property
from pathlib import Path

from visual_depth.core.ask import LabeledRequest, ModelInfo, SampleContext
from visual_depth.core.latency import USUAL_ROUNDS, replies_in_a_round
from visual_depth.core.savings import Goal
from visual_depth.core.schedules.schedule import Size
from visual_depth.data.sample import Sample
from visual_depth.data.stored_samples import StoredSamples
from visual_depth.errors import InputError
from visual_depth.families.flops import TRAINING_STATES
from visual_depth.files import stamp
from visual_depth.paper.cost import CutCosts
from visual_depth.paper.geometry import Activations
from visual_depth.paper.stages import STAGES
from visual_depth.requests import Adapter
from visual_depth.store import parquet
from visual_depth.store.identity import Identity
from visual_depth.study.experiment import Experiment, Shard, stored_adapter
from visual_depth.study.job import Job
from visual_depth.study.methods import MethodCosts
from visual_depth.study.model import OnModel
from visual_depth.study.reuse import Reusable
from visual_depth.study.schedules import OnSettings, SearchJob
from visual_depth.study.settings import layer_order
from visual_depth.study.study import Study, StudyModel
from visual_depth.study.training import Distil
from visual_depth.workflow.jobs import Jobs
from visual_depth.workflow.migrate import migrate
from visual_depth.workflow.resources import weights_gb
from visual_depth.workflow.status import Freshness

TEXT_TOKENS = 64
USUAL_IMAGE_TOKENS = 576
# A generation is stored four times: in the reply store, in its shard, as scored and in its table.
BYTES_PER_GENERATION = 4 * 150
# A layer's seven LoRA pairs, in multiples of rank times width, at four bytes each.
ADAPTER_BYTES = 4 * 20
# Distillation, which recovery and decoding share, is a stage of its own here.
LINES = (*(stage.name for stage in STAGES), Distil.stage, "vision cache")
# For a progress bar, work is counted in samples seen by a model.
SMALL_JOB, MODEL_JOB, REQUESTS_PER_SAMPLE = 0.5, 2, 15


@dataclass(frozen=True)
class Work:
    model_jobs: int = 0
    generations: int = 0
    stored: int = 0
    new: int = 0
    disk_gb: float = 0
    device_gb: float = 0

    def __add__(self, other: "Work") -> "Work":
        total = Work(*(mine + theirs for mine, theirs in zip(astuple(self), astuple(other), strict=True)))
        return replace(total, device_gb=max(self.device_gb, other.device_gb))


class WorkLeft:
    """Sees each job as it will be once the jobs before it have run. `scratch` takes the samples that are drawn anew."""

    def __init__(self, jobs: Jobs, scratch: Path) -> None:
        self.jobs, self.study, self.freshness, self._scratch = jobs, jobs.study, Freshness(jobs), scratch
        self._draw = cache(self._samples)
        self._adapter = cache(self._adapter_to_come)
        self._layer_order = cache(self._known_layer_order)

    @cached_property
    def of_model_jobs(self) -> list[tuple[OnModel, Work]]:
        found = []
        for job in self.jobs.of_kind(OnModel):
            asked, stored = self._generations(job) if isinstance(job, Experiment) else (0, 0)
            disk = disk_gb(self.study, job) + asked * BYTES_PER_GENERATION / 1e9
            found.append((job, Work(1, asked, stored, asked - stored, disk, _device_gb(self.study, job))))
        return found

    @property
    def still_to_do(self) -> list[tuple[OnModel, Work]]:
        """The jobs that will have to load their model."""
        return [
            (job, work)
            for job, work in self.of_model_jobs
            if (work.new if work.generations and job.cores != "all" else not self.freshness.is_settled(job))
        ]

    @staticmethod
    def timed_replies(job: OnModel) -> int:
        """Returns how many replies a job that measures costs is expected to time."""
        assert isinstance(job, CutCosts | MethodCosts)
        sides = 1 + len(job.cuts if isinstance(job, CutCosts) else job.methods)
        return USUAL_ROUNDS * sides * replies_in_a_round(job.load_in_flight)

    def by_stage_and_model(self) -> list[tuple[str, str, Work]]:
        lines: dict[tuple[str, str], Work] = defaultdict(Work)
        images: dict[str, dict[str, int]] = defaultdict(lambda: defaultdict(int))
        for job, work in self.of_model_jobs:
            lines[job.stage, job.model] += work
            if isinstance(job, Shard):
                (samples,) = job.inputs["samples"]
                images[job.model][samples] = max(images[job.model][samples], job.samples[1])
        for model, counts in images.items():
            if self.study.models[model].layers:
                lines["vision cache", model] = Work(disk_gb=sum(counts.values()) * _state_gb(self.study.models[model]))
        return [
            (line, name, lines[line, name]) for line in LINES for name in self.study.models if (line, name) in lines
        ]

    def size_of(self, job: Job) -> float:
        """Returns a job's weight in a progress bar."""
        if not isinstance(job, OnModel):
            return SMALL_JOB
        tokens = {name: model.entry.image_tokens or USUAL_IMAGE_TOKENS for name, model in self.study.models.items()}
        return self._samples_worth(job) * tokens[job.model] / min(tokens.values())

    def _samples_worth(self, job: OnModel) -> float:
        if isinstance(job, OnSettings):
            size = self.size_of_schedule(job)
            others = size.replies(len(job.methods)) - size.base - size.one_setting
            return MODEL_JOB + size.base + size.one_setting / 2 + 2 * size.timed_rounds + others / REQUESTS_PER_SAMPLE
        if isinstance(job, Distil):
            return MODEL_JOB + job.epochs * self.study.datasets[job.dataset].survey.training
        if isinstance(job, Shard):
            requests = self._requests_per_sample(job) if isinstance(job, Experiment) else 0
            return MODEL_JOB + len(range(*job.samples)) * (1 + requests / REQUESTS_PER_SAMPLE)
        return 7 * MODEL_JOB

    def size_of_schedule(self, job: OnSettings) -> Size:
        """Returns the work that a job's schedule expects. Every estimate of its requests and its time starts here."""
        return job.size(Goal.of(self.study.config.recommendation).target)

    def keys(self, job: Experiment) -> list[str]:
        return job.keys(self._draw(job.inputs["samples"][0]), self._model_info(job))

    def asked_by(self, job: Experiment, drawn_samples: Sequence[Sample]) -> list[LabeledRequest]:
        """Returns what a job would ask about the first of these samples."""
        return list(job.requests(SampleContext(drawn_samples, 0, job.prompt_format, self._model_info(job))))

    def weights(self, job: OnModel) -> Identity | None:
        """Returns the identity that a job's model will have, or None if a server or the Hub would have to tell."""
        (card,) = job.inputs["models"]
        if not self.freshness.why_outdated(card):
            return job.weights
        if (pin := self.jobs.making(card)).served:
            with suppress(InputError):
                return pin.served_today()
        return pin.model_dump(include={"source", "revision", "fingerprint"}) if pin.fingerprint else None

    def knows_keys(self, job: Experiment) -> bool:
        """Says whether `keys` are all that a job may come to ask. A search, or a new ranking, may ask others."""
        ranking = tuple(job.inputs.get("calibration", ()))
        return not isinstance(job, SearchJob) and (not ranking or bool(self._layer_order(ranking)))

    def _held(self, job: Experiment, keys: Iterable[str]) -> set[str]:
        return job.store(weights).held(set(keys))[1] if (weights := self.weights(job)) else set()

    def _generations(self, job: Experiment) -> tuple[int, int]:
        """Returns how many replies the job asks for, and how many of those are stored."""
        keys = self.keys(job) if job.reply_folder.is_dir() else None
        if keys is not None and self.freshness.is_settled(job):
            return len(keys), len(keys)
        held = self._held(job, keys) if keys else set()
        stored = sum(key in held for key in keys or ())
        if isinstance(job, OnSettings):
            return max(len(keys or ()), self.size_of_schedule(job).replies(len(job.methods))), stored
        return self._requests_per_sample(job) * len(range(*job.samples)) if keys is None else len(keys), stored

    def _requests_per_sample(self, job: Experiment) -> int:
        """Counts a sample's requests without the real samples, which may have to be downloaded."""
        choices = ("one", "another") if job.task == "choice" else ()
        return len(self.asked_by(job, [Sample(str(index), (bytes([index]),), "", choices) for index in range(2)]))

    def _model_info(self, job: Experiment) -> ModelInfo:
        layers, ranking = self.study.models[job.model].layers, tuple(job.inputs.get("calibration", ()))
        order = (self._layer_order(ranking) or range(1, layers + 1)) if ranking else ()
        return ModelInfo(layers, dict(map(self._adapter, job.inputs.get("adapters", ()))), order)

    def _samples(self, path: str) -> Sequence[Sample]:
        job = self.jobs.making(path)
        if self.freshness.why_outdated(path):
            job = job.but(root=self._scratch)
            job.run()
        return StoredSamples(job.output())

    def _adapter_to_come(self, path: str) -> tuple[str, Adapter]:
        job = self.jobs.making(path)
        if not self.freshness.why_outdated(path) or self._will_be_kept(job):
            return stored_adapter(job.output())
        return job.output().parent.name, Adapter(job.output().parent, "not trained yet")

    def _will_be_kept(self, job: Distil) -> bool:
        """Says whether an adapter will be kept, as it is while its settings and its teacher's replies stand."""
        try:
            provenance = parquet.read_footer(job.output()).provenance
            stored = None if job.stale_reason(provenance) else job.stored(provenance)
        except (InputError, OSError):
            return False
        taught_by = [*job.inputs["generations"], *job.inputs.get("calibration", ())]
        return bool(stored and stored.settings == job.settings) and self._are_stored(taught_by)

    def _known_layer_order(self, shards: Sequence[str]) -> Sequence[int]:
        """Returns the ranking of the layers, which is empty if it is still to be found."""
        paths = [self.jobs.root / path for path in shards]
        return layer_order(paths) if all(map(Path.exists, paths)) and self._are_stored(shards) else ()

    def _are_stored(self, paths: Iterable[str]) -> bool:
        jobs = map(self.jobs.making, paths)
        return all((keys := set(self.keys(job))) == self._held(job, keys) for job in jobs)


_needs_model: dict[tuple[object, ...], bool] = {}


def keep_what_still_serves(to_run: Sequence[Job], freshness: Freshness) -> None:
    """Sets reusable results aside before a run's first job, since Snakemake deletes an output to remake it."""
    for root in {job.root for job in to_run}:
        migrate(root)
    for job in to_run:
        if isinstance(job, Reusable) and not freshness.is_settled(job):
            job.set_aside()
    _needs_model.clear()


def needs_model(job: OnModel) -> bool:
    """Says whether a job loads its model. It does unless its inputs are there and all its replies are stored."""
    try:
        key = (job.output(), *(stamp(job.root / path) for path in job.all_inputs))
        if key not in _needs_model:
            _needs_model[key] = job.needs_model()
        return _needs_model[key]
    except (InputError, OSError):
        return True


def disk_gb(study: Study, job: OnModel) -> float:
    """Returns the gigabytes that a job leaves on disk, but for generations, which have to be counted."""
    model = study.models[job.model]
    if isinstance(job, Distil):
        return ADAPTER_BYTES * job.rank * model.width * model.layers / 1e9
    if isinstance(job, Activations):
        start, stop = job.samples
        held = stop - start if study.config.geometry.keep_activations or start == 0 else 0
        return held * (model.layers + 1) * _state_gb(model)
    return 0


def _device_gb(study: Study, job: OnModel) -> float:
    model = study.models[job.model]
    if isinstance(job, Distil):
        states = job.micro_batch_size * (model.layers + TRAINING_STATES * (job.gradient_checkpointing or model.layers))
    else:
        states = 3 * (model.layers + 1)  # One sample's states, keys and values. A batch fills whatever else is free.
    return weights_gb(model, on_gpu=True) + states * _state_gb(model)


def _state_gb(model: StudyModel) -> float:
    """Returns the gigabytes of one state of a prompt with one image."""
    tokens = (model.entry.image_tokens or USUAL_IMAGE_TOKENS) + TEXT_TOKENS
    return tokens * model.width * (4 if model.entry.dtype == "float32" or model.entry.device == "cpu" else 2) / 1e9
