"""Lays samples out as the rows of a Parquet file, with each distinct image once, and reads them back in any order."""

import json
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from hashlib import sha256
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from visual_depth.data.sample import Sample

# Reading one sample reads its whole row group, and each group takes memory as long as the file is open.
GROUP_BYTES, GROUP_ROWS, GROUPS_HELD = 1 << 20, 256, 16
FIELDS = ("question", "choices", "truth", "subset", "group", "doc", "system", "max_new_tokens", "request", "field")


class SampleKeys(NamedTuple):
    """What can be known of a sample without its images or its text."""

    id: str
    subset: str
    group: str | None
    image: str
    has_image: bool
    has_truth: bool


def in_row_groups(samples: Iterable[Sample]) -> Iterator[list[tuple[Sample, dict[str, Any]]]]:
    """Yields the samples with their rows, a row group at a time.

    A row's `images` are those that no earlier row has. Its `image_places` give each of its own a row and an index.
    """
    places: dict[bytes, list[int]] = {}
    group, size = list[tuple[Sample, dict[str, Any]]](), 0
    for number, sample in enumerate(samples):
        new, own = list[bytes](), []
        for image in sample.images:
            if (digest := sha256(image).digest()) not in places:
                places[digest] = [number, len(new)]
                new.append(image)
            own.append(places[digest])
        row = {name: getattr(sample, name) for name in FIELDS} | {"sample": sample.id, "image": sample.image_key}
        messages = json.dumps(sample.messages) if sample.messages else None
        group.append((sample, row | {"images": new, "image_places": own, "messages": messages}))
        size += sum(map(len, new))
        if size >= GROUP_BYTES or len(group) == GROUP_ROWS:
            yield group
            group, size = [], 0
    yield group


class StoredSamples(Sequence[Sample]):
    """The samples in a stored file."""

    def __init__(self, path: Path) -> None:
        self._file = pq.ParquetFile(path)
        sizes = (self._file.metadata.row_group(index).num_rows for index in range(self._file.num_row_groups))
        self._starts, self._group = [0, *accumulate(sizes)], lru_cache(GROUPS_HELD)(self._read)

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: Any) -> Any:
        (row,) = self._row(range(len(self))[index]).to_pylist()
        images, places = row["images"], row.get("image_places")
        if places is not None:  # Before format 3, each row held all of its images.
            images = [self._row(number)["images"][0][place].as_py() for number, place in places]
        given = {name: row.get(name) for name in FIELDS}
        return Sample(row["sample"], images, **given, messages=json.loads(row.get("messages") or "[]"))

    def named(self, name: str) -> Sample:
        return self[self._places[name]]

    @cached_property
    def _places(self) -> dict[str, int]:
        return {name: place for place, name in enumerate(self._file.read(["sample"])["sample"].to_pylist())}

    def _row(self, number: int) -> pa.Table:
        group = bisect_right(self._starts, number) - 1
        return self._group(group).slice(number - self._starts[group], 1)

    def _read(self, group: int) -> pa.Table:
        return self._file.read_row_group(group, use_threads=False)

    def keys(self) -> Iterator[SampleKeys]:
        columns = {"sample", "subset", "group", "image", "truth", "doc"}.intersection(self._file.schema_arrow.names)
        for batch in self._file.iter_batches(GROUP_ROWS, columns=list(columns), use_threads=False):
            for row in batch.to_pylist():
                has_image = row["image"] != Sample(row["sample"], ()).image_key
                has_truth = bool(row["truth"] or row.get("doc"))
                yield SampleKeys(row["sample"], row["subset"], row.get("group"), row["image"], has_image, has_truth)


def keys_of(samples: Sequence[Sample]) -> Iterator[SampleKeys]:
    """Yields each sample's keys. Those of stored samples are read without their images."""
    if isinstance(samples, StoredSamples):
        return samples.keys()
    return (
        SampleKeys(each.id, each.subset, each.group, each.image_key, bool(each.images), bool(each.truth or each.doc))
        for each in samples
    )
