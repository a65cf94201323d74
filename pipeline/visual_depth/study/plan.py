"""A study's work by stage and model, counted from the very requests that its jobs will make."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from pathlib import Path

from visual_depth.data.sample import Sample
from visual_depth.names import STAGES
from visual_depth.spec.jobs import GENERATING_RULES, Generating, OnModel
from visual_depth.store.job import Job
from visual_depth.store.replies import FOLDER
from visual_depth.study.estimate import BYTES_PER_GENERATION, device_gb, disk_gb, vision_cache_gb
from visual_depth.study.jobs import Jobs
from visual_depth.study.stock import Foresight
from visual_depth.study.study import Study

# Distillation, which recovery and decoding share, is a stage of its own here.
LINE_OF_RULE = {"activations": "geometry", "pruning": "cost", "teacher": "distillation", "distil": "distillation"}
LINE_OF_RULE |= {"calibration": "methods", "method_costs": "methods"}
LINES = (*STAGES, "distillation", "vision cache")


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


@dataclass(frozen=True)
class Planned:
    job: Job[OnModel]
    work: Work

    @property
    def line(self) -> tuple[str, str]:
        return LINE_OF_RULE.get(self.job.rule, self.job.rule), self.job.settings.model


def model_jobs(foresight: Foresight) -> list[Planned]:
    study, planned = foresight.study, []
    for job in {job.output(): job for job in foresight.jobs.by_output.values()}.values():
        if isinstance(job.settings, OnModel):
            asked, stored = _generations(foresight, job) if job.rule in GENERATING_RULES.values() else (0, 0)
            disk = disk_gb(study, job) + asked * BYTES_PER_GENERATION / 1e9
            planned.append(Planned(job, Work(1, asked, stored, asked - stored, disk, device_gb(study, job))))
    return planned


def work_of(jobs: Jobs, scratch: Path) -> list[tuple[str, str, Work]]:
    return by_line(jobs.study, model_jobs(Foresight(jobs, scratch)))


def by_line(study: Study, planned: Sequence[Planned]) -> list[tuple[str, str, Work]]:
    lines: dict[tuple[str, str], Work] = defaultdict(Work)
    for each in planned:
        lines[each.line] += each.work
    for model in {model for _, model in lines}:
        lines["vision cache", model] = Work(disk_gb=vision_cache_gb(study, model))
    return [(line, model, lines[line, model]) for line in LINES for model in study.models if (line, model) in lines]


def requests_per_sample(foresight: Foresight, job: Job[Generating]) -> int:
    """Told without the real samples, which may have to be downloaded."""
    _, asked = next(foresight.shard(job, _stand_ins(job.settings)).asked([0]))
    return len(asked)


def _generations(foresight: Foresight, job: Job[Generating]) -> tuple[int, int]:
    """How many the job asks for, and how many of those are stored."""
    settings = job.settings
    if not (job.root / FOLDER / settings.model / settings.dataset).is_dir():
        return requests_per_sample(foresight, job) * len(range(*settings.samples)), 0
    shard = foresight.shard(job)
    keys = shard.keys()
    if foresight.freshness.is_settled(job):
        return len(keys), len(keys)
    stored = shard.store.best_stock(set(keys))[1]
    return len(keys), sum(key in stored for key in keys)


def _stand_ins(settings: Generating) -> list[Sample]:
    choices = ("one", "another") if settings.task == "choice" else ()
    return [Sample(str(index), (bytes([index]),), "", choices, (), "") for index in range(2)]
