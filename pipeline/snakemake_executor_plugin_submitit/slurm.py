"""Asking SLURM about jobs, and telling it to end or requeue them."""

import os
import subprocess
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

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
    name: str

    @property
    def ended(self) -> bool:
        return self.state in FINAL_STATES


def queue() -> dict[str, QueueEntry]:
    """This user's jobs by id, with those that ended in the last minutes."""
    listing = _call("squeue", f"--user={os.getuid()}", "--all", "--states=all", "--noheader", "--format=%i|%T|%j")
    entries = (QueueEntry(*line.split("|", 2)) for line in listing.splitlines() if line.count("|") >= 2)
    return {entry.id: entry for entry in entries}


def recorded_state(job_id: str) -> str | None:
    """The state of a job that has left the queue, where the cluster keeps accounts."""
    with suppress(SlurmError):
        words = _call("sacct", f"--jobs={job_id}", "--allocations", "-nP", "--format=State").split()
        return words[0] if words else None
    return None


def cancel(job_ids: Iterable[str]) -> None:
    _call("scancel", *job_ids)


def requeue(job_id: str) -> None:
    _call("scontrol", "requeue", job_id)


def attempts(longest_pause: float) -> Iterator[None]:
    """Yields at once, then after growing pauses, for as long as a busy SLURM deserves."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    pause = 0.5
    while time.monotonic() < deadline:
        yield
        time.sleep(pause)
        pause = min(2 * pause, longest_pause)


def _call(*command: str) -> str:
    # A user's SQUEUE_PARTITION and the like would hide jobs.
    env = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SCANCEL_"))}
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", env=env, timeout=COMMAND_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SlurmError(f"{command[0]}: {error}") from error
    if done.returncode:
        raise SlurmError(done.stderr.strip() or f"{command[0]} exited with status {done.returncode}")
    return done.stdout
