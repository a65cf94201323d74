"""A setting as a job records it, and as it is rebuilt from that."""

import json
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, Self

import pyarrow.parquet as pq

from visual_depth.config import reads
from visual_depth.config.sections import Section
from visual_depth.core.ask import Candidate
from visual_depth.errors import InputError
from visual_depth.methods.method import Method
from visual_depth.methods.registry import VERSIONS, adapter_name, as_entry, find, from_entry, sources_of, use_of
from visual_depth.methods.shortv import ranked_layers


class StoredSetting(Section):
    """A setting as JSON holds it."""

    label: str
    entry: dict[str, Any]
    """What `from_entry` rebuilds it from."""
    sources: dict[str, str]
    """The code of the user's own methods in it, as `sources_of` gives that."""
    calibrated: bool
    """Whether it waits for the layers to be ranked."""
    adapter: str | None = None
    """The name of its adapter's folder."""

    @classmethod
    def of(cls, setting: Candidate) -> Self:
        method = setting.method
        return cls(
            label=setting.label,
            entry=as_entry(method, use_of),
            sources=sources_of(method),
            calibrated=method.needs_layer_order,
            adapter=adapter_name(method) if setting.adapted else None,
        )

    @property
    def runs_own_code(self) -> bool:
        return bool(self.sources.keys() - {kind.__name__ for kind in VERSIONS})

    def cost_columns(self, rebuilt: Candidate, model: str, dataset: str) -> dict[str, Any]:
        """Returns the columns that describe the setting in a table of costs."""
        return {
            "entry": json.dumps(as_entry(rebuilt.method, use_of)),
            "sources": json.dumps(self.sources),
            "adapter": self.adapter and f"adapters/{model}/{dataset}/{self.adapter}",
        }

    def rebuilt(self, layer_order: Sequence[int]) -> Candidate:
        method = _loaded(json.dumps(self.entry), json.dumps(self.sources, sort_keys=True))
        return Candidate(method.with_layer_order(layer_order) if self.calibrated else method, bool(self.adapter))


@cache
def _loaded(entry: str, sources: str) -> Method:
    method = from_entry(json.loads(entry), find)
    if sources_of(method) != json.loads(sources):
        raise InputError(f"the code of {method.label} was edited after this run began: run again")
    reads.note_named(entry, Path())
    return method


def layer_order(shards: Sequence[Path]) -> tuple[int, ...]:
    """Returns the ranking that the calibration's shards found, which is empty if there are none."""
    tables = [pq.read_table(path, columns=["target", "first_token_kl"]).drop_null() for path in shards]
    return ranked_layers(tuple(row.values()) for table in tables for row in table.to_pylist()) if shards else ()
