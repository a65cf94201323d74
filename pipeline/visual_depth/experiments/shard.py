"""A generating job's share of the samples, with the requests that its experiment makes of each."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from visual_depth.data.sample import Sample
from visual_depth.experiments.calibration import layer_order
from visual_depth.experiments.cases import Case, StoredSamples
from visual_depth.experiments.question import Asked, Outline
from visual_depth.files import digest_of
from visual_depth.requests import Adapter, key_of
from visual_depth.spec.jobs import Comparing, Generating
from visual_depth.store import parquet
from visual_depth.store.job import Job
from visual_depth.store.replies import ReplyStore


@dataclass(frozen=True)
class Shard:
    job: Job[Generating]
    draw: Sequence[Sample]
    model: Outline
    pinned: Mapping[str, Any]

    @classmethod
    def of(cls, job: Job[Generating]) -> "Shard":
        """From the job's stored inputs."""
        card = job.input("models")
        layers = pq.read_table(card, columns=["layers"])["layers"][0].as_py()
        model = Outline(layers, dict(map(stored_adapter, job.paths("adapters"))), layer_order(job.paths("calibration")))
        pinned = parquet.read_footer(card).provenance["models"][job.settings.model]
        return cls(job, StoredSamples(job.input("samples")), model, pinned)

    @property
    def indices(self) -> range:
        # A Hub dataset may hold fewer samples than the config allows for, which leaves shards empty.
        return range(len(self.draw))[slice(*self.job.settings.samples)]

    @property
    def store(self) -> ReplyStore:
        settings = self.job.settings
        priced = isinstance(settings, Comparing)
        return ReplyStore(self.job.root, settings.model, settings.dataset, self.pinned, settings.loading, priced)

    def asked(self, indices: Sequence[int] | None = None) -> Iterator[tuple[Sample, list[Asked]]]:
        experiment = import_module(f"visual_depth.experiments.{self.job.rule}")
        for index in self.indices if indices is None else indices:
            case = Case(self.draw, index)
            yield case.sample, list(experiment.requests(case, self.job.settings, self.model))

    def keys(self) -> list[str]:
        """One for each generation, so equal requests repeat theirs."""
        return [key_of(each.request) for _, asked in self.asked() for each in asked]


def stored_adapter(loss_curve: Path) -> tuple[str, Adapter]:
    """The adapter that this file vouches for, after its name."""
    provenance = parquet.read_footer(loss_curve).provenance
    settings = provenance["settings"]
    digest = digest_of([provenance["attachments"]["adapter_model.safetensors"], settings["alpha"]])
    return loss_curve.parent.name, Adapter(loss_curve.parent, digest)
