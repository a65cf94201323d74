"""Lets configs share a results folder. Each records what it needs, so that none cleans away another's files."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from visual_depth.errors import InputError
from visual_depth.files import atomic, digest_of
from visual_depth.store import replies
from visual_depth.workflow.jobs import Jobs, rule_of

FOLDER = "studies"
FORMAT_VERSION = 1
UNKNOWN = "a config that ran here before such records were kept"


class Needs(NamedTuple):
    record: Path
    config: str
    """The config's path, relative to the results folder."""
    files: set[str]
    pairs: set[tuple[str, ...]]
    """The models and datasets whose replies and image features the config may read."""


def record_needs(jobs: Jobs, config: Path) -> Path:
    """Records what this config currently needs, and returns the record's path."""
    root, folder = jobs.root, jobs.root / FOLDER
    if not folder.exists():
        stored = (path.relative_to(root).as_posix() for path in root.rglob("[!.]*.parquet"))
        if unclaimed := [name for name in stored if name not in jobs.by_output and rule_of(name)]:
            pairs = [path.parts[-2:] for path in (root / replies.FOLDER).glob("*/*/")]
            _write(folder / "earlier.json", UNKNOWN, unclaimed, pairs)
    name = os.path.relpath(config.resolve(), root.resolve())
    _write(own := folder / f"{config.stem}-{digest_of(name)[:8]}.json", name, jobs.by_output, jobs.study.pairs)
    return own


def needs_of_others(own: Path) -> list[Needs]:
    return [_read(path) for path in sorted(own.parent.glob("[!.]*.json")) if path != own]


def _write(path: Path, config: str, files: Iterable[str], pairs: Iterable[Any]) -> None:
    record = {"format_version": FORMAT_VERSION, "config": config, "pairs": sorted(pairs), "files": sorted(files)}
    with atomic(path) as draft:
        draft.write_text(json.dumps(record, indent=1))


def _read(path: Path) -> Needs:
    try:
        record = json.loads(path.read_bytes())
        return Needs(path, record["config"], set(record["files"]), set(map(tuple, record["pairs"])))
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} is damaged: run the config that it is named after, or delete it") from None
