"""Scores generations against base and against the truth. No vision-language model is loaded."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow.compute as pc
import pyarrow.parquet as pq

from visual_depth.config.entries import Dataset
from visual_depth.names import Form
from visual_depth.scoring.benchmark import BenchmarkScores
from visual_depth.scoring.cider import Cider
from visual_depth.scoring.replies import Context, scored
from visual_depth.scoring.short_answers import sentence_warnings
from visual_depth.spec.jobs import Scoring
from visual_depth.stages.lengths import lengths_of
from visual_depth.stages.progress import report, with_progress
from visual_depth.store import parquet
from visual_depth.store.job import Job
from visual_depth.store.parquet import Row


def run(job: Job[Scoring]) -> None:
    embedder, shards = job.settings.embedder, job.paths("generations")
    described = _base_replies(shards, "caption", "open")
    references = [row["truth"] for row in described if row["truth"]]
    context = Context(
        Cider(references) if len(references) > 1 else None,
        _benchmark(job, shards),
        any(job.footers[shard].provenance["settings"].get("template") for shard in shards),
    )
    answered = [(row["text"], row["truth"]) for row in _base_replies(shards, "short") if row["truth"]]
    warnings = [*_prose_warnings(described, embedder), *sentence_warnings(answered)]
    for warning in warnings:
        report(job, f"warning: {warning}")
    if lengths := lengths_of({shard: job.footers[shard] for shard in shards}):
        report(job, lengths)
    batches = (rows for shard in with_progress(job, shards, "shards") for rows in _batches(shard))
    scores = (scored(rows, embedder, context) for rows in batches)
    job.write(job.output(), "scores", scores, warnings=warnings, lengths=lengths)


def _base_replies(shards: list[Path], *forms: Form) -> list[Row]:
    """Base's row for each sample that was asked in one of these forms."""
    wanted = (pc.field("control") == "base") & pc.field("form").isin(forms)
    tables = (pq.read_table(shard, columns=["sample", "text", "truth"], filters=wanted) for shard in shards)
    return list({row["sample"]: row for table in tables for row in table.to_pylist()}.values())


def _benchmark(job: Job[Scoring], shards: list[Path]) -> BenchmarkScores | None:
    """Only a benchmark's job is given the samples."""
    for path in job.paths("samples"):
        entry = Dataset(**job.footers[path].provenance["settings"]["entry"])
        return BenchmarkScores(entry.benchmark_name, path, shards)
    return None


def _prose_warnings(described: list[Row], embedder: str) -> list[str]:
    """From base's replies and the truths, since a shallow cut writes nonsense in any language."""
    if not described:
        return []
    from visual_depth.scoring.text import embedder_warnings

    replies, truths = [row["text"] for row in described], [text for row in described for text in row["truth"] or ()]
    return [
        f"{which}: {warning}"
        for which, texts in (("base's replies", replies), ("the truths", truths))
        for warning in (embedder_warnings(texts, embedder) if texts else ())
    ]


def _batches(shard: Path) -> Iterator[list[Row]]:
    """Row groups hold whole samples, so each row finds its base in the same batch."""
    rows: list[Row] = []
    for group in parquet.row_groups(shard):
        rows += group.to_pylist()
        if len(rows) > 50_000:
            yield rows
            rows = []
    yield rows
