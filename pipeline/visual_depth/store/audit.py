"""Whether each stored file is what it was when written, and still follows from its inputs."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from visual_depth.errors import InputError
from visual_depth.store import parquet
from visual_depth.store.schemas import SCHEMAS
from visual_depth.store.versions import NAMED_BY_VERSION, is_superseded, known_fault

State = Literal["sound", "stale", "damaged", "missing input"]
# Results that wait to be taken up again are checked when they are.
NOT_AUDITED = ("cache/earlier/",)
DRAWN = ("figures/*.png", "figures/*.pdf", "report.html")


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
    """Paths are relative to the results folder, so it can be moved or copied."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._findings: dict[str, Finding] = {}

    def everything(self) -> list[Finding]:
        stored = [self.of(name) for name in self._names("**/*.parquet") if not name.startswith(NOT_AUDITED)]
        attached = {each.path: each for finding in stored for each in self._attachments(finding)}
        unvouched = [
            Finding(name, "stale", "nothing records what it was made from", (self._root / name).stat().st_size)
            for pattern in DRAWN
            for name in self._names(pattern)
            if name not in attached
        ]
        return [*stored, *attached.values(), *unvouched]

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
        state, reason = self._state(footer)
        provenance = footer.provenance
        return Finding(name, state, reason, size, provenance["stage"], footer.rows, footer.checksum, provenance)

    def _state(self, footer: parquet.Footer) -> tuple[State, str | None]:
        provenance = footer.provenance
        if provenance["format_version"] > parquet.FORMAT_VERSION:
            raise InputError(f"{self._root} was written by a newer visual-depth: upgrade to audit it")
        # An older file lacks the columns that came later.
        if [each for each in SCHEMAS[provenance["kind"]] if each.name in footer.schema.names] != list(footer.schema):
            return "damaged", f"its columns are not those of {provenance['kind']}"
        present = {name: sum_ for name, sum_ in provenance["inputs"].items() if (self._root / name).exists()}
        if not provenance.get("transient_inputs"):
            for name in sorted(provenance["inputs"].keys() - present):
                return "missing input", f"{name} is gone"
        if is_superseded(provenance) and provenance["stage"] not in NAMED_BY_VERSION:
            return "stale", f"it was made by version {provenance['stage_version']} of {provenance['stage']}"
        if fault := known_fault(provenance):
            return "stale", fault
        for name, checksum in present.items():
            # A file that was damaged since does not taint what was made from it while it was whole.
            source = self.of(name)
            if source.state == "stale" or (source.state != "damaged" and source.checksum != checksum):
                return "stale", f"{name} {'is stale' if source.checksum == checksum else 'has changed'}"
        return "sound", None

    def _attachments(self, owner: Finding) -> Iterator[Finding]:
        """The files that `owner` vouches for, such as an adapter's weights or a figure."""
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
