"""Defines `Job`, whose outputs record its settings and inputs, and `Rule`, which names the files that a job makes."""

import json
import logging
import os
import platform
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.metadata import PackageNotFoundError, distribution, version
from pathlib import Path
from typing import Any, ClassVar, Literal, Self, TypeVar

import polars as pl
import pyarrow as pa
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from tqdm import tqdm

from visual_depth.config.files import BUNDLE
from visual_depth.config.reads import changed_file, files_read
from visual_depth.files import file_digest, remove_drafts
from visual_depth.store import parquet
from visual_depth.store.schemas import SCHEMAS
from visual_depth.study.layout import Outputs
from visual_depth.study.study import Study

Item = TypeVar("Item")
Cores = Literal["one", "a share", "all"]
Paths = Mapping[str, Sequence[str]]
RECORDED_PACKAGES = ["visual-depth", "torch", "transformers", "peft", "sentence-transformers"]
RECORDED_PACKAGES += ["torchvision", "tokenizers", "pillow", "numpy", "pyarrow", "polars", "openai"]
DETAIL = logging.INFO - 5
COUNT = "done {n:.1f}/{total} {unit}, {elapsed} gone, {remaining} left"


class Job(BaseModel):
    """One step of a study, which makes output files from input files.

    A subclass's fields are its settings: the slice of the config that its results depend on, and nothing else.
    They are stored in each output's footer and compared after parsing, so a field that is added later needs a default.
    """

    model_config = ConfigDict(frozen=True)

    rule: ClassVar[str]
    """The name by which footers know this kind of job. Most rules have the same."""
    version: ClassVar[int] = 1
    """The version of the job's code. Raise it when its results change, to rebuild them and all that follows."""
    fingerprinted: ClassVar[str] = ""
    """The name, for messages, of the thing that the job's `fingerprint` hashes."""
    cores: ClassVar[Cores] = "one"
    embeds: ClassVar[bool] = False
    """Whether it may load the sentence embedder."""

    # Excluded fields are no settings: they change no result, so they rerun nothing.
    root: Path = Field(default=Path(), exclude=True)
    """The results folder, under which the inputs and outputs lie."""
    inputs: Paths = Field(default={}, exclude=True)
    outputs: Mapping[str, str] = Field(default={}, exclude=True)

    @classmethod
    def plan(cls, study: Study, *args: Any, **wildcards: Any) -> dict[str, Any]:
        """Returns the `inputs` and the settings of the job that makes the outputs with these wildcards."""
        raise NotImplementedError

    def run(self) -> None:
        raise NotImplementedError

    def make(self) -> None:
        for name in self.outputs:
            remove_drafts(self.output(name))
        self.footers  # noqa: B018 - verifies the inputs before any work is done
        self.run()

    @property
    def settings(self) -> dict[str, Any]:
        return self.model_dump(mode="json")

    @property
    def signature(self) -> dict[str, Any]:
        """The settings and the version, by which a cluster's run knows the jobs that an earlier one left running."""
        return {"version": self.version, **self.settings}

    @classmethod
    def stored(cls, provenance: Mapping[str, Any], **files: Any) -> Self | None:
        """Returns the job that wrote this footer, or None if it does not hold settings of this kind."""
        given = {key: value for key, value in provenance["settings"].items() if key in cls.model_fields}
        try:
            return cls(**given, **files)
        except ValidationError:
            return None

    @property
    def runs_own_code(self) -> bool:
        """Says whether the job runs a method or a metric of the user's."""
        return False

    def stale_reason(self, provenance: Mapping[str, Any]) -> str | None:
        """Returns why a result is stale although its settings and inputs are this job's, or None if it is not."""
        file = changed_file(provenance.get("reads", {}))
        return file and f"{file}, which your code reads, has changed"

    def but(self, **changes: Any) -> Self:
        return type(self)(**{name: getattr(self, name) for name in type(self).model_fields} | changes)

    def paths(self, name: str) -> list[Path]:
        return [self.root / path for path in self.inputs.get(name, ())]

    def input(self, name: str) -> Path:
        (path,) = self.paths(name)
        return path

    def output(self, name: str | None = None) -> Path:
        """Returns the path of the named output, or by default of the first."""
        return self.root / self.outputs[name or next(iter(self.outputs))]

    @property
    def all_inputs(self) -> list[str]:
        return list(dict.fromkeys(path for paths in self.inputs.values() for path in paths))

    def scan(self, name: str, kind: str) -> pl.LazyFrame:
        """Scans the named inputs as one frame, which is empty if there are none.

        A column that an older file lacks is null, and those of added metrics are left out.
        """
        empty, paths = pl.LazyFrame(SCHEMAS[kind].empty_table()), self.paths(name)
        return (
            pl.scan_parquet(
                paths, glob=False, schema=empty.collect_schema(), missing_columns="insert", extra_columns="ignore"
            )
            if paths
            else empty
        )

    def read(self, name: str, kind: str) -> pl.DataFrame:
        return self.scan(name, kind).collect()

    @cached_property
    def footers(self) -> dict[Path, parquet.Footer]:
        """Returns the footer of each input file, after checking the file against its checksum."""
        return {self.root / path: parquet.verified(self.root / path) for path in self.all_inputs}

    def provenance(self, **more: Any) -> dict[str, Any]:
        """Returns this job's settings and inputs, with the models and data that its inputs came from."""
        models: dict[str, Any] = {}
        datasets: dict[str, Any] = {}
        for footer in self.footers.values():
            for name, model in footer.provenance["models"].items():
                models[name] = models.get(name, {}) | model
            datasets |= footer.provenance["datasets"]
        return {
            "stage": self.rule,
            "stage_version": self.version,
            "settings": self.settings,
            "seed": self.settings.get("seed"),
            "models": models,
            "datasets": datasets,
            "inputs": {path: self.footers[self.root / path].checksum for path in self.all_inputs},
            "packages": package_versions(),
            "code": code_versions(),
            **({"reads": files_read()} if self.runs_own_code else {}),
            **more,
        }

    def write(self, path: Path, kind: str, batches: Iterable[list[parquet.Row] | pa.Table], **more: Any) -> None:
        parquet.write(path, kind, batches, self.provenance(**more))

    def write_receipt(self, **more: Any) -> None:
        """Records the checksums of the other outputs, such as figures, which have no footer of their own."""
        receipt = self.output("receipt")
        files = [self.output(name) for name in self.outputs if name != "receipt"]
        attachments = {os.path.relpath(file, receipt.parent): file_digest(file) for file in files}
        rows = [{"file": file.relative_to(self.root).as_posix()} for file in files]
        self.write(receipt, "receipt", [rows], attachments=attachments, **more)

    def say(self, news: str, level: int = logging.INFO) -> None:
        logging.getLogger(__name__).log(level, "  %s: %s", self.output().relative_to(self.root).with_suffix(""), news)

    def note(self, news: str) -> None:
        """Writes a message to the job's log, and to the terminal in a run with `--verbose`."""
        self.say(news, DETAIL)

    def counter(self, total: int, unit: str) -> Callable[[float], None]:
        """Returns a function that takes each amount of work done and reports the progress."""
        start, done = time.monotonic(), 0.0

        def advance(amount: float) -> None:
            nonlocal done
            done += amount
            self.tell_progress(min(done, total), total, unit, time.monotonic() - start)

        return advance

    def tell_progress(self, done: float, total: int, unit: str, seconds: float) -> None:
        """Writes the progress only to the job's log, where the run's progress bar reads it."""
        self.say(tqdm.format_meter(done, total, seconds, unit=unit, bar_format=COUNT), logging.DEBUG)

    def counted(self, items: Sequence[Item], unit: str) -> Iterator[Item]:
        advance = self.counter(len(items), unit)
        for item in items:
            yield item
            advance(1)


