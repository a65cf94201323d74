"""A job's share of the samples, generated in batches that survive an interruption."""

import shutil
from collections.abc import Callable, Iterable
from functools import cached_property

from visual_depth.engine.vlm import VLM
from visual_depth.stages.cases import Case, Cases
from visual_depth.stages.job import Job
from visual_depth.stages.loaded_model import LoadedModel
from visual_depth.stages.progress import with_progress
from visual_depth.store import parquet
from visual_depth.store.parquet import Row

# How many samples are decoded together by the stages that have few variants.
SAMPLES_AT_ONCE = 8


class Shard:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.settings = job.settings
        self.cases = Cases(job)

    @cached_property
    def model(self) -> LoadedModel:
        return LoadedModel(self.job, self.cases[0])

    @property
    def vlm(self) -> VLM:
        return self.model.vlm

    def write(self, rows_of: Callable[["Shard", list[Case]], Iterable[Row]], at_once: int = 1) -> None:
        """Each batch is saved as it finishes, in a folder that Snakemake does not know and so leaves alone."""
        indices, folder = self.cases.indices, self.job.unfinished_folder
        batches = {
            folder / f"{indices[start]}.parquet": indices[start : start + at_once]
            for start in range(0, len(indices), at_once)
        }
        missing = [part for part in batches if not part.exists()]
        if missing:
            self.model  # noqa: B018 - loaded first, so that loading does not count towards the time left
        for part in with_progress(self.job, missing, "samples" if at_once == 1 else "batches"):
            cases = [self.cases[index] for index in batches[part]]
            parquet.write(part, "generations", [list(rows_of(self, cases))], self.model.provenance)
        provenances = [parquet.verified(part).provenance for part in batches] or [self.job.provenance()]
        groups = (group for part in batches for group in parquet.row_groups(part))
        parquet.write(self.job.outputs[0], "generations", groups, provenances[-1])
        shutil.rmtree(folder, ignore_errors=True)
