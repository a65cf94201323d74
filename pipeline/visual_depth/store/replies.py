"""The reply store: what a model has answered, by the key of each request.

A job writes each file once, under a name of its own, and never changes it. So any number of jobs can share a folder
without locks, on NFS too.
"""

import uuid
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from visual_depth.errors import InputError
from visual_depth.families.flops import Trace
from visual_depth.files import digest_of
from visual_depth.requests import Reply
from visual_depth.spec.jobs import Loading
from visual_depth.store import parquet
from visual_depth.store.versions import RULE_VERSIONS

FOLDER = "cache/replies"
INHERITED = ("seed", "models", "datasets", "packages")


class Arithmetic(NamedTuple):
    """What `auto` came to. Replies from different arithmetic are never mixed in a shard."""

    dtype: str
    device: str

    @classmethod
    def of(cls, facts: Mapping[str, Any]) -> "Arithmetic":
        return cls(facts["dtype"], "cpu" if facts["device"] == "cpu" else "cuda")


def model_key(pinned: Mapping[str, Any], loading: Loading) -> str:
    """Of the weights and how they are loaded, but for the arithmetic. A local model may be moved."""
    weights = pinned.get("fingerprint") or [pinned["source"], pinned["revision"]]
    return digest_of([weights, pinned.get("base_revision"), loading.processor, loading.quantization])


@dataclass(frozen=True)
class ReplyStore:
    """One model's replies on one dataset."""

    root: Path
    model: str
    dataset: str
    pinned: Mapping[str, Any]
    loading: Loading
    priced: bool = False
    """If so, the replies of earlier releases count as absent, since they do not say what they cost."""

    @property
    def folder(self) -> Path:
        return self.root / FOLDER / self.model / self.dataset

    def best_stock(self, keys: Collection[str]) -> tuple[dict[str, Any] | None, set[str]]:
        """Without loading the model: the facts of the runs that left the most of `keys`, and those keys."""
        facts: dict[Arithmetic, dict[str, Any]] = {}
        found: dict[Arithmetic, set[str]] = defaultdict(set)
        for footer, rows in self._matches(keys, ["key"], self._suits_the_config):
            own = footer.provenance["models"][self.model]
            facts.setdefault(Arithmetic.of(own), own)
            found[Arithmetic.of(own)].update(rows["key"].to_pylist())
        best = max(found, key=lambda arithmetic: len(found[arithmetic]), default=None)
        return (None, set()) if best is None else (facts[best], found[best])

    def keys_among(self, keys: Collection[str], arithmetic: Arithmetic) -> set[str]:
        matches = self._matches(keys, ["key"], partial(self._computed_in, arithmetic))
        return {key for _, rows in matches for key in rows["key"].to_pylist()}

    def read(self, keys: Collection[str], arithmetic: Arithmetic) -> dict[str, Reply]:
        """Those of `keys` that are stored. Of equal keys, the first by file name wins."""
        replies: dict[str, Reply] = {}
        for _, rows in self._matches(keys, None, partial(self._computed_in, arithmetic)):
            for row in rows.to_pylist():
                replies.setdefault(row.pop("key"), _reply(row))
        return replies

    def add(self, replies: Mapping[str, Reply], made_by: Mapping[str, Any], name: str | None = None) -> Path:
        """`made_by` is the provenance of the job that computed them."""
        path = self.folder / f"{name or uuid.uuid4().hex}.parquet"
        settings = {"model": model_key(self.pinned, self.loading), "loading": self.loading.model_dump()}
        own = {"stage": "replies", "stage_version": RULE_VERSIONS["replies"], "settings": settings, "inputs": {}}
        rows = [_row(key, reply) for key, reply in replies.items()]
        parquet.write(path, "replies", [rows], {key: made_by[key] for key in INHERITED} | own)
        return path

    def holds(self, provenance: Mapping[str, Any]) -> bool:
        """Whether a file of this folder is this model's, and from today's engine."""
        key, version = provenance["settings"].get("model"), provenance["stage_version"]
        return (key, version) == (model_key(self.pinned, self.loading), RULE_VERSIONS["replies"])

    def _computed_in(self, arithmetic: Arithmetic, provenance: Mapping[str, Any]) -> bool:
        return Arithmetic.of(provenance["models"][self.model]) == arithmetic

    def _suits_the_config(self, provenance: Mapping[str, Any]) -> bool:
        asked, used = provenance["settings"]["loading"], Arithmetic.of(provenance["models"][self.model])
        return all(getattr(self.loading, key) in (asked[key], getattr(used, key)) for key in Arithmetic._fields)

    def _matches(
        self, keys: Collection[str], columns: list[str] | None, wanted: Callable[[Mapping[str, Any]], bool]
    ) -> Iterator[tuple[parquet.Footer, pa.Table]]:
        """A damaged file counts as absent, so its replies are computed again."""
        among, seen = pc.field("key").isin(pa.array(list(keys), pa.string())), set[Path]()
        if self.priced:
            among &= pc.match_substring(pc.field("trace"), "vision_flops")
        # A merge writes its file before it deletes the pieces, so listing again finds whatever vanished meanwhile.
        while paths := sorted(set(self.folder.glob("[!.]*.parquet")) - seen):
            seen.update(paths)
            for path in paths:
                try:
                    footer = parquet.read_footer(path)
                    if self.holds(footer.provenance) and wanted(footer.provenance):
                        rows = pq.read_table(path, columns=["key"], filters=among, use_threads=False)
                        if len(rows) and parquet.is_intact(path, footer):
                            yield footer, pq.read_table(path, columns=columns, filters=among, use_threads=False)
                except (InputError, OSError, KeyError, pa.ArrowException):
                    continue


def merge(pieces: list[Path]) -> None:
    """Joins the files of one job's waves, so that a folder holds about one file a job."""
    if len(pieces) > 1:
        groups = (group for piece in pieces for group in parquet.row_groups(piece))
        provenance = parquet.verified(pieces[0]).provenance
        parquet.write(pieces[0].with_stem(uuid.uuid4().hex), "replies", groups, provenance)
        for piece in pieces:
            piece.unlink()


def keep_only(path: Path, keys: Collection[str]) -> None:
    """Replaces a file by one with only these replies."""
    provenance, among = parquet.verified(path).provenance, pc.field("key").isin(list(keys))
    parquet.write(path, "replies", [pq.read_table(path, filters=among)], provenance)


def _row(key: str, reply: Reply) -> parquet.Row:
    return {**vars(reply), "key": key, "trace": reply.trace and reply.trace.to_json()}


def _reply(row: parquet.Row) -> Reply:
    trace = row.pop("trace")
    return Reply(**row, trace=trace and Trace.from_json(trace))
