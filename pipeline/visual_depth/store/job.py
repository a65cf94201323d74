"""One job of the workflow: its settings, its named inputs, and outputs that record both."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import pyarrow as pa
from pydantic import ValidationError

from visual_depth.config.sections import Section
from visual_depth.errors import InputError
from visual_depth.files import file_digest
from visual_depth.spec.invocation import Invocation
from visual_depth.spec.jobs import SETTINGS_OF
from visual_depth.store import parquet
from visual_depth.store.schemas import SCHEMAS
from visual_depth.store.versions import RULE_VERSIONS

if TYPE_CHECKING:
    import polars as pl

Settings = TypeVar("Settings", bound=Section, covariant=True)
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
class Job(Generic[Settings]):
    """Its inputs and outputs are paths under `root`, the results folder."""

    rule: str
    settings: Settings
    root: Path
    inputs: Mapping[str, Sequence[str]]
    outputs: Mapping[str, str]
    # These are no settings: they change no result, so they rerun nothing.
    budget_mb: int = 0
    source: str | None = None
    """Where a local model is today."""
    invocation: Invocation | None = None

    def paths(self, name: str) -> list[Path]:
        return [self.root / path for path in self.inputs.get(name, ())]

    def input(self, name: str) -> Path:
        (path,) = self.paths(name)
        return path

    def output(self, name: str | None = None) -> Path:
        """By default, the first."""
        return self.root / self.outputs[name or next(iter(self.outputs))]

    @property
    def all_inputs(self) -> list[str]:
        return list(dict.fromkeys(path for paths in self.inputs.values() for path in paths))

    @property
    def arguments(self) -> list[str]:
        """For `python -m visual_depth.stages`."""
        words = [self.rule, "--settings", self.settings.model_dump_json(), f"--root={self.root}"]
        words += [word for name, paths in self.inputs.items() if paths for word in ("--input", name, *paths)]
        words += [word for name, path in self.outputs.items() for word in ("--output", name, path)]
        return words + ([f"--source={self.source}"] if self.source else [])

    def scan(self, name: str, kind: str) -> pl.LazyFrame:
        """Those inputs as one frame, which is empty if there are none."""
        import polars as pl

        paths = self.paths(name)
        return pl.scan_parquet(paths, glob=False) if paths else pl.LazyFrame(SCHEMAS[kind].empty_table())

    def read(self, name: str, kind: str) -> pl.DataFrame:
        return self.scan(name, kind).collect()

    @cached_property
    def footers(self) -> dict[Path, parquet.Footer]:
        """Of the inputs, each checked against its checksum."""
        return {self.root / path: parquet.verified(self.root / path) for path in self.all_inputs}

    def provenance(self, **more: Any) -> dict[str, Any]:
        """This job's settings and inputs, with the models and data that its inputs came from."""
        models: dict[str, Any] = {}
        datasets: dict[str, Any] = {}
        for footer in self.footers.values():
            for name, model in footer.provenance["models"].items():
                models[name] = models.get(name, {}) | model
            datasets |= footer.provenance["datasets"]
        settings = self.settings.model_dump(mode="json")
        return {
            "stage": self.rule,
            "stage_version": RULE_VERSIONS[self.rule],
            "settings": settings,
            "seed": settings.get("seed"),
            "models": models,
            "datasets": datasets,
            "inputs": {path: self.footers[self.root / path].checksum for path in self.all_inputs},
            "packages": _package_versions(),
            **more,
        }

    def write(self, path: Path, kind: str, batches: Iterable[list[parquet.Row] | pa.Table], **more: Any) -> None:
        parquet.write(path, kind, batches, self.provenance(**more))

    def write_receipt(self, **more: Any) -> None:
        """Vouches for the other outputs, which have no footer of their own, such as a figure's."""
        receipt = self.output("receipt")
        files = [self.output(name) for name in self.outputs if name != "receipt"]
        attachments = {os.path.relpath(file, receipt.parent): file_digest(file) for file in files}
        rows = [{"file": file.relative_to(self.root).as_posix()} for file in files]
        self.write(receipt, "receipt", [rows], attachments=attachments, **more)


def stored_settings(footer: parquet.Footer) -> Section | None:
    """None if they are not settings of today's."""
    stored = {key: value for key, value in footer.provenance["settings"].items() if key != "version"}
    try:
        return SETTINGS_OF[footer.provenance["stage"]].model_validate(stored)
    except (KeyError, ValidationError):
        return None


def stored_job(root: Path, path: Path) -> Job[Any] | None:
    """The job that wrote a model's result, if that file and the inputs that it read are still as they were."""
    with suppress(InputError):
        footer = parquet.verified(path)
        inputs = defaultdict(list)
        for name in footer.provenance["inputs"]:
            inputs[name.partition("/")[0]].append(name)
        if settings := stored_settings(footer):
            job = Job(footer.provenance["stage"], settings, root, inputs, {"file": path.relative_to(root).as_posix()})
            now = job.provenance()
            if all(now[key] == footer.provenance[key] for key in ("inputs", "stage_version")):
                return job
    return None


@cache
def _package_versions() -> dict[str, str]:
    versions = {}
    for package in RECORDED_PACKAGES:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return versions
