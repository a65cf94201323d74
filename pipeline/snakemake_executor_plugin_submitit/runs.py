"""Tracks which SLURM jobs belong to which run of Snakemake, also after that run has died.

A run's id is part of its jobs' names. Its marker file exists while it may have jobs, and the Snakemake that is
responsible for them holds its lock: a marker without a held lock belongs to an abandoned run.
"""

import itertools
import secrets
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Self

from filelock import BaseFileLock
from snakemake.logging import logger
from snakemake_interface_common.exceptions import WorkflowError

from snakemake_executor_plugin_submitit import slurm
from visual_depth.locks import acquired

RUNS = Path(".snakemake/submitit")
MARKER, LOCK = "active", "lock"


class Run:
    def __init__(self, folder: Path, lock: BaseFileLock) -> None:
        self.folder = folder
        self._lock = lock
        self._numbers = itertools.count(1)

    @classmethod
    def begin(cls) -> Self:
        folder = RUNS.absolute() / secrets.token_hex(4)
        folder.mkdir(parents=True)
        lock = acquired(folder / LOCK)  # Before the marker, so that a run starting beside it never takes it over.
        assert lock
        (folder / MARKER).touch()
        return cls(folder, lock)

    @classmethod
    def abandoned(cls) -> Iterator[Self]:
        """Yields the runs that a dead Snakemake left in this folder.

        This process is responsible for them from now on.
        """
        for path in RUNS.absolute().glob(f"*/{MARKER}"):
            if (lock := acquired(path.with_name(LOCK))) and path.exists():  # Its run may just have ended.
                yield cls(path.parent, lock)

    def new_job_name(self, rule: str) -> str:
        return f"{rule}.{self.folder.name}.{next(self._numbers)}"

    def jobs(self) -> list[slurm.QueueEntry]:
        """Returns the run's jobs that are queued or running."""
        for _ in slurm.attempts(longest_pause=10):
            try:
                return self._jobs_now()
            except slurm.SlurmError as error:
                logger.warning(f"Cannot list the jobs of run {self.folder.name} yet: {error}")
        raise self._unknown_state_error()

    def cancel(self, sparing: Collection[str] = ()) -> None:
        """Cancels the run's jobs, except those in `sparing`, and waits until they have saved and left their nodes."""
        cancelled: set[str] = set()
        for _ in slurm.attempts(longest_pause=10):
            try:
                left = {job.id for job in self._jobs_now() if job.id not in sparing}
                if not left:
                    return
                if not left <= cancelled:
                    logger.warning(f"Cancelling SLURM jobs {', '.join(sorted(left))} of run {self.folder.name}.")
                slurm.cancel(left)
                cancelled |= left
            except slurm.SlurmError as error:
                logger.warning(f"Cannot end the jobs of run {self.folder.name} yet: {error}")
        raise self._unknown_state_error()

    def close(self) -> None:
        try:
            self.cancel()
            (self.folder / MARKER).unlink(missing_ok=True)
        finally:
            self._lock.release()

    def _jobs_now(self) -> list[slurm.QueueEntry]:
        own = (job for job in slurm.queue().values() if f".{self.folder.name}." in job.name)
        return [job for job in own if not job.ended and job.state != "PREEMPTED"]

    def _unknown_state_error(self) -> WorkflowError:
        return WorkflowError(
            f"SLURM jobs with {self.folder.name} in their names may still be writing. "
            f"If you know that they have ended, delete {self.folder / MARKER}."
        )


def cancel_abandoned_runs() -> None:
    """Ends the jobs that a dead Snakemake left and that nobody adopted. Calls no SLURM command if there was none."""
    for run in Run.abandoned():
        run.close()
