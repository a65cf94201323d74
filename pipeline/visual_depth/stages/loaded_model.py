"""A job's model: pinned to the study's revision, checked against stock, with vision features kept on disk."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from visual_depth.engine.loading import load_model
from visual_depth.engine.self_check import TOLERANCES, difference_from_stock
from visual_depth.errors import InputError
from visual_depth.stages.cases import Case
from visual_depth.stages.job import Job
from visual_depth.store import parquet, tensors
from visual_depth.store.versions import RULE_VERSIONS
from visual_depth.tasks.prompts import FORMS, prompt_for


class LoadedModel:
    def __init__(self, job: Job, first: Case) -> None:
        self._job = job
        self.name, options = job.settings["model"], job.settings["loading"]
        pinned = job.provenance()["models"][self.name]
        self.source = pinned["source"]
        self.vlm = load_model(self.source, revision=pinned["revision"], memory_gb=job.budget_mb / 1024, **options)
        device = self.vlm.model.device
        self._facts = {
            **pinned,
            "dtype": str(self.vlm.model.dtype).removeprefix("torch."),
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
            "processor": options["processor"],
        }
        self.provenance: dict[str, Any] = job.provenance(models={self.name: self._facts})
        self.vlm.encoder.vision_cache = self._vision_features
        self._self_check(first)

    def _cached(self, kind: str, key: str, compute: Callable[[], parquet.Row]) -> parquet.Row:
        """One row, shared by every job that runs this model with these packages."""
        version, packages = RULE_VERSIONS[kind], self.provenance["packages"]
        name = parquet.digest_of([self._facts, packages["torch"], packages["transformers"], version, key])
        path = self._job.root / "cache" / kind / self.name / f"{name}.parquet"
        if not path.exists():
            own = {"stage": kind, "stage_version": version, "settings": {}, "inputs": {}}
            parquet.write(path, kind, [[compute()]], self.provenance | own)
        parquet.verified(path)
        return next(parquet.row_groups(path)).to_pylist()[0]

    def _vision_features(self, key: str, compute: Callable[[], Tensor]) -> Tensor:
        return torch.from_numpy(tensors.as_array(self._cached("vision", key, lambda: tensors.as_row(compute()))))

    def _self_check(self, case: Case) -> None:
        """Once per model and dataset, since each dataset brings image shapes of its own."""
        settings = self._job.settings

        def check() -> parquet.Row:
            text = prompt_for(case.sample, FORMS[settings["task"]][0], settings["prompt"])
            difference = difference_from_stock(self.vlm, case.images, text)
            tolerance = TOLERANCES[self.vlm.model.dtype]
            if not difference <= tolerance:
                raise InputError(
                    f"self-check failed for model '{self.name}' on sample '{case.sample.id}': the engine's logits "
                    f"differ from the stock model's by {difference:.2g}, and {self._facts['dtype']} allows "
                    f"{tolerance}. This checkpoint or transformers release is not run correctly"
                )
            return {"sample": case.sample.id, "difference": difference, "tolerance": tolerance}

        self._cached("self_check", settings["dataset"], check)
