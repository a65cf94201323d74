"""Explains why a job waits, whether it can ever start, and what the user can change."""

import re
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from snakemake_executor_plugin_submitit import slurm
from snakemake_executor_plugin_submitit.submission import Submission

CPUS = "fewer CPUs, with --max-threads (or `cpus_per_task`, where the profile sets it)"
MEMORY = "less `mem_mb`, as with --resources mem_mb=MEGABYTES"
TIME = "a shorter `runtime`, as with --resources runtime=MINUTES"
GPUS = "fewer GPUs (`gpu` or `gres`), or name a partition that has them with --submitit-gpu-partition"

# SLURM's reasons that no other job's end can lift, and what to ask for. The first match counts.
# Limits per user, account or group are left out: they pass as jobs end.
HOPELESS = {
    r"PartitionTimeLimit|MaxWallDurationPerJob|Max\w+MinutesPerJob": TIME,
    r"MaxMemPerLimit|MaxMem(ory)?Per(Job|Node)": MEMORY,
    r"MaxCpuPer(Job|Node)": CPUS,
    r"MaxGRESPer(Job|Node)": GPUS,
    r"QOSMinGRES": "a `slurm_partition` or `qos` that takes jobs with this few GPUs",
    r"QOSMin|(QOS|Assoc)Max\w+Per(Job|Node)|InvalidQOS|QOSNotAllowed|QOS.not.permitted": "another `qos`",
    r"InvalidAccount|AccountNotAllowed|account.not.permitted": "another `slurm_account`",
    r"PartitionNodeLimit": "a `slurm_partition` that takes jobs of one node",
    r"PartitionConfig|BadConstraints": "another `slurm_partition` or `constraint`, or fewer CPUs, `mem_mb` or `gpu`",
    r"DependencyNeverSatisfied": "no such dependency in `slurm_extra`",
}


def why_hopeless(submission: Submission, entry: slurm.QueueEntry, patience_seconds: int) -> str | None:
    """Returns why a job can never start, or None. A reason must persist to count, as SLURM's first can be wrong."""
    remedy = next((remedy for reason, remedy in HOPELESS.items() if re.search(reason, entry.reason)), None)
    if entry.state != "PENDING" or not remedy or time.monotonic() - submission.reason_since < patience_seconds:
        return None
    excess = too_large(submission.parameters, entry.partition)
    if not excess and "," in entry.partition:
        return None  # Of several partitions, the reason may hold for only one.
    return f"{submission}, can never start in partition {entry.partition} ({entry.reason}). " + (
        excess or f"It asks for {_request(submission.parameters)}. Ask for {remedy}."
    )


def too_large(parameters: Mapping[str, Any], partitions: str | None) -> str:
    """Describes what a job asks for that no node of these partitions has.

    The text is empty if there is nothing, or if SLURM does not tell.
    """
    nodes = []
    with suppress(slurm.SlurmError):
        nodes = [kind for kind in slurm.node_kinds() if kind.is_in(partitions) and kind.cpus]
    if not nodes:
        return ""
    asked = _amounts(parameters)
    offered = {
        "CPUs": (max(kind.cpus for kind in nodes), CPUS),
        "MB": (max(kind.megabytes for kind in nodes), MEMORY),
        "GPUs": (max(kind.gpus for kind in nodes), GPUS),
        "minutes": (max(kind.minutes for kind in nodes), TIME),
    }
    return " ".join(
        f"It asks for {asked[unit]} {unit}, and the most on offer is {most:.0f}. Ask for {remedy}."
        for unit, (most, remedy) in offered.items()
        if asked[unit] > most
    )


def long_waits(submissions: list[Submission], queue: Mapping[str, slurm.QueueEntry], seconds: int) -> str | None:
    """Returns one line about the jobs that have waited for at least `seconds`, or None if there are none."""
    now = time.monotonic()
    waiting = [each for each in submissions if each.state == "PENDING" and now - each.state_since >= seconds]
    if not waiting:
        return None
    reasons = ", ".join(f"{count} for {reason}" for reason, count in Counter(s.reason for s in waiting).most_common())
    longest = min(waiting, key=lambda each: each.state_since)
    start = queue[longest.external_jobid].start
    return (
        f"Still queued: {reasons}. {longest}, has waited {(now - longest.state_since) / 60:.0f} minutes "
        f"for {_request(longest.parameters)}" + (f"; SLURM expects it to start at {start}." if start else ".")
    )


def _amounts(parameters: Mapping[str, Any]) -> dict[str, int]:
    cpus = parameters["cpus_per_task"]
    memory = {name: int(value.removesuffix("M")) for name, value in parameters["additional_parameters"].items()}
    return {
        "CPUs": cpus,
        "MB": memory.get("mem", cpus * memory.get("mem_per_cpu", 0)),
        "GPUs": slurm.gpus_in(parameters["gres"] or ""),
        "minutes": parameters["time"],
    }


def _request(parameters: Mapping[str, Any]) -> str:
    return ", ".join(f"{amount} {unit}" for unit, amount in _amounts(parameters).items() if amount)
