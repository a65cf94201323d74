"""Gathers every model's and dataset's results for one stage into its tables."""

from collections.abc import Iterator
from itertools import groupby

import polars as pl
import pyarrow as pa

from visual_depth.measures import summaries
from visual_depth.measures.intervals import summarise
from visual_depth.measures.summaries import IS_VARIANT
from visual_depth.stages.job import Job
from visual_depth.stages.subsets import subsets_of
from visual_depth.store import parquet
from visual_depth.store.schemas import SCHEMAS, VARIANT_KEYS


def run(job: Job) -> None:
    stage = job.settings["stage"]
    if stage == "geometry":
        _geometry(job)
    elif stage in VARIANT_KEYS:
        _generating(job, stage)
    else:
        job.write(job.outputs[0], job.outputs[0].stem, _all_rows(job))


def _all_rows(job: Job) -> Iterator[pa.Table]:
    return (group for path in job.inputs for group in parquet.row_groups(path))


def _geometry(job: Job) -> None:
    summary_path, samples_path, stabilisation_path = job.outputs
    keys = [*summaries.PAIR, "modality", "layer", "metric"]
    subsets = subsets_of(job)
    geometry = pl.concat(
        summarise(subsets.weigh(pl.scan_parquet(list(shards), glob=False)).collect(), keys, job.settings["seed"])
        for _, shards in groupby(job.inputs, lambda shard: shard.parent)
    )
    job.write(summary_path, "geometry", [geometry.to_arrow()])
    job.write(samples_path, "geometry_samples", _all_rows(job))
    job.write(stabilisation_path, "stabilisation", [summaries.stabilisation(geometry, job.settings["tolerance"])])


def _generating(job: Job, stage: str) -> None:
    summary_path, samples_path, controls_path, *derived = job.outputs
    seed, subsets = job.settings["seed"], subsets_of(job)
    by_pair = [subsets.weigh(pl.scan_parquet(path, glob=False)) for path in job.inputs]
    everything = pl.concat((_summary(scores, stage, seed) for scores in by_pair), how="diagonal")
    variants = everything.filter(IS_VARIANT)
    controls = everything.filter(~IS_VARIANT).with_columns(stage=pl.lit(stage))
    all_columns = pl.DataFrame(SCHEMAS["controls"].empty_table())

    job.write(summary_path, summary_path.stem, [variants.to_arrow()])
    job.write(samples_path, samples_path.stem, (rows.filter(rows["control"].is_null()) for rows in _all_rows(job)))
    job.write(controls_path, "controls", [pl.concat([all_columns, controls], how="diagonal_relaxed").to_arrow()])
    if stage == "substitution":
        job.write(derived[0], "substitution_gaps", (summaries.by_gap(scores, seed).to_arrow() for scores in by_pair))
    if stage == "decoding":
        job.write(derived[0], "stability", [summaries.variation(variants).to_arrow()])


def _summary(scores: pl.LazyFrame, stage: str, seed: int) -> pl.DataFrame:
    summary = summaries.summarise_scores(scores, ["control", *VARIANT_KEYS[stage]], seed)
    if stage == "recovery":
        summary = summaries.with_paired_gains(summary, scores, seed)
    return pl.concat([summary, summaries.chance(scores, summary, seed)], how="diagonal")
