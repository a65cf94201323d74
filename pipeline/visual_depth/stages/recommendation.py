"""Writes the recommended cuts."""

import polars as pl

from visual_depth.spec.jobs import Recommending
from visual_depth.stages.subsets import subsets_of
from visual_depth.store.job import Job
from visual_depth.verdicts.recommendation import recommend


def run(job: Job[Recommending]) -> None:
    subsets = subsets_of(job)
    scores = pl.concat(
        subsets.weigh(job.scan(stage, "scores")).with_columns(stage=pl.lit(stage))
        for stage in ("truncation", "recovery")
    )
    rows = recommend(
        scores,
        job.read("costs", "cost"),
        job.read("stabilisation", "stabilisation"),
        job.settings,
        subsets.unknown,
        job.settings.seed,
    )
    job.write(job.output(), "recommendation", [rows])
