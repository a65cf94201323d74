"""Taking over a dead run's jobs, where they do what this run would have them do."""

import hashlib
import json
import sys
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any

from snakemake_executor_plugin_submitit.runs import Run
from snakemake_executor_plugin_submitit.submission import Submission

# A login node should not read gigabytes of activations: a larger input is known by its size and time.
LARGEST_READ_BYTES = 64 * 2**20


def leave_record(submission: Submission) -> None:
    """What a later run must know to adopt this job."""
    job: Any = submission.job
    if job.is_group():
        return
    record = {"work": _work(job), "attempt": job.attempt, "parameters": submission.parameters}
    path = _record_path(submission.folder, submission.external_jobid)
    path.with_suffix(".new").write_text(json.dumps(record))
    path.with_suffix(".new").rename(path)


def remove_record(submission: Submission) -> None:
    _record_path(submission.folder, submission.external_jobid).unlink(missing_ok=True)


def adopt(run: Run, ready_jobs: Iterable[Any], parameters_of: Callable[[Any], dict[str, Any]]) -> dict[Any, Submission]:
    """The run's SLURM jobs that can stand for some of these Snakemake jobs."""
    wanted = {_work(job): job for job in ready_jobs if not job.is_group() and not job.is_local}
    adopted = {}
    for entry in run.jobs():
        path = _record_path(run.folder, entry.id)
        # A job that is completing may have been cancelled.
        if entry.state == "COMPLETING" or not path.exists():
            continue
        record = json.loads(path.read_text())
        if not (job := wanted.pop(record["work"], None)):
            continue
        first_attempt, job.attempt = job.attempt, record["attempt"]
        # Other resources are no reason to stop a job that runs, but may be the cure for one that waits.
        if entry.state == "PENDING" and parameters_of(job) != record["parameters"]:
            job.attempt = first_attempt
            continue
        adopted[job] = Submission(
            job, external_jobid=entry.id, name=entry.name, folder=run.folder, parameters=record["parameters"]
        )
    return adopted


def _record_path(folder: Path, job_id: str) -> Path:
    return folder / f"{job_id}_work.json"


def _work(job: Any) -> str:
    """A digest of all that decides a job's outputs."""
    facts = [
        [sys.executable, str(job.dag.workflow.main_snakefile)],
        [job.rule.name, job.rule.shellcmd, sorted(job.wildcards_dict.items())],
        [list(job.params.keys()), list(job.params)],
        [str(path) for path in job.output],
        [(str(path), _content(Path(path))) for path in job.input],
    ]
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def _content(path: Path) -> str:
    status = path.stat()
    if path.is_file() and status.st_size <= LARGEST_READ_BYTES:
        return _digest(path, status.st_size, status.st_mtime_ns)
    return f"{status.st_size} bytes at {status.st_mtime_ns}"


@cache
def _digest(path: Path, *_version: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