@dataclass(frozen=True)
class Rule:
    """The kind of job behind the rule of this name in `workflow/rules`, and the files that it makes."""

    name: str
    job: type[Job]
    outputs: Outputs
    """The output paths by name, with wildcards. The first identifies the job."""
    given: tuple[Any, ...] = ()
    """The arguments that the job's `plan` takes before the wildcards."""

    @classmethod
    def of(cls, job: type[Job], outputs: Outputs) -> Self:
        return cls(job.rule, job, outputs)

    def job_for(self, study: Study, root: Path, wildcards: Mapping[str, str]) -> Job:
        outputs = {name: path.format(**wildcards) for name, path in self.outputs.items()}
        return self.job(**self.job.plan(study, *self.given, **wildcards), root=root, outputs=outputs)


@cache
def package_versions() -> dict[str, str]:
    versions = {}
    for package in RECORDED_PACKAGES:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return versions


@cache
def code_versions() -> dict[str, str]:
    """Returns Python's version, and the commit of this code if it runs from a checkout or was installed from one."""
    found = {"Python": platform.python_version()}
    with suppress(OSError, subprocess.CalledProcessError, PackageNotFoundError, KeyError):
        if (BUNDLE / ".git").exists():
            command = ["git", "-C", str(BUNDLE), "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
            found["commit"] = subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
        else:
            origin = json.loads(distribution("visual-depth").read_text("direct_url.json") or "{}")
            found["commit"] = origin["vcs_info"]["commit_id"]
    return found
