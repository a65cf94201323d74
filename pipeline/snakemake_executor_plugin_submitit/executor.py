"""Submits each Snakemake job through submitit, and follows it through SLURM's queue."""

import asyncio
import os
import pickle
import re
import shlex
import shutil
import sys
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from snakemake_interface_common.exceptions import WorkflowError
from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo
from snakemake_interface_executor_plugins.executors.remote import RemoteExecutor
from snakemake_interface_executor_plugins.jobs import JobExecutorInterface

from snakemake_executor_plugin_submitit import slurm
from snakemake_executor_plugin_submitit.node import supervise
from snakemake_executor_plugin_submitit.options import submitit_parameters
from snakemake_executor_plugin_submitit.runs import Run, cancel_abandoned_runs

if TYPE_CHECKING:
    from submitit.core.utils import JobPaths

# What sbatch says of a request that it will never accept. Any other failure may pass.
REFUSAL = re.compile(
    r"invalid|unrecognized|configuration is not available|can ?not be satisfied|more processors"
    r"|permission denied|not permitted|(QOS|Assoc)(Min|Max(?!Submit))",
    re.IGNORECASE,
)
# The SLURM_ variables that say which cluster to talk to. The rest describe an allocation.
CLUSTER_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")


@dataclass(kw_only=True)
class Submission(SubmittedJobInfo):
    external_jobid: str
    name: str
    paths: "JobPaths"
    state: str = "PENDING"


class Executor(RemoteExecutor):
    # Read by the polling thread, which starts before __post_init__.
    last_submission = 0.0

    def __post_init__(self) -> None:
        if not shutil.which("sbatch"):
            raise WorkflowError("sbatch is not on the PATH: run this on a SLURM cluster, or without --profile.")
        if "SLURM_JOB_ID" in os.environ:
            _forget_own_allocation()
        cancel_abandoned_runs()
        self.run: Run | None = None
        # Names of submissions that were given up. One that turns out to be alive is cancelled.
        self.given_up: set[str] = set()

    def get_python_executable(self) -> str:
        return shlex.quote(sys.executable)

    def run_job(self, job: JobExecutorInterface) -> None:
        self.workflow.async_run(self._record_in_advance(job))
        try:
            submission = self._submit(job)
        except slurm.SlurmError as error:
            self._fail(SubmittedJobInfo(job), f"SLURM did not accept {_describe(job)}: {error}")
            return
        self.logger.info(f"Submitted {_describe(job)} as SLURM job {submission.external_jobid}.")
        self.last_submission = time.monotonic()
        self.report_job_submission(submission)

    async def _record_in_advance(self, job: Any) -> None:
        """Only the controlling Snakemake records a job's params, and only when it sees the job end.

        Without a record, the output of a job that outlives it would ignore every later change of settings.
        """
        for member in job.jobs if job.is_group() else [job]:
            await member.check_protected_output()
            await member.remove_existing_output()
            await self.workflow.persistence.finished(member)

    def _submit(self, job: JobExecutorInterface) -> Submission:
        from submitit import SlurmExecutor
        from submitit.core.utils import FailedJobError, FailedSubmissionError

        self.run = self.run or Run()
        submitter = SlurmExecutor(self.run.folder)
        parameters = submitit_parameters(dict(job.resources.items()), job.threads, self.executor_settings)
        command = self.format_job_exec(job)
        for _ in slurm.attempts(longest_pause=60):
            name = self.run.new_job_name(job.name)
            submitter.update_parameters(job_name=name, **parameters)
            try:
                queued = submitter.submit(supervise, command, self.executor_settings.max_requeues)
                return Submission(job, external_jobid=queued.job_id, name=name, paths=queued.paths)
            except (FailedJobError, FailedSubmissionError) as error:
                # The job may be queued all the same. It cannot write: submitit hands a job its
                # command only once sbatch has answered with an id.
                self.given_up.add(name)
                reason = str(error)
            if REFUSAL.search(reason):
                break
            self.logger.warning(f"sbatch failed for {_describe(job)}; trying again.")
        raise slurm.SlurmError(reason)

    async def check_active_jobs(self, active_jobs: list[Submission]) -> AsyncIterator[Submission]:
        try:
            queue = slurm.queue() if active_jobs else {}
        except slurm.SlurmError as error:
            self.logger.warning(f"Cannot read SLURM's queue; trying again: {error}")
            for submission in active_jobs:
                yield submission
            return
        if strays := [entry.id for entry in queue.values() if entry.name in self.given_up and not entry.ended]:
            with suppress(slurm.SlurmError):  # the next round tries again
                slurm.cancel(strays)
        for submission in active_jobs:
            entry = queue.get(submission.external_jobid)
            if entry is None:
                self._finish(submission, _state_after_leaving(submission))
            elif entry.ended:
                self._finish(submission, entry.state)
            else:
                if entry.state == "PENDING" and submission.state != "PENDING":
                    self.logger.info(f"SLURM job {entry.id}, {_describe(submission.job)}, was requeued.")
                submission.state = entry.state
                yield submission

    def _finish(self, submission: Submission, state: str) -> None:
        # Without its command, a job that someone requeues from now on cannot write beside its retry.
        submission.paths.submitted_pickle.unlink(missing_ok=True)
        self.given_up.add(submission.name)
        if state == "COMPLETED":
            self.report_job_success(submission)
        else:
            self._fail(
                submission,
                f"SLURM job {submission.external_jobid}, {_describe(submission.job)}, ended as {state}. "
                f"Log: {submission.paths.stdout}",
            )

    def _fail(self, info: SubmittedJobInfo, message: str) -> None:
        self.logger.error(message)  # `--quiet rules` hides Snakemake's own account of a failed job
        self.report_job_error(info)

    async def sleep(self) -> None:
        """Polls every second after a submission, and then less and less often."""
        start = time.monotonic()
        while self.wait:
            pause = min(max(1, (start - self.last_submission) / 5), self.next_seconds_between_status_checks)
            if time.monotonic() - start >= pause:
                return
            await asyncio.sleep(0.1)

    def cancel_jobs(self, active_jobs: list[SubmittedJobInfo]) -> None:
        """Left to `shutdown`, which follows: this list lacks the jobs being submitted or polled."""

    def shutdown(self) -> None:
        super().shutdown()
        run, self.run = self.run, None
        if run:
            run.close()


def _state_after_leaving(submission: Submission) -> str:
    """SLURM forgets a job some minutes after its end."""
    with suppress(FileNotFoundError):
        outcome, _ = pickle.loads(submission.paths.result_pickle.read_bytes())
        if outcome == "success":
            return "COMPLETED"
    return slurm.recorded_state(submission.external_jobid) or f"UNKNOWN (last seen {submission.state})"


def _forget_own_allocation() -> None:
    """When Snakemake is itself a SLURM job, its memory and CPU binding must not pass to those it submits."""
    for name in list(os.environ):
        if name.startswith(("SLURM_", "SRUN_")) and name not in CLUSTER_VARIABLES:
            del os.environ[name]


def _describe(job: JobExecutorInterface) -> str:
    wildcards = [f"{name}={value}" for spec in job.get_target_spec() for name, value in spec.wildcards_dict.items()]
    return f"{job.name} ({', '.join(wildcards)})" if wildcards else job.name
