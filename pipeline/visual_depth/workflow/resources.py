"""What a job asks of a cluster, or takes of this machine."""

import math
import os
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from visual_depth.machine import total_memory
from visual_depth.study.study import StudyModel
from visual_depth.workflow.gpus import Gpu, visible

# What one 80 GB GPU is given in weights; the rest is for the sweep.
WEIGHTS_GB_PER_GPU = 50
WEIGHTS_SHARE = WEIGHTS_GB_PER_GPU / 80
CLUSTER_THREADS = 4
USUAL_MINUTES = 60
MEGABYTES_WITHOUT_MODEL = 4000
# A 4-bit weight with its share of the scales. The tower, the embeddings and the head keep their precision.
NF4_BYTES = 0.55
UNQUANTISED_BILLIONS = 1.8


def weights_gb(model: StudyModel, on_gpu: bool) -> float:
    wide = model.entry.dtype == "float32" or (model.entry.dtype == "auto" and not on_gpu)
    whole_bytes = 4 if wide else 2
    if not model.entry.quantization:
        return model.billions * whole_bytes
    unquantised = min(model.billions, UNQUANTISED_BILLIONS)
    return unquantised * whole_bytes + (model.billions - unquantised) * NF4_BYTES


def held_gb(model: StudyModel, on_gpu: bool) -> float:
    """Returns the size of all the weights that a job may hold: the model's, and those that its settings run on."""
    return sum(weights_gb(each, on_gpu) for each in (model, *model.siblings))


def cpu_gigabytes(model: StudyModel) -> float:
    """Returns a job's memory on a CPU, where the weights are held twice, once packed for its kernels."""
    return 5 + 2 * held_gb(model, on_gpu=False)


@dataclass(frozen=True)
class Site:
    """Where jobs run. Here, a model job takes the GPUs that its model needs, and a share of the `cores`."""

    local: bool
    cores: int | None = None

    @cached_property
    def gpus(self) -> list[Gpu]:
        return visible() if self.local else []

    @cached_property
    def memory_mb(self) -> int:
        return total_memory() >> 20

    @property
    def all_cores(self) -> int:
        return min(filter(None, (self.cores, os.cpu_count() or 1)))

    def threads(self, model: StudyModel, alone: bool = False) -> int:
        """Returns the threads of any job on this model's results, the scoring too. A timed job runs `alone`."""
        if not self.local:
            return max(1, int(model.entry.resources.get("cpus_per_task", CLUSTER_THREADS)))
        # A share for each GPU's job and one for a job that needs none. Two CPU jobs beat one with twice the threads.
        return self.all_cores if alone else max(1, self.all_cores // max(2, len(self.gpus) + 1))

    def jobs_at_once(self, model: StudyModel) -> int:
        """Returns how many of this model's jobs this machine runs side by side."""
        request = self.request(model, USUAL_MINUTES, attempt=1)
        gpus, megabytes = int(request["gpu"]), int(request["mem_mb"])
        by_cores = self.threads(model, alone=True) // self.threads(model)
        return max(1, min(by_cores, self.memory_mb // megabytes, len(self.gpus) // gpus if gpus else by_cores))

    def has_room_for(self, models: Iterable[StudyModel]) -> bool:
        """Says whether a process on each core could hold any of these models in the machine's own memory."""
        needs = (int(self.request(model, USUAL_MINUTES, attempt=1)["mem_mb"]) for model in models)
        return self.local and not self.gpus and self.all_cores * max(needs) <= self.memory_mb

    def memory(self, megabytes: int, attempt: int) -> int:
        return min(megabytes * attempt, self.memory_mb) if self.local else megabytes * attempt

    def request(self, model: StudyModel, minutes: int, attempt: int, needs_model: bool = True) -> dict[str, int | str]:
        """Returns a model rule's resources. A job that will not load its model gets those of a small CPU job.

        `minutes` are for a shard of a 7B model. They are generous: a job that runs out saves its work and requeues.
        """
        # Its `cpus_per_task` become the job's threads, which --max-threads can limit.
        own = {name: value for name, value in model.entry.resources.items() if name != "cpus_per_task"}
        if needs_model and not model.entry.endpoint:
            gpus = self._gpus_for(model)
            weights = held_gb(model, on_gpu=gpus > 0)
            megabytes = int(own.get("mem_mb", 1000 * (16 + weights / 4 if gpus else cpu_gigabytes(model))))
            minutes *= math.ceil(model.billions / 16)
        else:
            own = {name: value for name, value in own.items() if name == "slurm_account"}
            gpus, megabytes, minutes = 0, MEGABYTES_WITHOUT_MODEL, minutes if needs_model else USUAL_MINUTES
        return {
            "runtime": minutes,
            **own,
            "gpu": gpus,
            "mem_mb": self.memory(megabytes, attempt),
            # A run has one, so that its jobs together keep to `in_flight`.
            "servers": int(bool(model.entry.endpoint)),
            "budget_mb": self.budget_mb(model),
        }

    @staticmethod
    def budget_mb(model: StudyModel) -> int:
        return round(1024 * (model.entry.memory_gb or 0))

    def _gpus_for(self, model: StudyModel) -> int:
        stated = model.entry.resources.get("gpu")
        if model.entry.device == "cpu" or (self.local and not self.gpus):
            return 0
        if not self.local:
            return math.ceil(held_gb(model, on_gpu=True) / WEIGHTS_GB_PER_GPU) if stated is None else int(stated)
        weights = held_gb(model, on_gpu=all(gpu.has_bfloat16 for gpu in self.gpus))
        needed = max(weights / WEIGHTS_SHARE, weights + (model.entry.memory_gb or 0))
        smallest = min(gpu.gigabytes for gpu in self.gpus)
        fitting = math.ceil(needed / smallest) if smallest else len(self.gpus)
        # The entry's count was chosen for a cluster's cards, so here it can only add.
        return min(max(fitting, int(stated or 0)), len(self.gpus))
