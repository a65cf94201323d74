"""Translates a job's Snakemake resources, named as for the official SLURM executor, into submitit's parameters."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from snakemake_interface_common.exceptions import WorkflowError
from snakemake_interface_executor_plugins.settings import ExecutorSettingsBase

from snakemake_executor_plugin_submitit import slurm

DEFAULT_MINUTES = 60

ONE_TASK = "every job is one task on one node"
ONE_CLUSTER = "set SLURM_CLUSTERS in the environment instead"
# A resource's name, by another that profiles have for it.
ALIASES = {"partition": "slurm_partition", "account": "slurm_account", "qos": "slurm_qos"}
# What the official executor (2.8.0) reads and we do not. Then older names for what the rules ask for themselves,
# where we could not tell which of the two values is meant.
REFUSED = {
    **dict.fromkeys(("nodes", "tasks", "ntasks", "tasks_per_node", "tasks_per_gpu", "mpi"), ONE_TASK),
    **dict.fromkeys(("cluster", "clusters", "slurm_cluster"), ONE_CLUSTER),
    **dict.fromkeys(("time", "time_min", "walltime", "slurm_time"), "call it `runtime`, and give it in minutes"),
    **dict.fromkeys(("gpus", "ngpus", "gpus_per_node", "nvidia_gpu", "slurm_gpus"), "call it `gpu`"),
    "gpu_type": "call it `gpu_model`",
    "queue": "call it `slurm_partition`",
    "slurm_constraint": "call it `constraint`",
}
SLURM_NAMES = (*ALIASES.values(), "slurm_extra")


@dataclass
class ExecutorSettings(ExecutorSettingsBase):
    partition: str | None = field(
        default=None, metadata={"help": "Partition for jobs without a slurm_partition resource.", "type": str}
    )
    gpu_partition: str | None = field(
        default=None, metadata={"help": "Partition for GPU jobs without a slurm_partition resource.", "type": str}
    )
    warning_seconds: int = field(default=90, metadata={"help": "How long before its time limit a job is told to save."})
    max_requeues: int = field(default=20, metadata={"help": "How often a job may requeue itself."})
    submissions_per_minute: int = field(default=60, metadata={"help": "The most calls of sbatch; 0 for no limit."})
    hopeless_seconds: int = field(
        default=60, metadata={"help": "How long SLURM must say that a job can never start before the run ends."}
    )
    report_seconds: int = field(default=600, metadata={"help": "How often jobs that still wait are reported."})


def submitit_parameters(resources: Mapping[str, Any], threads: int, settings: ExecutorSettings) -> dict[str, Any]:
    if ignored := ignored_resources(resources):
        raise WorkflowError("\n".join(ignored))
    given = {ALIASES.get(name, name): value for name, value in _given(resources).items()}
    gres = _generic_resources(given)
    partition = (settings.gpu_partition if _has_gpu(gres) else None) or settings.partition
    for_gpus = int(given.get("cpus_per_gpu", 0)) * slurm.gpus_in(",".join(gres))
    cpus = for_gpus or int(given.get("cpus_per_task", 0)) or max(1, threads)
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


def ignored_resources(resources: Mapping[str, Any]) -> list[str]:
    """Returns a message, with the fix, for each resource that was meant for SLURM and would not reach it.

    A job that has one is refused.
    """
    given = _given(resources)
    unknown = [name for name in given if name.startswith("slurm_") and name not in SLURM_NAMES]
    advice = dict.fromkeys(unknown, "pass it to sbatch in `slurm_extra`")
    advice |= {name: why for name, why in REFUSED.items() if name in given and (why, given[name]) != (ONE_TASK, 1)}
    for alias, name in ALIASES.items():
        if alias in given and given.get(name, given[alias]) != given[alias]:
            advice[alias] = f"`{name}` is {given[name]}; use that name for both"
    for name in ("cpus_per_task", "cpus_per_gpu"):
        if int(given.get(name, 0)) < 0:
            advice[name] = "a job always states its CPUs, so remove it"
    gres = _generic_resources(given)
    if "gpu_model" in given and _has_gpu(gres) and not any(f"gpu:{given['gpu_model']}" in entry for entry in gres):
        advice["gpu_model"] = f"`gres` names the GPUs; write the model there, as gpu:{given['gpu_model']}:1"
    return [f"The resource `{name}={given[name]}` cannot be honoured: {why}." for name, why in advice.items()]


def _given(resources: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in resources.items() if value not in (None, "")}


def _generic_resources(given: Mapping[str, Any]) -> list[str]:
    gres = given["gres"].split(",") if "gres" in given else []
    if int(given.get("gpu", 0)) and not _has_gpu(gres):
        gres.append(":".join(str(part) for part in ("gpu", given.get("gpu_model"), given["gpu"]) if part))
    return gres


def _has_gpu(gres: list[str]) -> bool:
    return any(entry.split(":")[0] == "gpu" for entry in gres)
