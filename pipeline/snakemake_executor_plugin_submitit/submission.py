"""A Snakemake job that is in SLURM's queue."""

import pickle
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo
from snakemake_interface_executor_plugins.jobs import JobExecutorInterface

from snakemake_executor_plugin_submitit import slurm

if TYPE_CHECKING:
    from submitit.core.utils import JobPaths


@dataclass(kw_only=True)
class Submission(SubmittedJobInfo):
    external_jobid: str
    name: str
    folder: Path
    parameters: dict[str, Any]
    state: str = "PENDING"
    state_since: float = field(default_factory=time.monotonic)
    reason: str = ""
    reason_since: float = field(default_factory=time.monotonic)

    def __str__(self) -> str:
        return f"SLURM job {self.external_jobid}, {describe(self.job)}"

    @property
    def paths(self) -> "JobPaths":
        from submitit.core.utils import JobPaths

        return JobPaths(self.folder, self.external_jobid)

    def observe(self, entry: slurm.QueueEntry) -> None:
        if entry.state != self.state:
            self.state, self.state_since = entry.state, time.monotonic()
        if entry.reason != self.reason:
            self.reason, self.reason_since = entry.reason, time.monotonic()

    def state_after_leaving(self) -> str:
        """SLURM forgets a job some minutes after its end."""
        with suppress(FileNotFoundError):
            outcome, _ = pickle.loads(self.paths.result_pickle.read_bytes())
            if outcome == "success":
                return "COMPLETED"
        return slurm.recorded_state(self.external_jobid) or f"UNKNOWN (last seen {self.state})"


def describe(job: JobExecutorInterface) -> str:
    wildcards = [f"{name}={value}" for spec in job.get_target_spec() for name, value in spec.wildcards_dict.items()]
    return f"{job.name} ({', '.join(wildcards)})" if wildcards else job.name
