"""Gathers every model's and dataset's results for one stage into its tables."""

from collections.abc import Iterable, Iterator
from itertools import groupby

import polars as pl
import pyarrow as pa

from visual_depth.spec.jobs import Tabling
from visual_depth.stages.subsets import benchmark_of, subsets_of
from visual_depth.stats import comparisons, summaries
from visual_depth.stats.summaries import IS_VARIANT, summarise
from visual_depth.stats.totals import Benchmark, summarise_totals
from visual_depth.store import parquet
from visual_depth.store.job import Job
from visual_depth.store.schemas import SCHEMAS, VARIANT_KEYS


def run(job: Job[Tabling]) -> None:
    if job.settings.stage == "geometry":
        _geometry(job)
    elif job.settings.stage:
        _generating(job, job.settings.stage)
    else:
        _write(job, "table", _all_rows(job))


def _write(job: Job[Tabling], name: str, batches: Iterable[pa.Table]) -> None:
    """A table's kind is its file's name."""
    job.write(job.output(name), job.output(name).stem, batches)


def _all_rows(job: Job[Tabling]) -> Iterator[pa.Table]:
    return (group for path in job.paths("results") for group in parquet.row_groups(path))


def _geometry(job: Job[Tabling]) -> None:
    assert job.settings.tolerance is not None
    keys = [*summaries.PAIR, "modality", "layer", "metric"]
    subsets = subsets_of(job)
    geometry = pl.concat(
        summarise(subsets.weigh(pl.scan_parquet(list(shards), glob=False)).collect(), keys, job.settings.seed)
        for _, shards in groupby(job.paths("results"), lambda shard: shard.parent)
    )
    _write(job, "summary", [geometry.to_arrow()])
    _write(job, "samples", _all_rows(job))
    _write(job, "stabilisation", [summaries.stabilisation(geometry, job.settings.tolerance)])


def _generating(job: Job[Tabling], stage: str) -> None:
    seed, subsets = job.settings.seed, subsets_of(job)
    by_pair = [subsets.weigh(pl.scan_parquet(path, glob=False)) for path in job.paths("results")]
    benchmarks = [benchmark_of(job, path.stem) for path in job.paths("results")]
    everything = pl.concat(
        (_summary(scores, stage, seed, benchmark) for scores, benchmark in zip(by_pair, benchmarks, strict=True)),
        how="diagonal",
    )
    variants = everything.filter(IS_VARIANT)
    controls = everything.filter(~IS_VARIANT).with_columns(stage=pl.lit(stage))
    all_columns = pl.DataFrame(SCHEMAS["controls"].empty_table())

    if stage == "methods":
        costs = job.read("costs", "method_costs")
        variants = comparisons.priced(everything, costs)
        _write(job, "costs", [costs.to_arrow()])
        _write(job, "differences", _differences(by_pair, costs, seed))
    _write(job, "summary", [variants.to_arrow()])
    _write(job, "samples", (rows.filter(rows["control"].is_null()) for rows in _all_rows(job)))
    controls = pl.concat([all_columns, controls], how="diagonal_relaxed")
    job.write(job.output("controls"), "controls", [controls.to_arrow()])
    if stage == "substitution":
        _write(job, "gaps", (summaries.by_gap(scores, seed).to_arrow() for scores in by_pair))
    if stage == "decoding":
        _write(job, "stability", [summaries.variation(variants).to_arrow()])


def _differences(by_pair: list[pl.LazyFrame], costs: pl.DataFrame, seed: int) -> Iterator[pa.Table]:
    for scores, own in zip(by_pair, costs.partition_by(*summaries.PAIR), strict=True):
        yield from (rows.to_arrow() for rows in comparisons.at_equal_cost(scores.collect().lazy(), own, seed))


def _summary(scores: pl.LazyFrame, stage: str, seed: int, benchmark: Benchmark | None) -> pl.DataFrame:
    keys = ["control", *VARIANT_KEYS[stage]]
    summary = summaries.summarise_scores(scores, keys, seed)
    if stage == "recovery":
        summary = summaries.with_paired_gains(summary, scores, seed)
    totals = summarise_totals(scores, keys, seed, benchmark)
    return pl.concat([summary, totals, summaries.chance(scores, summary, seed)], how="diagonal")
