"""Follows one run of Snakemake: its checks before the first job, its workers, and what it says.

It follows Snakemake's log events, and not `onstart` and its like. Those belong to the user: Snakemake keeps only the
last of each, and none of a module's.
"""

import atexit
import logging
import os
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from snakemake.logging import logger
from snakemake_interface_logger_plugins.common import LogEvent

from snakemake_executor_plugin_submitit import cancel_abandoned_runs
from visual_depth.errors import InputError
from visual_depth.locks import lock
from visual_depth.names import CONFIG_VARIABLE
from visual_depth.paper.stages import notices
from visual_depth.study.job import DETAIL, Job
from visual_depth.study.model import OnModel
from visual_depth.workflow import gpus, preflight
from visual_depth.workflow.jobs import Jobs, rule_of
from visual_depth.workflow.progress import OverallProgress, answers_so_far, closing_lines, wipe
from visual_depth.workflow.resources import Site
from visual_depth.workflow.sharing import record_needs
from visual_depth.workflow.status import Freshness
from visual_depth.workflow.work import SMALL_JOB, WorkLeft, keep_what_still_serves, needs_model
from visual_depth.workflow.workers import JobFailed, Task, Workers

# A job that fails has said why, and Snakemake's traceback would only lead to the rule. Its last words on a stopped run
# would follow ours, and call Ctrl-C an error.
NEVER_SHOWN = (
    r"Select jobs to|Execute \d+ jobs|Using shell|Rules claiming|Provided resources|Reasons:"
    r"|RuleException:\s*JobFailed|WorkflowError:\s*At least one job did not"
)
SHOWN_IF_VERBOSE = r"Assuming unrestricted|Building DAG|Provided cores"


@contextmanager
def readable_errors() -> Iterator[None]:
    """Ends the run with a message in place of a traceback."""
    try:
        yield
    except InputError as error:
        sys.exit(f"error: {error}")
    except JobFailed:
        sys.exit(1)


