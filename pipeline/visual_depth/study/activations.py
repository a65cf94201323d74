"""Reads a study's stored activations back as arrays."""

from collections.abc import Iterator
from itertools import count, groupby
from os import PathLike
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from visual_depth.errors import InputError
from visual_depth.requests import States
from visual_depth.store import parquet
from visual_depth.study import layout


def read_activations(
    results: str | PathLike[str], model: str, dataset: str
) -> Iterator[tuple[str, States[NDArray[np.float32]]]]:
    """Yields each sample's id and its states, one sample at a time, after checking each file against its checksum.

    `states.image` and `states.text` are NumPy arrays of [layers + 1, tokens, width], in float32, which holds the stored
    values exactly.
    """
    return (each for shard in _shards(Path(results).expanduser(), model, dataset) for each in _read(shard))


def _shards(root: Path, model: str, dataset: str) -> list[Path]:
    """Returns the shards of the current samples, without those that a run with more shards has left behind."""
    paths = (root / layout.path(layout.ACTIVATIONS, model=model, dataset=dataset, shard=each) for each in count())
    folder = (path := next(paths)).parent
    if not (stored := set(folder.glob("[!.]*.parquet"))):
        others = sorted({"/".join(each.parts[-3:-1]) for each in root.glob("activations/*/*/[!.]*.parquet")})
        advice = (
            f"It has those of {', '.join(others)}" if others else "Run the stage `geometry` with `keep_activations`"
        )
        raise InputError(f"{root} has no activations of model '{model}' on dataset '{dataset}'. {advice}")
    drawn = root / layout.path(layout.SAMPLES, dataset=dataset, split="evaluation")
    found, end, total = [], 0, parquet.read_footer(drawn).rows if drawn.exists() else None
    while stored and end != total:
        if path not in stored:
            raise InputError(f"{path} is missing: run the study again")
        provenance = parquet.read_footer(path).provenance
        start, stop = provenance["settings"]["samples"]
        if start < end:
            break
        for name, checksum in provenance["inputs"].items():
            if start > end or ((root / name).exists() and parquet.read_footer(root / name).checksum != checksum):
                raise InputError(f"{path} was made for other samples or another model: run the study again")
        found.append(path)
        stored.remove(path)
        path, end = next(paths), min(stop, total or stop)
    return found


def _read(shard: Path) -> Iterator[tuple[str, States[NDArray[np.float32]]]]:
    parquet.verified(shard)
    rows = (row for group in parquet.row_groups(shard) for row in group.to_pylist())
    for sample, own in groupby(rows, lambda row: row["sample"]):
        by_modality = groupby(own, lambda row: row["modality"])
        stacks = {name: np.stack([parquet.as_array(row) for row in layers]) for name, layers in by_modality}
        yield sample, States(stacks.get("image", stacks["text"][:, :0]), stacks["text"])
