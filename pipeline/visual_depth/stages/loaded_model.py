"""A job's model: pinned to the study's revision, checked against stock, with vision features kept on disk."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from visual_depth.backends.engine.loading import load_model
from visual_depth.backends.engine.self_check import TOLERANCES, check
from visual_depth.data.sample import Sample
from visual_depth.errors import InputError
from visual_depth.experiments import reuse
from visual_depth.experiments.cases import plain_turn
from visual_depth.files import digest_of
from visual_depth.spec.jobs import OnModel
from visual_depth.stages.progress import report
from visual_depth.store import parquet, tensors
from visual_depth.store.job import Job
from visual_depth.store.versions import RULE_VERSIONS


class LoadedModel:
    def __init__(self, job: Job[OnModel], first: Sample) -> None:
        self._job = job
        self.name, loading = job.settings.model, job.settings.loading
        pinned = job.footers[job.input("models")].provenance["models"][self.name]
        self.source = job.source or pinned["source"]
        revisions = {key: pinned.get(key) for key in ("revision", "base_revision")}
        self.vlm = load_model(self.source, **revisions, memory_gb=job.budget_mb / 1024, **loading.model_dump())
        device = self.vlm.model.device
        self._identity = {
            **pinned,
            **loading.model_dump(exclude_none=True),
            "dtype": str(self.vlm.model.dtype).removeprefix("torch."),
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        }
        self.facts: dict[str, Any] = self._identity | {"signature": self.vlm.signature}
        if unused := self.vlm.model.unused_weights:
            self.facts["unused_weights"] = unused
            report(job, f"{len(unused):,} weights of '{self.name}' are unused, such as {unused[0]}")
        self.provenance = job.provenance(models={self.name: self.facts}, engine_version=RULE_VERSIONS["replies"])
        if job.rule in reuse.RULES:
            self.provenance["content"] = reuse.content_key(job)
        self.vlm.encoder.vision_cache = self._vision_features
        self._self_check(first)

    def _cached(self, kind: str, key: str, compute: Callable[[], list[parquet.Row]]) -> list[parquet.Row]:
        """Rows that are shared by every job that runs this model with these packages."""
        version, packages = RULE_VERSIONS[kind], self.provenance["packages"]
        name = digest_of([self._identity, packages["torch"], packages["transformers"], version, key])
        path = self._job.root / "cache" / kind / self.name / f"{name}.parquet"
        with suppress(InputError):  # Absent or damaged, it is made again.
            parquet.verified(path)
            return next(parquet.row_groups(path)).to_pylist()
        rows, own = compute(), {"stage": kind, "stage_version": version, "settings": {}, "inputs": {}}
        parquet.write(path, kind, [rows], self.provenance | own)
        return rows

    def _vision_features(self, key: str, compute: Callable[[], Tensor]) -> Tensor:
        levels = self._cached("vision", key, lambda: [tensors.as_row(level) for level in compute()])
        return torch.from_numpy(np.stack([tensors.as_array(level) for level in levels]))

    def _self_check(self, sample: Sample) -> None:
        """Once per model and dataset, since each dataset brings image shapes of its own."""

        def checked() -> list[parquet.Row]:
            largest = check(self.vlm, plain_turn(sample, self._job.settings), f"model '{self.name}'")
            return [{"sample": sample.id, "difference": largest.size, "tolerance": TOLERANCES[self.vlm.model.dtype]}]

        self._cached("self_check", self._job.settings.dataset, checked)
