"""Submits each Snakemake job through submitit, and follows it through SLURM's queue."""

import asyncio
import os
import re
import shlex
import shutil
import sys
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

import yaml
from snakemake_interface_common.exceptions import WorkflowError
from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo
from snakemake_interface_executor_plugins.executors.remote import RemoteExecutor
from snakemake_interface_executor_plugins.jobs import JobExecutorInterface

from snakemake_executor_plugin_submitit import slurm, waiting
from snakemake_executor_plugin_submitit.node import supervise
from snakemake_executor_plugin_submitit.options import ignored_resources, submitit_parameters
from snakemake_executor_plugin_submitit.runs import Run
from snakemake_executor_plugin_submitit.submission import Submission, adopt, describe, leave_record, remove_record

# What sbatch says of a request that it will never accept. Any other failure may be temporary.
REFUSAL = re.compile(
    r"invalid|unrecognized|configuration is not available|can ?not be satisfied|more processors"
    r"|permission denied|not permitted|(QOS|Assoc)(Min|Max(?!Submit))",
    re.IGNORECASE,
)
# The SLURM_ variables that say which cluster to talk to. The rest describe an allocation.
CLUSTER_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
CONFIG = "config.yaml"


class Executor(RemoteExecutor):
    def __post_init__(self) -> None:
        if not shutil.which("sbatch"):
            raise WorkflowError("sbatch is not on the PATH: run this on a SLURM cluster, or without --profile.")
        remote = (job for job in self.dag.needrun_jobs() if not job.is_local)
        if ignored := {line for job in remote for line in ignored_resources(dict(job.resources.items()))}:
            raise WorkflowError("\n".join(sorted(ignored)))
        if "SLURM_JOB_ID" in os.environ:
            _forget_own_allocation()
        # Names of submissions that were given up. One that turns out to be alive is cancelled.
        self.given_up: set[str] = set()
        self.next_sbatch = self.next_report = 0.0
        self.ending = False
        # The runs whose jobs end with this one: those that it took over, and its own.
        self.runs: list[Run] = []
        self.adopted: dict[JobExecutorInterface, Submission] = {}
        for run in Run.abandoned():
            self._take_over(run)

    def _take_over(self, run: Run) -> None:
        adopted = adopt(run, self.dag.ready_jobs - self.adopted.keys(), self._parameters)
        if not adopted:
            run.close()
            return
        run.cancel(sparing={submission.external_jobid for submission in adopted.values()})
        self.runs.append(run)
        self.adopted |= adopted
        for job in adopted:  # They are in the queue already, so they must be the first to count against --jobs.
            self.dag._priority[job] = job.HIGHEST_PRIORITY

    @cached_property
    def own_run(self) -> Run:
        self.runs.append(run := Run.begin())
        # A job reads the config when it starts, which may be after an edit, or in the run that adopts it.
        (run.folder / CONFIG).write_text(yaml.safe_dump(_plain(self.workflow.config), sort_keys=False))
        return run

    def additional_general_args(self) -> str:
        return shlex.join(["--configfiles", str(self.own_run.folder / CONFIG)])

    def get_python_executable(self) -> str:
        return shlex.quote(sys.executable)

    def run_job(self, job: JobExecutorInterface) -> None:
        if self.ending:
            return
        if submission := self.adopted.pop(job, None):
            self.logger.info(f"Adopted {describe(job)} as SLURM job {submission.external_jobid}.")
            self.report_job_submission(submission)
            return
        try:
            submission = self._submit(job)
        except slurm.SlurmError as error:
            self._fail(SubmittedJobInfo(job), f"SLURM did not accept {describe(job)}: {error}")
            return
        leave_record(submission)
        self.logger.info(f"Submitted {describe(job)} as SLURM job {submission.external_jobid}.")
        self.report_job_submission(submission)

    def _parameters(self, job: JobExecutorInterface) -> dict[str, Any]:
        return submitit_parameters(dict(job.resources.items()), job.threads, self.executor_settings)

    def _submit(self, job: JobExecutorInterface) -> Submission:
        from submitit import SlurmExecutor
        from submitit.core.utils import FailedJobError, FailedSubmissionError

        folder, parameters = self.own_run.folder, self._parameters(job)
        submitter = SlurmExecutor(folder)
        command = self.format_job_exec(job)
        for _ in slurm.attempts(longest_pause=60):
            name = self.own_run.new_job_name(job.name)
            submitter.update_parameters(job_name=name, **parameters)
            try:
                with self._rate_limited():
                    queued = submitter.submit(supervise, command, self.executor_settings.max_requeues)
                return Submission(job, external_jobid=queued.job_id, name=name, folder=folder, parameters=parameters)
            except (FailedJobError, FailedSubmissionError) as error:
                # The job may be queued all the same. It cannot write: submitit hands a job its
                # command only once sbatch has answered with an id.
                self.given_up.add(name)
                reason = str(error)
            if REFUSAL.search(reason):
                raise slurm.SlurmError(f"{reason}\n{waiting.too_large(parameters, parameters['partition'])}".strip())
            self.logger.warning(f"sbatch failed for {describe(job)}; trying again.")
        raise slurm.SlurmError(reason)

    @contextmanager
    def _rate_limited(self) -> Iterator[None]:
        """Limits the rate of sbatch calls. The pause starts when sbatch has answered, so a slow SLURM gets it too."""
        time.sleep(max(0, self.next_sbatch - time.monotonic()))
        try:
            yield
        finally:
            if rate := self.executor_settings.submissions_per_minute:
                self.next_sbatch = time.monotonic() + 60 / rate

    async def check_active_jobs(self, active_jobs: list[Submission]) -> AsyncIterator[Submission]:
        for submission in self._poll(active_jobs) if active_jobs else []:
            yield submission

    def _poll(self, submissions: list[Submission]) -> list[Submission]:
        """Reports the jobs that have ended, and returns the others."""
        try:
            queue = slurm.queue()
        except slurm.SlurmError as error:
            self.logger.warning(f"Cannot read SLURM's queue; trying again: {error}")
            return submissions
        if strays := [entry.id for entry in queue.values() if entry.name in self.given_up and not entry.ended]:
            with suppress(slurm.SlurmError):  # the next round tries again
                slurm.cancel(strays)
        active = [each for each in submissions if self._follow(each, queue.get(each.external_jobid))]
        interval = self.executor_settings.report_seconds
        if time.monotonic() >= self.next_report and (report := waiting.long_waits(active, queue, interval)):
            self.logger.warning(report)
            self.next_report = time.monotonic() + interval
        return active

    def _follow(self, submission: Submission, entry: slurm.QueueEntry | None) -> bool:
        """Handles a job's latest queue entry, and says whether the job must still be waited for."""
        if entry is None or entry.ended:
            self._finish(submission, entry.state if entry else submission.state_after_leaving())
            return False
        if entry.state == "PENDING" and submission.state != "PENDING":
            self.logger.info(f"{submission}, was requeued.")
        submission.observe(entry)
        if hopeless := waiting.why_hopeless(submission, entry, self.executor_settings.hopeless_seconds):
            self._abandon(submission, hopeless)
        return not hopeless

    def _abandon(self, submission: Submission, message: str) -> None:
        if submission.job.attempt > 1:  # Only its grown memory is at fault, so the other jobs go on.
            self._disown(submission)
            with suppress(slurm.SlurmError):
                slurm.cancel([submission.external_jobid])
            self._fail(submission, message)
        elif not self.ending:
            self.ending = True
            self.workflow.scheduler.executor_error_callback(WorkflowError(message))

    def _finish(self, submission: Submission, state: str) -> None:
        self._disown(submission)
        if state == "COMPLETED":
            self.report_job_success(submission)
        else:
            self._fail(submission, f"{submission}, ended as {state}. Log: {submission.paths.stdout}")

    def _disown(self, submission: Submission) -> None:
        remove_record(submission)
        # Without its command, a job that someone requeues from now on cannot write beside its retry.
        submission.paths.submitted_pickle.unlink(missing_ok=True)
        self.given_up.add(submission.name)

    def _fail(self, info: SubmittedJobInfo, message: str) -> None:
        self.logger.error(message)  # `--quiet rules` hides Snakemake's own account of a failed job
        self.report_job_error(info)

    async def sleep(self) -> None:
        """Pauses between polls. Unlike Snakemake's own pause, it stops as soon as the run ends."""
        end = time.monotonic() + self.next_seconds_between_status_checks
        while self.wait and time.monotonic() < end:
            await asyncio.sleep(0.1)

    def cancel_jobs(self, active_jobs: list[SubmittedJobInfo]) -> None:
        """Does nothing, since this list lacks the jobs being submitted or polled.

        `shutdown` follows and cancels all.
        """

    def shutdown(self) -> None:
        super().shutdown()
        while self.runs:
            self.runs.pop().close()


def _plain(value: Any) -> Any:
    """Converts the ordered dictionaries that Snakemake reads JSON into, which YAML's safe writer refuses."""
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    return [_plain(each) for each in value] if isinstance(value, list) else value


def _forget_own_allocation() -> None:
    """Unsets the variables of Snakemake's own SLURM job, so that jobs do not inherit its memory and CPU binding."""
    for name in list(os.environ):
        if name.startswith(("SLURM_", "SRUN_")) and name not in CLUSTER_VARIABLES:
            del os.environ[name]
