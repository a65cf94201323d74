"""Stored samples, read back one at a time."""

from dataclasses import dataclass
from functools import cached_property

import pyarrow.parquet as pq
from PIL.Image import Image

from visual_depth.stages.job import Job
from visual_depth.tasks.images import open_image
from visual_depth.tasks.sample import Sample


@dataclass(frozen=True)
class Case:
    index: int
    sample: Sample

    @cached_property
    def images(self) -> list[Image]:
        return [open_image(data) for data in self.sample.images]


class Cases:
    """The job's samples file, which has a row group for each sample."""

    def __init__(self, job: Job) -> None:
        self._file = pq.ParquetFile(job.paths("samples/*/*")[0])
        # A Hub dataset may hold fewer samples than the config allows for, which leaves shards empty.
        self.indices = range(self._file.num_row_groups)[slice(*job.settings.get("samples", [None]))]

    def __getitem__(self, index: int) -> Case:
        (row,) = self._file.read_row_group(index, use_threads=False).to_pylist()
        images, choices, truth = (tuple(row[column]) for column in ("images", "choices", "truth"))
        return Case(index, Sample(row["sample"], images, row["question"], choices, truth, row["subset"]))

    def wrong_images(self, case: Case) -> list[Image] | None:
        """As many images as `case` has, from the next sample of the whole draw that shows none of them."""
        own, count = case.sample.images, self._file.num_row_groups
        if not own:
            return []
        for offset in range(1, count):
            other = self[(case.index + offset) % count]
            if other.sample.images and set(own).isdisjoint(other.sample.images):
                return [other.images[index % len(other.images)] for index in range(len(own))]
        return None
