"""Writes the recommended cuts."""

import polars as pl

from visual_depth.spec.settings import Recommendation
from visual_depth.stages.job import Job
from visual_depth.stages.subsets import subsets_of
from visual_depth.verdicts.recommendation import recommend


def run(job: Job) -> None:
    subsets = subsets_of(job)
    scores = pl.concat(
        subsets.weigh(job.scan(f"scores/{stage}/*/*", "scores")).with_columns(stage=pl.lit(stage))
        for stage in ("truncation", "recovery")
    )
    rows = recommend(
        scores,
        job.read("costs/*/*", "cost"),
        job.read("tables/stabilisation.parquet", "stabilisation"),
        Recommendation(**{key: job.settings[key] for key in Recommendation.model_fields if key in job.settings}),
        subsets.unknown,
        job.settings["seed"],
    )
    job.write(job.outputs[0], "recommendation", [rows])
