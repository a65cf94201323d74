"""Measures a shard of activations, one state in memory at a time."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from visual_depth.scoring.geometry import measure
from visual_depth.spec.jobs import Measuring
from visual_depth.stages.progress import with_progress
from visual_depth.store import tensors
from visual_depth.store.job import Job
from visual_depth.store.parquet import Row

# Each stored modality, what is measured from it, and how many leading tokens that leaves out.
MEASURED = {"image": {"image": 0}, "text": {"text": 0, "text_without_sink": 1}}


def run(job: Job[Measuring]) -> None:
    rows = _measurements(job, job.input("activations"))
    job.write(job.output(), "geometry_samples", rows, transient_inputs=not job.settings.keep_activations)


def _measurements(job: Job[Measuring], path: Path) -> Iterator[list[Row]]:
    file = pq.ParquetFile(path)
    row_groups: dict[tuple[str, ...], list[int]] = {}
    for group, keys in enumerate(file.read(["sample", "image", "modality"]).to_pylist()):
        row_groups.setdefault(tuple(keys.values()), []).append(group)

    for sample, image, stored in with_progress(job, list(row_groups), "token sets"):
        for modality, skipped in MEASURED[stored].items():
            rows = (file.read_row_group(group).to_pylist()[0] for group in row_groups[sample, image, stored])
            states = (tensors.as_array(row)[skipped:].astype(np.float64) for row in rows)
            keys = {**job.settings.columns, "sample": sample, "image": image, "modality": modality}
            yield [keys | found._asdict() for found in measure(states)]
