"""Caches what a model has answered, by the key of each request.

A job writes each file once, under a name of its own, and never changes it. So any number of jobs can share a folder
without locks, on NFS too.
"""

import json
import uuid
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from visual_depth.config.reads import changed_file
from visual_depth.errors import InputError
from visual_depth.families.flops import Trace
from visual_depth.files import stamp
from visual_depth.requests import Reply
from visual_depth.store import parquet
from visual_depth.store.identity import Arithmetic, Identity, is_superseded, model_key
from visual_depth.store.schemas import SCHEMAS

FOLDER = "cache/replies"
# Ends a key that only a reply with log-probabilities serves. Those of format 1 have none.
WEIGHED = "+weighed"
# The columns that tell whether a stored reply serves.
LOOKUP_COLUMNS = {"key", "reads", "served_by", "log_probabilities"}


@dataclass(frozen=True)
class ReplyStore:
    """The replies in a folder that one model gave."""

    folder: Path
    identity: Identity
    """The model's identity. Until the model is loaded, its `dtype` and `device` may be `auto`."""
    made_by: Mapping[str, Any] = field(default_factory=dict)
    """The provenance of the job that adds replies."""
    is_stale: Callable[[Mapping[str, Any]], object] = lambda provenance: False
    """A function that says whether a file's replies are stale, for a reason that their keys cannot show."""

    def held(self, keys: Collection[str]) -> tuple[Identity | None, set[str]]:
        """Returns the identity of the runs that stored the most of `keys`, and the keys that they stored."""
        identities: dict[Arithmetic, Identity] = {}
        found: dict[Arithmetic, set[str]] = defaultdict(set)
        for provenance, rows in self._matches(keys, LOOKUP_COLUMNS):
            (identity,) = provenance["models"].values()
            identities.setdefault(Arithmetic.of(identity), identity)
            found[Arithmetic.of(identity)].update(rows["key"].to_pylist())
        best = max(found, key=lambda arithmetic: len(found[arithmetic]), default=None)
        return (None, set()) if best is None else (identities[best], found[best])

    def read(self, keys: Collection[str]) -> dict[str, Reply]:
        """Returns the stored replies to these keys. Of equal keys, the first by file name wins."""
        replies: dict[str, Reply] = {}
        for _, rows in self._matches(keys, set(SCHEMAS["replies"].names)):
            for row in rows.to_pylist():
                key, trace = row.pop("key"), row.pop("trace")
                replies.setdefault(key, Reply(**row, trace=trace and Trace.from_json(trace)))
        return replies

    def add(self, replies: Mapping[str, Reply], name: str | None = None) -> Path:
        path = self.folder / f"{name or uuid.uuid4().hex}.parquet"
        made_by = {"seed": None, "models": {"model": self.identity}, "datasets": {}, "packages": {}, **self.made_by}
        asked_for = made_by.get("settings", {}).get("loading") or Arithmetic.of(self.identity)._asdict()
        provenance = {key: made_by[key] for key in ("seed", "models", "datasets", "packages")}
        provenance |= parquet.of_cache("replies", model=model_key(self.identity), loading=asked_for)
        replies = {key.removesuffix(WEIGHED): each for key, each in replies.items()}
        rows = [
            vars(each) | {"key": key, "trace": each.trace and each.trace.to_json()} for key, each in replies.items()
        ]
        parquet.write(path, "replies", [rows], provenance)
        return path

    def holds(self, provenance: Mapping[str, Any]) -> bool:
        """Says whether a file is this model's, in any dtype and on any device, from the current engine, and fresh."""
        key, version = provenance["settings"].get("model"), provenance["stage_version"]
        return (key, version) == (model_key(self.identity), parquet.CACHE_VERSIONS["replies"]) and not self.is_stale(
            provenance
        )

    def packages_behind(self, keys: Collection[str]) -> list[dict[str, str]]:
        """Returns the distinct sets of package versions that these replies were made with."""
        found = [provenance["packages"] for provenance, _ in self._matches(keys, LOOKUP_COLUMNS)]
        return [each for index, each in enumerate(found) if each not in found[:index]]

    def files_read_for(self, keys: Collection[str]) -> dict[str, str]:
        """Returns the files that a user's method had read when it gave these replies, each with its hash."""
        read = {reply.reads for reply in self.read(keys).values() if reply.reads}
        return {name: digest for each in read for name, digest in json.loads(each).items()}

    def _matches(self, keys: Collection[str], columns: set[str]) -> Iterator[tuple[Mapping[str, Any], pa.Table]]:
        """Yields each file's provenance and matching rows. A damaged file is skipped, so its replies are recomputed."""
        exact, wanted, seen = frozenset(keys), plain(keys), set[Path]()
        # A merge writes its file before it deletes the pieces, so listing again finds whatever vanished meanwhile.
        while paths := sorted(set(self.folder.glob("[!.]*.parquet")) - seen):
            seen.update(paths)
            for path in paths:
                with suppress(InputError, OSError):
                    if not (found := wanted & _keys_in(path, file_stamp := stamp(path))):
                        continue
                    footer = _verified(path, file_stamp)
                    if self.holds(footer.provenance) and self._has_same_arithmetic(footer.provenance):
                        stored = [name for name in footer.schema.names if name in columns]
                        rows = pq.ParquetFile(path).read(stored, use_threads=False)
                        rows = _without_stale(rows.filter(pc.is_in(rows["key"], pa.array(list(found)))))
                        if servers := self.identity.get("servers"):
                            rows = rows.filter(
                                pc.field("served_by").isin([each["fingerprint"] for each in servers.values()])
                            )
                        rows = rows if exact == wanted else _with_log_probability_keys(rows, exact)
                        yield from [(footer.provenance, rows)] if len(rows) else ()

    def _has_same_arithmetic(self, provenance: Mapping[str, Any]) -> bool:
        """Says whether a file's dtype and device suit this store. `auto` accepts what `auto` resolved to before."""
        (identity,), asked_for = provenance["models"].values(), provenance["settings"]["loading"]
        parts = zip(Arithmetic.of(self.identity), Arithmetic.of(asked_for), Arithmetic.of(identity), strict=True)
        return all(wanted in served for wanted, *served in parts) and not is_superseded(identity)


