"""Finds stale files from their footers alone.

Neither dates nor Snakemake's own records count.

So a results folder can be moved or copied. `Audit` checks each file against itself and its inputs, and `Freshness`
checks it against today's config, data and weights.
"""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, Literal

import pyarrow.parquet as pq

from visual_depth.core.schedules.search_state import LEDGERS
from visual_depth.errors import InputError
from visual_depth.paper.geometry import Activations, Geometry
from visual_depth.store import parquet
from visual_depth.study.job import Job
from visual_depth.workflow.jobs import JOB_TYPES, Jobs, rule_of
from visual_depth.workflow.migrate import made_by

State = Literal["sound", "stale", "damaged", "missing input"]
# Results that wait to be taken up again are checked when they are.
NOT_AUDITED = ("cache/earlier/",)
MADE_BY_NO_RULE = ("cache/", f"{LEDGERS}/")
DRAWN = ("figures/*.png", "figures/*.pdf", "report.html")
# These caches have their version in their files' names. An older file is never read, so nothing need remake it.
NAMED_BY_VERSION = ("vision", "self_check")
LARGEST_CHECKED_BYTES = 32 * 2**20
FOOTER_KEYS = {"format_version", "kind", "stage", "stage_version", "settings", "inputs", "models", "datasets"}
# A pack's list of its files.
CONTENTS = "contents.parquet"
NOT_IN_STUDY = "today's config does not make it"


def why_superseded(provenance: Mapping[str, Any]) -> str | None:
    rule, version = made_by(provenance)
    today = JOB_TYPES[rule].version if rule in JOB_TYPES else parquet.CACHE_VERSIONS.get(rule)
    return None if version == today else f"it was made by version {version} of {rule}"


@dataclass(frozen=True)
class Finding:
    path: str
    state: State
    reason: str | None
    bytes: int
    stage: str | None = None
    rows: int | None = None
    checksum: str | None = None
    provenance: dict[str, Any] = field(default_factory=dict)


class Audit:
    """A check of each stored file against its checksum and its inputs.

    Paths are relative to the results folder, so it can be moved or copied.
    """

    def __init__(self, root: Path, any_version: bool = False) -> None:
        """Starts an audit. With `any_version`, a file is not stale merely because a later release would remake it."""
        self._root, self._any_version = root, any_version
        self._findings: dict[str, Finding] = {}

    def everything(self) -> list[Finding]:
        stored = [self.of(name) for name in self._names("**/*.parquet") if not name.startswith(NOT_AUDITED)]
        stored = [each for each in stored if each.provenance or _is_our_path(each.path)]
        attached = {each.path: each for finding in stored for each in self._attachments(finding)}
        unrecorded = [
            Finding(name, "stale", "nothing records what it was made from", (self._root / name).stat().st_size)
            for pattern in DRAWN
            for name in self._names(pattern)
            if name not in attached and _is_our_path(name)
        ]
        return [*stored, *attached.values(), *unrecorded]

    def of(self, name: str) -> Finding:
        if name not in self._findings:
            self._findings[name] = self._examine(name)
        return self._findings[name]

    def _names(self, pattern: str) -> list[str]:
        names = (path.relative_to(self._root) for path in sorted(self._root.glob(pattern)))
        return [name.as_posix() for name in names if not any(part[0] == "." for part in name.parts)]

    def _examine(self, name: str) -> Finding:
        path = self._root / name
        size = path.stat().st_size
        try:
            footer = parquet.read_footer(path)
        except InputError as error:
            return Finding(name, "damaged", str(error).removeprefix(f"{path} "), size)
        if not parquet.is_intact(path, footer):
            return Finding(name, "damaged", "its content does not match its checksum", size)
        parquet.check_format(path, footer)
        state, reason = self._state(footer)
        provenance = footer.provenance
        return Finding(name, state, reason, size, provenance["stage"], footer.rows, footer.checksum, provenance)

    def _state(self, footer: parquet.Footer) -> tuple[State, str | None]:
        provenance = footer.provenance
        # An older file lacks the columns that came later.
        if [each for each in parquet.current_schema(provenance) if each.name in footer.schema.names] != list(
            footer.schema
        ):
            return "damaged", f"its columns are not those of {provenance['kind']}"
        present = {name: sum_ for name, sum_ in provenance["inputs"].items() if (self._root / name).exists()}
        # Nothing can remake a pack: a later release does not outdate it, and a file that is lost or swapped damages it.
        is_packed = provenance.get("packed") or provenance["stage"] == "pack"
        if is_packed or not provenance.get("transient_inputs"):
            for name in sorted(provenance["inputs"].keys() - present):
                return "damaged" if is_packed else "missing input", f"{name} is gone"
        for name in present if provenance["stage"] == "pack" else ():
            if self.of(name).checksum not in (None, present[name]):
                return "damaged", f"{name} is not the file that was packed"
        ignores_version = self._any_version or is_packed or provenance["stage"] in NAMED_BY_VERSION
        if not ignores_version and (reason := why_superseded(provenance)):
            return "stale", reason
        for name, checksum in present.items():
            # A file that was damaged since does not taint what was made from it while it was whole.
            source = self.of(name)
            if source.state == "stale" or (source.state != "damaged" and source.checksum != checksum):
                return "stale", f"{name} {'is stale' if source.checksum == checksum else 'has changed'}"
        return "sound", None

    def _attachments(self, owner: Finding) -> Iterator[Finding]:
        """Yields a finding for each file whose checksum `owner` records, such as an adapter's weights or a figure."""
        changed = parquet.changed_attachments(self._root / owner.path, owner.provenance)
        for name, digest in owner.provenance.get("attachments", {}).items():
            relative = os.path.normpath(Path(owner.path).parent / name)
            path, state, reason = self._root / relative, owner.state, owner.reason
            if not path.exists() and owner.provenance["kind"] == "receipt":
                continue  # A figure may be deleted, as a table may.
            if name in changed:
                state, reason = "damaged", "its content does not match its checksum" if path.exists() else "it is gone"
            size = path.stat().st_size if path.exists() else 0
            yield Finding(relative, state, reason, size, owner.stage, None, digest, owner.provenance)


