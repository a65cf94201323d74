"""Hands a job to its stage."""

from importlib import import_module
from typing import Any

from visual_depth.experiments import reuse
from visual_depth.files import remove_drafts
from visual_depth.spec.jobs import GENERATING_RULES
from visual_depth.stages.progress import report
from visual_depth.store.job import Job


def run(job: Job[Any]) -> None:
    for name in job.outputs:
        remove_drafts(job.output(name))
    job.footers  # noqa: B018 - verifies the inputs before any work is done
    if earlier := reuse.earlier_result(job):
        reuse.restore(job, earlier)
        report(job, "kept, since nothing that the model sees has changed")
    else:
        reuse.discard(job)
        stage = "generate" if job.rule in GENERATING_RULES.values() else job.rule
        import_module(f"visual_depth.stages.{stage}").run(job)
