"""What a run says: one progress bar in place of the scheduler's count of steps, and at the end its answer."""

import re
from pathlib import Path

from visual_depth.workflow.progress import OverallProgress, answers_so_far, closing_lines, wipe
from visual_depth.workflow.work import WorkLeft


def worth_saying(record):
    message = str(record.msg)
    # Snakemake skips `onsuccess` when no job has to run.
    if message.startswith("Nothing to be done") and workflow.is_main_process:
        record_own_needs()
        record.msg = "\n".join([message, *the_answer()])
    # A job that fails has said why, and Snakemake's traceback would only lead to the rule.
    unwanted = r"Select jobs to|Execute \d+ jobs|Using shell|Rules claiming|Provided resources|RuleException:\s*JobFailed"
    if not (workflow.dryrun or workflow.output_settings.verbose):
        unwanted += "|Assuming unrestricted|Building DAG|Provided cores|Job stats"
    return not re.match(unwanted, message)


def the_answer():
    current = {path.removeprefix(at("")) for job in workflow.dag.jobs for path in job.output}
    return ["", *closing_lines(jobs.root, current)]


def what_is_kept():
    run = (job_of(job.output[0]) for job in workflow.dag.needrun_jobs() if job.output)
    kept = f"Finished files and replies are kept in {jobs.root}. The same command goes on from there."
    return [*answers_so_far(jobs.root, run), kept]


logger.addFilter(worth_saying)


def progress_bar():
    def around_the_bar(record):
        if getattr(record, "event", None) in ("progress", "job_finished"):
            return False
        wipe()
        return True

    logs = {job: Path(job.log[0]) for job in workflow.dag.needrun_jobs() if job.output and job.log}

    def state():
        running = workflow.scheduler.running.copy()
        return [logs[job] for job in logs if workflow.dag.finished(job)], [logs[job] for job in logs if job in running]

    for handler in logger.handlers:
        if handler.name == "DefaultStreamHandler":
            handler.addFilter(around_the_bar)
    left = WorkLeft(jobs, jobs.root)
    return OverallProgress({log: left.size_of(job_of(job.output[0])) for job, log in logs.items()}, state)
