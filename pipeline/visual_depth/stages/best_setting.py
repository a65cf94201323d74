"""Writes the best settings among all methods."""

from collections import defaultdict

import polars as pl

from visual_depth.spec.jobs import Recommending
from visual_depth.stages.subsets import subsets_of
from visual_depth.store.job import Job
from visual_depth.verdicts.settings_tried import best_rows

BUSY = " The machine was busy during the timing, so noise may have decided between settings: delete {} and run again."


def run(job: Job[Recommending]) -> None:
    subsets, costs = subsets_of(job), job.read("costs", "method_costs")
    scores = subsets.weigh(job.scan("scores", "scores")).with_columns(stage=pl.lit("methods"))
    rows = best_rows(scores, costs, job.settings, subsets.unknown, job.settings.seed)
    doubts = _doubts(job)
    for row in rows:
        row["note"] += doubts[row["model"], row["dataset"]]
    job.write(job.output(), "best_setting", [rows])


def _doubts(job: Job[Recommending]) -> dict[tuple[str, str], str]:
    """For each model and dataset, what its scoring and timing warned of. The note is shown wherever the answer is."""
    doubts: dict[tuple[str, str], str] = defaultdict(str)
    for path in job.paths("scores"):
        for warning in job.footers[path].provenance.get("warnings", []):
            doubts[path.parent.name, path.stem] += f" Doubt these scores: {warning}."
    for path in job.paths("costs"):
        if job.footers[path].provenance.get("warnings"):
            doubts[path.parent.name, path.stem] += BUSY.format(path.relative_to(job.root))
    return doubts
