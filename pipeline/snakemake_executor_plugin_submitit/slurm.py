"""Queries SLURM about jobs and nodes, and cancels or requeues jobs."""

import math
import os
import re
import subprocess
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

COMMAND_SECONDS = 60
PATIENCE_SECONDS = 600

# PREEMPTED is not among them: SLURM either requeues such a job or soon drops it from the queue.
FINAL_STATES = frozenset(
    {"BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "TIMEOUT"}
)


class SlurmError(Exception):
    """A SLURM command failed or did not answer."""


@dataclass(frozen=True)
class QueueEntry:
    id: str
    state: str
    partition: str
    start: str  # Expected, while it waits. Empty if unknown.
    reason: str
    name: str

    @property
    def ended(self) -> bool:
        return self.state in FINAL_STATES


@dataclass(frozen=True)
class NodeKind:
    """The most resources that one job can have on one kind of node in a partition."""

    partition: str  # The default one ends in *.
    cpus: float
    megabytes: float
    gpus: int
    minutes: float

    def is_in(self, partitions: str | None) -> bool:
        return self.partition.rstrip("*") in partitions.split(",") if partitions else self.partition.endswith("*")


def queue() -> dict[str, QueueEntry]:
    """Returns this user's jobs by id, including those that ended in the last minutes."""
    rows = _table("squeue", f"--user={os.getuid()}", "--states=all", fields="iTPSrj")
    return {row[0]: QueueEntry(*("" if field == "N/A" else field for field in row)) for row in rows}


@cache
def node_kinds() -> list[NodeKind]:
    return [
        NodeKind(partition, min(_amount(cpus), _amount(allowed)), _amount(memory), gpus_in(gres), _minutes(limit))
        for partition, cpus, allowed, memory, limit, gres in _table("sinfo", "--exact", fields="PcBmlG")
    ]


def gpus_in(gres: str) -> int:
    """Counts the GPUs in a GRES list such as `gpu:a100:4(S:0-1),scratch:10G`."""
    entries = (entry.split(":") for entry in re.sub(r"\(.*?\)", "", gres).split(","))
    return sum(int(parts[-1]) if parts[-1].isdecimal() else 1 for parts in entries if parts[0] == "gpu")


def recorded_state(job_id: str) -> str | None:
    """Returns the state of a job that has left the queue, or None if the cluster keeps no accounting."""
    with suppress(SlurmError):
        words = _call("sacct", f"--jobs={job_id}", "--allocations", "-nP", "--format=State").split()
        return words[0] if words else None
    return None


def cancel(job_ids: Iterable[str]) -> None:
    _call("scancel", *job_ids)


def requeue(job_id: str) -> None:
    _call("scontrol", "requeue", job_id)


def attempts(longest_pause: float) -> Iterator[None]:
    """Yields once for each retry: at once, and then after growing pauses until `PATIENCE_SECONDS` have passed."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    pause = 0.5
    while time.monotonic() < deadline:
        yield
        time.sleep(pause)
        pause = min(2 * pause, longest_pause)


def _amount(field: str) -> float:
    return int(field) if field.isdecimal() else math.inf  # "UNLIMITED"


def _minutes(limit: str) -> float:
    if not (parts := re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):\d+", limit)):
        return math.inf  # "infinite"
    days, hours, minutes = map(int, parts.groups("0"))
    return (24 * days + hours) * 60 + minutes


def _table(*command: str, fields: str) -> list[list[str]]:
    listing = _call(*command, "--all", "--noheader", "--format=" + "|".join(f"%{field}" for field in fields))
    rows = (line.split("|", len(fields) - 1) for line in listing.splitlines())
    return [row for row in rows if len(row) == len(fields)]


def _call(*command: str) -> str:
    # A user's SQUEUE_PARTITION and the like would hide jobs.
    env = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SINFO_", "SCANCEL_"))}
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", env=env, timeout=COMMAND_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SlurmError(f"{command[0]}: {error}") from error
    if done.returncode:
        raise SlurmError(done.stderr.strip() or f"{command[0]} exited with status {done.returncode}")
    return done.stdout
