"""Which SLURM jobs belong to which run of Snakemake, also after that run has died.

A run's id is part of its jobs' names. Its marker file exists while it may have jobs, and is locked while
its Snakemake lives: a marker that is not locked belongs to an abandoned run.
"""

import fcntl
import itertools
import secrets
from pathlib import Path

from snakemake.logging import logger
from snakemake_interface_common.exceptions import WorkflowError

from snakemake_executor_plugin_submitit import slurm

RUNS = Path(".snakemake/submitit")
MARKER = "active"


class Run:
    def __init__(self) -> None:
        self.folder = RUNS.absolute() / secrets.token_hex(4)
        self.folder.mkdir(parents=True)
        self._numbers = itertools.count(1)
        # Locked before it gets its name, so that a run starting beside it never sees it unlocked.
        draft = self.folder / f"{MARKER}.new"
        self._marker = draft.open("w")
        fcntl.flock(self._marker, fcntl.LOCK_EX)
        draft.rename(self.folder / MARKER)

    def new_job_name(self, rule: str) -> str:
        return f"{rule}.{self.folder.name}.{next(self._numbers)}"

    def close(self) -> None:
        with self._marker:
            _end_run(self.folder)


def cancel_abandoned_runs() -> None:
    """Ends the jobs that a dead Snakemake left in this folder. Calls no SLURM command if there was none."""
    for path in RUNS.glob(f"*/{MARKER}"):
        try:
            with path.open("r+") as marker:
                fcntl.flock(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _end_run(path.parent)
        except (BlockingIOError, FileNotFoundError):
            continue  # that run is alive, or has just ended


def _end_run(folder: Path) -> None:
    """Cancels a run's jobs, and returns when they have saved and left their nodes."""
    cancelled: set[str] = set()
    for _ in slurm.attempts(longest_pause=2):
        try:
            left = {
                job.id
                for job in slurm.queue().values()
                if f".{folder.name}." in job.name and not job.ended and job.state != "PREEMPTED"
            }
            if not left:
                (folder / MARKER).unlink(missing_ok=True)
                return
            if not left <= cancelled:
                logger.warning(f"Cancelling SLURM jobs {', '.join(sorted(left))} of run {folder.name}.")
            slurm.cancel(left)
            cancelled |= left
        except slurm.SlurmError as error:
            logger.warning(f"Cannot end the jobs of run {folder.name} yet: {error}")
    raise WorkflowError(
        f"SLURM jobs with {folder.name} in their names may still be writing. "
        f"If you know that they have ended, delete {folder / MARKER}."
    )
