"""Reads and writes Parquet files that carry their format version, their provenance and their own checksum."""

import hashlib
import json
import mmap
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from visual_depth.errors import InputError
from visual_depth.files import atomic, file_digest
from visual_depth.store.schemas import ADDED, schema_of

if TYPE_CHECKING:
    import polars as pl
    from torch import Tensor

FORMAT_VERSION = 3
# Raise one when what it holds changes; "replies" is the engine's, and the generating rules' versions go up with it.
CACHE_VERSIONS = {"replies": 1, "vision": 1, "self_check": 2, "ledger": 1, "pack": 1}
PROVENANCE_KEY = b"visual_depth"
CHECKSUM_KEY = b"visual_depth.sha256"
# The checksum is of the whole file with these zeros in its place.
UNSEALED = b"0" * 64
# Floats barely compress, and are the bulk of what is written.
BULK_KINDS = ("vision", "activations")
REPAIR = "set it aside with `visual-depth audit RESULTS --repair`, and run again"

Row = dict[str, Any]


@dataclass(frozen=True)
class Footer:
    provenance: dict[str, Any]
    checksum: str
    rows: int
    schema: pa.Schema


def of_cache(kind: str, **settings: Any) -> dict[str, Any]:
    """Returns the provenance that a cached file has in place of a job's rule, settings and inputs."""
    return {"stage": kind, "stage_version": CACHE_VERSIONS[kind], "settings": settings, "inputs": {}}


def current_schema(provenance: Mapping[str, Any]) -> pa.Schema:
    """Returns the columns that a file with this provenance would be written with today."""
    return schema_of(provenance["kind"], provenance.get(ADDED, ()))


def write(path: Path, kind: str, batches: Iterable[list[Row] | pa.Table], provenance: Mapping[str, Any]) -> None:
    """Streams `batches`, a row group each, into `path`. They may leave columns out, or have more."""
    described = {**provenance, "format_version": FORMAT_VERSION, "kind": kind}
    schema = current_schema(described).with_metadata({PROVENANCE_KEY: json.dumps(described, sort_keys=True)})
    bulk = kind in BULK_KINDS
    with atomic(path) as draft:
        with pq.ParquetWriter(draft, schema, compression="none" if bulk else "zstd", use_dictionary=not bulk) as writer:
            for batch in batches:
                if isinstance(batch, list):
                    batch = pa.Table.from_pylist(batch, schema)
                for column in (each for each in schema if each.name not in batch.column_names):  # Of an older file.
                    batch = batch.append_column(column, pa.nulls(len(batch), column.type))
                if len(batch):
                    writer.write_table(batch.select(schema.names).cast(schema))
            writer.add_key_value_metadata({CHECKSUM_KEY: UNSEALED})
        checksum, at = _checksum(draft, UNSEALED)
        with draft.open("r+b") as file:
            file.seek(at)
            file.write(checksum.encode())


def _checksum(path: Path, stated: bytes) -> tuple[str, int]:
    """Returns the file's hash with zeros in place of the `stated` checksum, and the offset of that checksum."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            at = content.find(stated, content.rfind(CHECKSUM_KEY))
        while (left := at - file.tell()) > 0:
            digest.update(file.read(min(left, 1 << 22)))
        digest.update(UNSEALED + file.read()[len(UNSEALED) :])
    return digest.hexdigest(), at


def is_intact(path: Path, footer: Footer) -> bool:
    return _checksum(path, footer.checksum.encode())[0] == footer.checksum


def changed_attachments(path: Path, provenance: Mapping[str, Any]) -> list[str]:
    """Returns the attachments that have changed or are gone.

    An attachment is a file, such as an adapter's, whose checksum this file records.
    """
    return [
        name
        for name, digest in provenance.get("attachments", {}).items()
        if not (path.parent / name).exists() or file_digest(path.parent / name) != digest
    ]


def read_footer(path: Path) -> Footer:
    try:
        metadata = pq.read_metadata(path)
        stored = metadata.metadata or {}
        provenance = json.loads(stored[PROVENANCE_KEY])
        schema = metadata.schema.to_arrow_schema()
        return Footer(provenance, stored[CHECKSUM_KEY].decode(), metadata.num_rows, schema)
    except KeyError:
        raise InputError(f"{path} carries no visual-depth provenance") from None
    except (OSError, ValueError, pa.ArrowException) as error:
        raise InputError(f"{path} cannot be read as Parquet: {error}") from None


def verified(path: Path) -> Footer:
    """Returns a file's footer. It raises InputError if the file or an attachment is damaged, or the format is newer."""
    footer = read_footer(path)
    if not is_intact(path, footer):
        raise InputError(f"{path} is damaged: {REPAIR}")
    for name in changed_attachments(path, footer.provenance):
        raise InputError(f"{os.path.normpath(path.parent / name)} is damaged: {REPAIR}")
    check_format(path, footer)
    return footer


def check_format(path: Path, footer: Footer) -> None:
    if footer.provenance["format_version"] > FORMAT_VERSION:
        raise InputError(f"{path} was written by a newer visual-depth: upgrade to read it")


def read(path: Path) -> "pl.DataFrame":
    """Reads a file with the current columns of its kind. Those that an older file lacks are null."""
    import polars as pl

    schema = pl.DataFrame(current_schema(read_footer(path).provenance).empty_table()).schema
    return pl.scan_parquet(path, glob=False, schema=schema, missing_columns="insert").collect()


def row_groups(path: Path, start: int = 0, stop: int | None = None) -> Iterator[pa.Table]:
    with pq.ParquetFile(path) as file:
        for index in range(file.num_row_groups)[start:stop]:
            yield file.read_row_group(index, use_threads=False)


def as_row(matrix: "Tensor") -> Row:
    """Returns a matrix as a row to store, bit for bit and in its own dtype."""
    import torch

    return {
        "dtype": str(matrix.dtype).removeprefix("torch."),
        "tokens": matrix.shape[0],
        "width": matrix.shape[1],
        "values": matrix.cpu().contiguous().view(torch.uint8).numpy().tobytes(),
    }


def as_array(row: Row) -> NDArray[np.float32]:
    """Returns a stored matrix as float32, which holds every value of the three stored dtypes exactly."""
    if row["dtype"] == "bfloat16":  # NumPy has none, but it is the upper half of a float32.
        values = (np.frombuffer(row["values"], np.uint16).astype(np.uint32) << 16).view(np.float32)
    else:
        values = np.frombuffer(row["values"], row["dtype"]).astype(np.float32)
    return values.reshape(row["tokens"], row["width"])