class Run:
    def __init__(self, workflow: Any, jobs: Jobs, site: Site, config_file: Path) -> None:
        self._workflow, self._jobs, self._site, self._freshness = workflow, jobs, site, Freshness(jobs)
        self._config_file = Path(os.environ.get(CONFIG_VARIABLE) or config_file)
        self._until_the_end, self._has_begun = ExitStack(), False
        self._pool: Workers | None = None
        self._pool_lock = threading.Lock()
        # The study's own jobs that are to run, by Snakemake's ids, and the ids of any that have started or finished.
        self._own: dict[int, Job] = {}
        self._started, self._finished = set[int](), set[int]()
        atexit.register(self._until_the_end.close)
        logger.addFilter(self._follow)
        for handler in (each for each in logger.handlers if each.name == "DefaultStreamHandler"):
            handler.addFilter(self._is_shown)

    def will_force(self, job: Job) -> bool:
        """Forces a job whose outputs are stale, for which Snakemake has no directive, and says whether they are."""
        if not self._workflow.is_main_process or self._workflow.dag is None:
            return True
        with readable_errors():
            if is_stale := not self._freshness.is_settled(job):
                outputs = (f"{job.root}/{path}" for path in job.outputs.values())
                self._workflow.dag.forcefiles.update(filter(os.path.exists, outputs))
        return is_stale

    def make(self, output: Any, threads: int, resources: Any, log: Any) -> None:
        """Runs a job in a lasting worker process, so that a model is loaded once for many jobs."""
        job, gpu_count = self._job_of(output), resources.get("gpu", 0)
        assert job, f"{output[0]} is no file of the study"
        task: dict[str, Any] = {"borrows": job.cores != "one", "embeds": job.embeds, "making": job.output()}
        if isinstance(job, OnModel):
            budget = resources.get("budget_mb", self._site.budget_mb(self._jobs.study.models[job.model]))
            job = job.but(budget_mb=budget, has_gpu=bool(gpu_count and gpus.visible()))
            if gpu_count or not self._site.gpus or needs_model(job):
                task |= {"model": job.model, "gpus": gpu_count if self._site.local else 0}
        task |= {"log": Path(log[0]), "usage": log.get("usage") and Path(log.usage)}
        shown = DETAIL if self._workflow.output_settings.verbose else logging.INFO
        self._workers.run(Task(job.make, threads, shown=shown, **task))

    @property
    def _workers(self) -> Workers:
        with self._pool_lock:
            if not self._pool:
                site, models = self._site, self._jobs.study.models.values()
                self._pool = Workers(site.all_cores if site.local else None, site.has_room_for(models))
                self._until_the_end.callback(self._pool.close)
            return self._pool

    def _path_of(self, output: Any) -> str | None:
        """Returns a job's first output under the results folder, or None if the job is one of the user's."""
        first, root = str(output[0]) if output else "", f"{self._jobs.root}/"
        return path if first.startswith(root) and rule_of(path := first.removeprefix(root)) else None

    def _job_of(self, output: Any) -> Job | None:
        with readable_errors():
            return self._jobs.making(path) if (path := self._path_of(output)) else None

    def _follow(self, record: Any) -> bool:
        """Acts on each of Snakemake's messages, and says whether it is worth keeping."""
        event, message = getattr(record, "event", None), str(record.msg)
        if not self._workflow.is_main_process:
            return not re.match(NEVER_SHOWN, message)
        if event == LogEvent.RUN_INFO and not self._has_begun:  # The table of jobs, which a dry run repeats at its end.
            self._has_begun, record.is_first_table = True, True
            self._begin()
        elif event == LogEvent.JOB_INFO:
            self._started.add(record.jobid)
            if (job := self._own.get(record.jobid)) and not self._freshness.is_settled(job):
                record.reason = self._freshness.why_outdated(next(iter(job.outputs.values())))
        elif event == LogEvent.JOB_FINISHED:
            self._finished.add(record.job_id)
        elif message.startswith("Nothing to be done"):
            self._record_needs()
            record.msg = "\n".join([message, *self._answer()])
        elif message.startswith("Elapsed time"):
            self._end()
        return not re.match(NEVER_SHOWN, message)

    def _is_shown(self, record: Any) -> bool:
        """Says whether a message reaches the terminal, where one progress bar stands for the study's own jobs."""
        event, dry = getattr(record, "event", None), self._workflow.dryrun
        if not self._workflow.output_settings.verbose:
            is_of_a_job = event in (LogEvent.JOB_INFO, LogEvent.JOB_ERROR)
            is_own = is_of_a_job and (record.jobid in self._own or record.rule_name == "all")
            if (is_own and not dry) or hasattr(record, "is_first_table") or re.match(SHOWN_IF_VERBOSE, str(record.msg)):
                return False
        if event in (LogEvent.PROGRESS, LogEvent.JOB_FINISHED):
            return False
        wipe()
        return True

    def _begin(self) -> None:
        """Checks the run and locks its folder, before Snakemake deletes the first output that it will remake."""
        to_run = list(self._workflow.dag.needrun_jobs())
        self._own = {each.jobid: job for each in to_run if (job := self._job_of(each.output))}
        with readable_errors():
            for each in (each for each in to_run if each.jobid in self._own):
                _check_settings(each, self._own[each.jobid])
            if self._workflow.dryrun:
                return
            preflight.before_running(self._jobs, list(self._own.values()), self._workers)
            self._until_the_end.enter_context(lock(self._jobs.root))
            cancel_abandoned_runs()
            self._record_needs()
            keep_what_still_serves(list(self._own.values()), self._freshness)
        print(*notices(self._jobs.study), sep="\n", file=sys.stderr)
        self._until_the_end.enter_context(self._progress_bar([each for each in to_run if each.output]))

    def _progress_bar(self, to_run: list[Any]) -> OverallProgress:
        left, own = WorkLeft(self._jobs, self._jobs.root), self._own
        logs = {each.jobid: Path(each.log[0] if each.jobid in own else f"{each.output[0]}.log") for each in to_run}
        work = {log: left.size_of(own[job]) if job in own else SMALL_JOB for job, log in logs.items()}

        def state() -> tuple[list[Path], list[Path]]:
            running = own.keys() & self._started.copy() - self._finished
            return [logs[job] for job in logs if job in self._finished], [logs[job] for job in running]

        return OverallProgress(work, state)

    def _end(self) -> None:
        self._until_the_end.close()
        if self._workflow.dryrun:
            return
        if unfinished := [job for id, job in self._own.items() if id not in self._finished]:
            kept = f"Finished files and replies are kept in {self._jobs.root}. The same command goes on from there."
            print(*answers_so_far(self._jobs.root, unfinished), kept, sep="\n", file=sys.stderr)
        else:
            print(*self._answer(), sep="\n", file=sys.stderr)

    def _answer(self) -> list[str]:
        current = {path for job in self._workflow.dag.jobs for each in job.output if (path := self._path_of([each]))}
        return ["", *closing_lines(self._jobs.root, current)]

    def _record_needs(self) -> None:
        if not self._workflow.dryrun:
            with suppress(OSError):  # Nothing can clean a folder that is only read.
                record_needs(self._jobs, self._config_file)


def _check_settings(planned: Any, job: Job) -> None:
    """Refuses a rule whose `params` or inputs were replaced, since its job would ignore that."""
    needed = {f"{job.root}/{path}" for path in job.all_inputs}
    if list(planned.params) != [job.signature] or not needed <= set(planned.input) or not planned.log:
        raise InputError(
            f"rule {planned.rule.name}: its inputs and params follow from the config, so change them there, where "
            "`plan`, `audit` and `clean` see them too. `use rule ... with` can change its threads, resources, "
            "priority and log"
        )