@lru_cache(maxsize=10_000)
def _keys_in(path: Path, _stamp: str) -> frozenset[str]:
    """Returns a file's keys, which are cached so that a lookup opens only the files that can serve it."""
    with suppress(pa.ArrowException, ValueError, KeyError), pq.ParquetFile(path) as file:
        return frozenset(file.read(["key"], use_threads=False)["key"].to_pylist())
    return frozenset()


@lru_cache(maxsize=10_000)
def _verified(path: Path, _stamp: str) -> parquet.Footer:
    return parquet.verified(path)


def plain(keys: Collection[str]) -> frozenset[str]:
    """Returns the keys as files store them, without the suffix that asks for log-probabilities."""
    return frozenset(key.removesuffix(WEIGHED) for key in keys)


def _with_log_probability_keys(rows: pa.Table, keys: Collection[str]) -> pa.Table:
    if "log_probabilities" in rows.column_names:
        weighed = rows.filter(pc.field("log_probabilities").is_valid())
        renamed = pa.array([key + WEIGHED for key in weighed["key"].to_pylist()], pa.string())
        rows = pa.concat_tables([rows, weighed.set_column(rows.column_names.index("key"), "key", renamed)])
    return rows.filter(pa.array([key in keys for key in rows["key"].to_pylist()], pa.bool_()))


def _without_stale(rows: pa.Table) -> pa.Table:
    """Returns the rows without the replies of a user's method whose data files have changed."""
    if "reads" not in rows.column_names:
        return rows
    stale = [each for each in rows["reads"].drop_null().unique().to_pylist() if changed_file(json.loads(each))]
    return rows.filter(~pc.field("reads").isin(stale)) if stale else rows


def merge(pieces: list[Path]) -> None:
    """Joins the files of one job's batches, so that a folder holds about one file a job."""
    if len(pieces) > 1:
        groups = (group for piece in pieces for group in parquet.row_groups(piece))
        provenance = parquet.verified(pieces[0]).provenance
        parquet.write(pieces[0].with_stem(uuid.uuid4().hex), "replies", groups, provenance)
        for piece in pieces:
            piece.unlink()


def keep_only(path: Path, keys: Collection[str]) -> None:
    """Replaces a file by one with only these replies."""
    provenance, among = parquet.verified(path).provenance, pc.field("key").isin(list(keys))
    parquet.write(path, "replies", [pq.read_table(path, filters=among).to_pylist()], provenance)