def _is_our_path(name: str) -> bool:
    """Says whether the tool writes to this path. Elsewhere, a file without our provenance is the user's."""
    return name.startswith(MADE_BY_NO_RULE) or name == CONTENTS or rule_of(name) is not None


class Freshness:
    def __init__(self, jobs: Jobs) -> None:
        self._jobs = jobs
        self._reasons: dict[str, str | None] = {}
        self._footer = cache(self._read_footer)

    def why_outdated(self, path: str) -> str | None:
        """Returns why the job that makes `path` must run, or None if it need not."""
        if path not in self._reasons:
            job = self._jobs.making(path)
            self._reasons |= dict.fromkeys(job.outputs.values(), next(self._reasons_to_run(job), None))
        return self._reasons[path]

    def is_settled(self, job: Job) -> bool:
        """Says whether `job` need not run: it is up to date, or its activations were measured and deleted."""
        path = next(iter(job.outputs.values()))
        if isinstance(job, Activations) and not job.output().exists():
            path = path.replace("activations", "measurements", 1)
        return not self.why_outdated(path)

    def applied_to(self, finding: Finding) -> Finding:
        """Returns the finding, marked stale if the current config would make a sound file differently or not at all."""
        if finding.path in self._jobs.by_output:
            reason = self.why_outdated(finding.path)
        else:
            reason = None if finding.path.startswith(MADE_BY_NO_RULE) else NOT_IN_STUDY
        return replace(finding, state="stale", reason=reason) if reason and finding.state == "sound" else finding

    def _reasons_to_run(self, job: Job) -> Iterator[str]:
        for path in job.outputs.values():
            if not (job.root / path).exists():
                yield f"{path} does not exist"
            elif path.endswith(".parquet"):
                footer = self._footer(path)
                yield from self._differences(job, footer) if footer else [f"{path} is damaged"]

    def _differences(self, job: Job, footer: parquet.Footer) -> Iterator[str]:
        provenance = footer.provenance
        if reason := why_superseded(provenance):
            yield reason
        if (before := stored.settings if (stored := job.stored(provenance)) else {}) != job.settings:
            keys = _changed_keys(before, job.settings)
            named = (job.fingerprinted if key == "fingerprint" else f"`{key}`" for key in keys)
            yield f"{', '.join(named) or 'its settings'} changed"
        for path in sorted(provenance["inputs"].keys() ^ set(job.all_inputs)):
            yield f"{path} is {'no longer' if path in provenance['inputs'] else 'now'} among its inputs"
        for path in job.all_inputs:
            if isinstance(job, Geometry) and not (job.root / path).exists():
                yield from self._without_activations(self._jobs.making(path), job, provenance)
            elif self.why_outdated(path):
                yield f"{path} is outdated"
            elif self._stored(path).checksum != provenance["inputs"][path]:
                yield f"{path} has changed"
        if reason := job.stale_reason(provenance):
            yield reason

    def _without_activations(self, gone: Activations, job: Job, provenance: Mapping[str, Any]) -> Iterator[str]:
        """Yields why measurements are outdated, when their activations have been deleted.

        Activations are large, and may be deleted once measured. Their measurements record what they were made from.
        """
        for path in gone.all_inputs:
            if self.why_outdated(path):
                yield f"{path} is outdated"
        model, loading = gone.model, gone.loading
        (card,), (samples,) = gone.inputs["models"], gone.inputs["samples"]
        expected = self._stored(card).provenance["models"][model] | {
            key: value for key, value in vars(loading).items() if key != "device" and value != "auto"
        }
        ran_as = provenance["models"].get(model, {})
        if any(ran_as.get(key) != value for key, value in expected.items()):
            yield "the model changed"
        if reason := gone.stale_reason(provenance):
            yield reason
        if provenance["datasets"] != self._stored(samples).provenance["datasets"]:
            yield "the data changed"
        measured, drawn = (
            pq.read_table(path, columns=["sample"])["sample"] for path in (job.output(), job.root / samples)
        )
        if set(measured.unique().to_pylist()) != set(drawn.to_pylist()[slice(*gone.samples)]):
            yield "it holds other samples"

    def _stored(self, path: str) -> parquet.Footer:
        footer = self._footer(path)
        assert footer, "only asked of a file that is up to date"
        return footer

    def _read_footer(self, name: str) -> parquet.Footer | None:
        """Returns a file's footer, or None if it is damaged.

        A large file is checked by the job that reads it, and not at every start.
        """
        path = self._jobs.root / name
        try:
            footer = parquet.read_footer(path)
        except InputError:
            return None
        is_large = path.stat().st_size > LARGEST_CHECKED_BYTES
        if not footer.provenance.keys() >= FOOTER_KEYS or not (is_large or parquet.is_intact(path, footer)):
            return None
        parquet.check_format(path, footer)
        return (
            None
            if footer.provenance["kind"] == "receipt" and parquet.changed_attachments(path, footer.provenance)
            else footer
        )


def _changed_keys(before: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[str]:
    for key, value in now.items():
        if key in ("entry", "loading") and key in before:
            yield from _changed_keys(before[key], value)
        elif key in before and before[key] != value:
            yield key
