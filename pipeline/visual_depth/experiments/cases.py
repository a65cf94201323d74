"""Stored samples, read back one at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from visual_depth.data.prompts import Wording, forms_of
from visual_depth.data.sample import Sample
from visual_depth.names import Form
from visual_depth.requests import Turn
from visual_depth.spec.jobs import OnModel


class StoredSamples(Sequence[Sample]):
    """A samples file, which has a row group for each sample."""

    def __init__(self, path: Path) -> None:
        self._file = pq.ParquetFile(path)

    def __len__(self) -> int:
        return self._file.num_row_groups

    def __getitem__(self, index: Any) -> Any:
        (row,) = self._file.read_row_group(range(len(self))[index], use_threads=False).to_pylist()
        images, choices, truth = (tuple(row[column]) for column in ("images", "choices", "truth"))
        return Sample(row["sample"], images, row["question"], choices, truth, row["subset"])


@dataclass(frozen=True)
class Case:
    """A sample in its place in the draw."""

    draw: Sequence[Sample]
    index: int

    @cached_property
    def sample(self) -> Sample:
        return self.draw[self.index]

    @cached_property
    def wrong_images(self) -> tuple[bytes, ...] | None:
        """As many images as the sample has, from the next sample of the whole draw that shows none of them."""
        own = self.sample.images
        if not own:
            return ()
        for offset in range(1, len(self.draw)):
            other = self.draw[(self.index + offset) % len(self.draw)].images
            if other and set(own).isdisjoint(other):
                return tuple(other[index % len(other)] for index in range(len(own)))
        return None


def turn_of(sample: Sample, form: Form, settings: OnModel) -> Turn:
    return Wording.of(vars(settings)).turn(sample, form, f"sample '{sample.id}' of '{settings.dataset}'")


def plain_turn(sample: Sample, settings: OnModel) -> Turn:
    """In the sample's first form, and with no start of a reply: the prompt whose states are measured."""
    turn = turn_of(sample, forms_of(sample, settings.task)[0], settings)
    return Turn(turn.images, turn.text, system=turn.system, name=turn.name)
