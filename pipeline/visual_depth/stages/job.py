"""One job of the workflow, as its stage sees it: settings, inputs, and outputs with provenance."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from visual_depth.store import parquet
from visual_depth.store.schemas import SCHEMAS
from visual_depth.store.versions import RULE_VERSIONS

if TYPE_CHECKING:
    import polars as pl

RECORDED_PACKAGES = (
    "visual-depth",
    "torch",
    "transformers",
    "peft",
    "sentence-transformers",
    "pillow",
    "numpy",
    "pyarrow",
    "polars",
)


@dataclass(frozen=True)
class Job:
    rule: str
    settings: dict[str, Any]
    root: Path
    inputs: list[Path]
    outputs: list[Path]
    budget_mb: int = 0  # Not a setting: it changes no result, so it reruns nothing.

    def paths(self, pattern: str) -> list[Path]:
        """The inputs that match a glob under the results folder, such as "scores/truncation/*/*"."""
        depth = pattern.count("/") + 1
        return [path for path in self.inputs if path.match(pattern) and path.parents[depth - 1] == self.root]

    def scan(self, pattern: str, kind: str) -> pl.LazyFrame:
        """Those inputs as one frame, which is empty if there are none."""
        import polars as pl

        paths = self.paths(pattern)
        return pl.scan_parquet(paths, glob=False) if paths else pl.LazyFrame(SCHEMAS[kind].empty_table())

    def read(self, pattern: str, kind: str) -> pl.DataFrame:
        return self.scan(pattern, kind).collect()

    @property
    def unfinished_folder(self) -> Path:
        """Where work so far is kept. Only a job with the same settings and inputs will find it."""
        provenance = self.provenance()
        name = parquet.digest_of([provenance[key] for key in ("stage", "stage_version", "settings", "inputs")])
        return self.root / "cache" / "unfinished" / name

    @cached_property
    def footers(self) -> dict[Path, parquet.Footer]:
        """Of the stored inputs, each checked against its checksum."""
        return {path: parquet.verified(path) for path in self.inputs if path.suffix == ".parquet"}

    def provenance(self, **more: Any) -> dict[str, Any]:
        """This job's settings and inputs, with the models and data that its inputs came from."""
        models: dict[str, Any] = {}
        datasets: dict[str, Any] = {}
        for footer in self.footers.values():
            for name, model in footer.provenance["models"].items():
                models[name] = models.get(name, {}) | model
            datasets |= footer.provenance["datasets"]
        return {
            "stage": self.rule,
            "stage_version": RULE_VERSIONS[self.rule],
            "settings": self.settings,
            "seed": self.settings.get("seed"),
            "models": models,
            "datasets": datasets,
            "inputs": {
                path.relative_to(self.root).as_posix(): footer.checksum for path, footer in self.footers.items()
            },
            "packages": _package_versions(),
            **more,
        }

    def write(self, path: Path, kind: str, batches: Iterable[list[parquet.Row] | pa.Table], **more: Any) -> None:
        parquet.write(path, kind, batches, self.provenance(**more))


@cache
def _package_versions() -> dict[str, str]:
    versions = {}
    for package in RECORDED_PACKAGES:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return versions
