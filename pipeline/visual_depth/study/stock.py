"""What the reply store and earlier results already hold of a study's work, told without a model."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from visual_depth.data.sample import Sample
from visual_depth.errors import InputError
from visual_depth.experiments import reuse
from visual_depth.experiments.calibration import layer_order
from visual_depth.experiments.cases import StoredSamples
from visual_depth.experiments.older_shards import take_in
from visual_depth.experiments.question import Outline
from visual_depth.experiments.shard import Shard, stored_adapter
from visual_depth.files import stamp
from visual_depth.requests import Adapter
from visual_depth.spec.jobs import GENERATING_RULES, Distilling, Generating, OnModel
from visual_depth.store import parquet
from visual_depth.store.job import Job, stored_settings
from visual_depth.study.freshness import Freshness
from visual_depth.study.jobs import Jobs

_needs_model: dict[tuple[object, ...], bool] = {}


def keep_what_still_serves(to_run: Sequence[Job[Any]], freshness: Freshness) -> None:
    """Comes before a run's first job, since Snakemake deletes an output before it remakes it."""
    for root in {job.root for job in to_run}:
        take_in(root)
    for job in to_run:
        if job.rule in reuse.RULES and not freshness.is_settled(job):
            reuse.set_aside(job)
    _needs_model.clear()


def needs_model(job: Job[Any]) -> bool:
    """False only if the job's inputs are there, and all that it will ask for is stored."""
    try:
        key = (job.output(), *(stamp(job.root / path) for path in job.all_inputs))
        if key not in _needs_model:
            _needs_model[key] = not _is_stored(job)
        return _needs_model[key]
    except (InputError, OSError):
        return True


def _is_stored(job: Job[Any]) -> bool:
    if job.rule in reuse.RULES:
        return reuse.earlier_result(job) is not None
    shard = Shard.of(job)
    if not shard.store.folder.is_dir():
        return False
    keys = set(shard.keys())
    return keys == shard.store.best_stock(keys)[1]


class Foresight:
    """A generating job's shard as it will be once the jobs before it have run. `scratch` takes samples drawn anew."""

    def __init__(self, jobs: Jobs, scratch: Path) -> None:
        self.jobs, self.study, self._scratch = jobs, jobs.study, scratch
        self.freshness = Freshness(jobs)
        self._draw = cache(self._samples)
        self._adapter = cache(self._adapter_to_come)
        self._layer_order = cache(self._known_layer_order)

    def generating(self) -> list[Job[Generating]]:
        return [job for job in self.jobs.by_output.values() if job.rule in GENERATING_RULES.values()]

    def shard(self, job: Job[Generating], draw: Sequence[Sample] | None = None) -> Shard:
        """`draw` stands in for the real samples, which may have to be downloaded."""
        (card,), (samples,) = job.inputs["models"], job.inputs["samples"]
        layers, ranking = self.jobs.making(card).settings.layers, tuple(job.inputs.get("calibration", ()))
        order = (self._layer_order(ranking) or range(1, layers + 1)) if ranking else ()
        model = Outline(layers, dict(map(self._adapter, job.inputs["adapters"])), order)
        return Shard(job, self._draw(samples) if draw is None else draw, model, self.pinned(job))

    def pinned(self, job: Job[OnModel]) -> dict[str, Any]:
        (card,) = job.inputs["models"]
        if self.freshness.why_outdated(card):
            return self.jobs.making(card).settings.model_dump(include={"source", "revision", "fingerprint"})
        return parquet.read_footer(job.root / card).provenance["models"][job.settings.model]

    def _samples(self, path: str) -> Sequence[Sample]:
        job = self.jobs.making(path)
        if self.freshness.why_outdated(path):
            from visual_depth.stages import samples

            job = replace(job, root=self._scratch)
            samples.run(job)
        return StoredSamples(job.output())

    def _adapter_to_come(self, path: str) -> tuple[str, Adapter]:
        job: Job[Distilling] = self.jobs.making(path)
        if not self.freshness.why_outdated(path) or self._will_be_kept(job):
            return stored_adapter(job.output())
        return job.output().parent.name, Adapter(job.output().parent, "not trained yet")

    def _will_be_kept(self, job: Job[Distilling]) -> bool:
        """An adapter is, if its settings stand and its teacher has nothing new to say."""
        try:
            if stored_settings(parquet.read_footer(job.output())) != job.settings:
                return False
        except InputError:
            return False
        return self._are_stored([*job.inputs["generations"], *job.inputs.get("calibration", ())])

    def _known_layer_order(self, shards: Sequence[str]) -> Sequence[int]:
        """Empty if it is still to be found."""
        paths = [self.jobs.root / path for path in shards]
        return layer_order(paths) if all(map(Path.exists, paths)) and self._are_stored(shards) else ()

    def _are_stored(self, paths: Iterable[str]) -> bool:
        shards = (self.shard(self.jobs.making(path)) for path in paths)
        return all(set(keys := each.keys()) == each.store.best_stock(keys)[1] for each in shards)
