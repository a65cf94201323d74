"""Writes the best settings among all methods."""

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
    for path in job.paths("costs"):
        if job.footers[path].provenance.get("warnings"):
            for row in rows:
                if (row["model"], row["dataset"]) == (path.parent.name, path.stem):
                    row["note"] += BUSY.format(path.relative_to(job.root))
    job.write(job.output(), "best_setting", [rows])
