"""What a job asks of a cluster, or takes of this machine."""

import math
import os
import shutil
import subprocess
from dataclasses import dataclass
from functools import cached_property

import psutil

from visual_depth.study.sources import StudyModel

# What one 80 GB GPU is given in weights; the rest is for the sweep.
WEIGHTS_GB_PER_GPU = 50
CLUSTER_THREADS = 4
# Minutes for a shard of a 7B model. Generous: a job that runs out saves its work and requeues.
MINUTES = {"substitution": 240, "distil": 240, "reasoning": 120, "decoding": 120}
USUAL_MINUTES = 60


def weights_gb(model: StudyModel, on_gpu: bool) -> float:
    wide = model.entry.dtype == "float32" or (model.entry.dtype == "auto" and not on_gpu)
    return model.billions * (4 if wide else 2)


@dataclass(frozen=True)
class Site:
    """Where jobs run. Here, a model job takes all the GPUs, or without any, half of the cores."""

    local: bool

    @cached_property
    def has_gpu(self) -> bool:
        if not self.local:
            return True
        if os.environ.get("CUDA_VISIBLE_DEVICES") == "" or not shutil.which("nvidia-smi"):
            return False
        return subprocess.run(["nvidia-smi", "-L"], capture_output=True).stdout.startswith(b"GPU")

    @cached_property
    def memory_mb(self) -> int:
        return psutil.virtual_memory().total >> 20

    def threads(self, alone: bool = False) -> int:
        """Two CPU jobs side by side beat one with twice the threads, but a timed job runs `alone`."""
        if not self.local:
            return CLUSTER_THREADS
        cores = os.cpu_count() or 1
        return cores if alone else max(1, cores // 2)

    def memory(self, megabytes: int, attempt: int) -> int:
        return min(megabytes * attempt, self.memory_mb) if self.local else megabytes * attempt

    def request(self, model: StudyModel, rule: str, attempt: int) -> dict[str, int | str]:
        own = model.entry.resources
        on_gpu = self.has_gpu and model.entry.device != "cpu" and (self.local or own.get("gpu") != 0)
        weights = weights_gb(model, on_gpu)
        gpus = 1 if self.local else own.get("gpu", math.ceil(weights / WEIGHTS_GB_PER_GPU))
        # On a CPU the weights are held twice, once packed for its kernels.
        megabytes = own.get("mem_mb", 1000 * (16 + weights / 4 if on_gpu else 4 + 2 * weights))
        return {
            "runtime": MINUTES.get(rule, USUAL_MINUTES) * math.ceil(model.billions / 16),
            **own,
            "gpu": gpus if on_gpu else 0,
            "mem_mb": self.memory(int(megabytes), attempt),
            "budget_mb": round(1024 * (model.entry.memory_gb or 0)),
        }
