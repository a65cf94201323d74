"""From a job's Snakemake resources, named as for the official SLURM executor, to submitit's parameters."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from snakemake_interface_executor_plugins.settings import ExecutorSettingsBase

DEFAULT_MINUTES = 60


@dataclass
class ExecutorSettings(ExecutorSettingsBase):
    partition: str | None = field(
        default=None, metadata={"help": "Partition for jobs without a slurm_partition resource.", "type": str}
    )
    gpu_partition: str | None = field(
        default=None, metadata={"help": "The same, for those that ask for a GPU.", "type": str}
    )
    warning_seconds: int = field(default=90, metadata={"help": "How long before its time limit a job is told to save."})
    max_requeues: int = field(default=20, metadata={"help": "How often a job may requeue itself."})


def submitit_parameters(resources: Mapping[str, Any], threads: int, settings: ExecutorSettings) -> dict[str, Any]:
    given = {name: value for name, value in resources.items() if value not in (None, "")}
    gres = _generic_resources(given)
    partition = (settings.gpu_partition if _has_gpu(gres) else None) or settings.partition
    cpus = max(1, int(given.get("cpus_per_task", threads)))
    minutes = int(given.get("runtime", DEFAULT_MINUTES))
    extra = shlex.split(given.get("slurm_extra", ""))
    memory = {"mem_per_cpu": given["mem_mb_per_cpu"]} if "mem_mb_per_cpu" in given else {"mem": given.get("mem_mb")}
    return {
        "partition": given.get("slurm_partition", partition),
        "account": given.get("slurm_account"),
        "qos": given.get("slurm_qos"),
        "constraint": given.get("constraint"),
        "gres": ",".join(gres) or None,
        "time": minutes,
        # A short job would otherwise be told to save as soon as it starts.
        "signal_delay_s": min(settings.warning_seconds, minutes * 60 // 4),
        "cpus_per_task": cpus,
        "ntasks_per_node": 1,
        "srun_args": [f"--cpus-per-task={cpus}"],  # SLURM 22.05's srun does not inherit it
        "wckey": None,  # some sites refuse submitit's default
        "stderr_to_stdout": True,
        # sbatch reads directives up to the first command, and the last one wins.
        "setup": [f"#SBATCH {shlex.join(['--requeue', *extra])}"],
        "additional_parameters": {name: f"{int(mb)}M" for name, mb in memory.items() if mb},
    }


def _generic_resources(given: Mapping[str, Any]) -> list[str]:
    gres = given["gres"].split(",") if "gres" in given else []
    if int(given.get("gpu", 0)) and not _has_gpu(gres):
        gres.append(":".join(str(part) for part in ("gpu", given.get("gpu_model"), given["gpu"]) if part))
    return gres


def _has_gpu(gres: list[str]) -> bool:
    return any(entry.split(":")[0] == "gpu" for entry in gres)
