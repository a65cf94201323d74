"""The subsets behind a job's scores, from the samples files that those scores were made from."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from visual_depth.config.entries import Dataset
from visual_depth.stats.totals import Benchmark
from visual_depth.stats.weights import Subsets
from visual_depth.store import parquet
from visual_depth.store.job import Job


def subsets_of(job: Job[Any]) -> Subsets:
    of_sample, sizes, unknown = {}, {}, []
    for name in sorted(job.provenance()["datasets"]):
        if name.endswith(" (training)"):
            continue
        path = _samples(job, name)
        if not path.exists():
            unknown.append(name)
            continue
        facts = parquet.verified(path).provenance
        drawn = pq.read_table(path, columns=["sample", "subset"]).to_pydict()
        known = facts["subset_sizes"] if "subset_sizes" in facts else _implied_sizes(facts["settings"], drawn["subset"])
        if known is None:
            unknown.append(name)
        elif len(known) > 1:
            of_sample[name], sizes[name] = dict(zip(drawn["sample"], drawn["subset"], strict=True)), known
    return Subsets(of_sample, sizes, unknown)


def benchmark_of(job: Job[Any], dataset: str) -> Benchmark | None:
    if not (path := _samples(job, dataset)).exists():
        return None
    facts = parquet.read_footer(path).provenance
    if facts["settings"]["task"] != "benchmark":
        return None
    entry, drawn = Dataset(**facts["settings"]["entry"]), pq.read_table(path, columns=["sample", "subset"]).to_pydict()
    subset_of = dict(zip(drawn["sample"], drawn["subset"], strict=True))
    return Benchmark(entry.benchmark_name, subset_of, () if entry.subsets else list(facts["subset_sizes"]))


def _samples(job: Job[Any], dataset: str) -> Path:
    return job.root / "samples" / dataset / "evaluation.parquet"


def _implied_sizes(settings: Mapping[str, Any], subsets: list[str]) -> Mapping[str, int] | None:
    """For a file whose footer has no sizes: the counts that were drawn, where those are sure to serve."""
    entry, counts = settings["entry"], Counter(subsets)
    if entry["format"] == "demo":
        return {}
    limit = entry.get("limit")
    # These formats may have rows without an image, which captioning drops after the draw.
    thinned = settings["task"] == "caption" and entry["format"] in ("table", "m3cot")
    took_all = (len(subsets) < limit and not thinned) if limit else not entry.get("train_limit")
    # Subsets take turns, so the second sample would have come from another.
    has_one = len(counts) == 1 and ("" in counts or (limit and len(subsets) > 1))
    return counts if took_all or has_one or entry.get("size") == len(subsets) else None
