"""Writes files atomically, and hashes their content."""

import glob
import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from visual_depth.errors import InputError


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a hidden path to write a file or a folder at, which takes `path`'s place on success."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.draft")
    try:
        yield draft
        # A full disk may only show itself when the data is flushed.
        for file in filter(Path.is_file, [draft, *draft.rglob("*")]):
            with file.open("r+b") as written:
                os.fsync(written.fileno())
        if draft.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        draft.replace(path)
    finally:
        _remove(draft)


def remove_drafts(path: Path) -> None:
    """Clears what killed writers of `path` left behind."""
    for draft in path.parent.glob(f".{glob.escape(path.name)}.*.draft"):
        _remove(draft)


def _remove(draft: Path) -> None:
    if draft.is_dir():
        shutil.rmtree(draft)
    draft.unlink(missing_ok=True)


def fingerprint(files: Sequence[Path]) -> str | None:
    """Hashes the files' names and contents. Checkpoints are large, so each hash is cached until its file changes."""
    if not files:
        return None
    memo = cache_folder() / f"{digest_of([str(file.resolve()) for file in (files[0], files[-1])])}.json"
    known = json.loads(memo.read_bytes()) if memo.exists() else {}
    try:
        stamps = {stamp(file): file for file in files}
        digests = {key: known.get(key) or file_digest(file) for key, file in stamps.items()}
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}") from None
    if digests != known:
        with suppress(OSError), atomic(memo) as draft:  # A read-only home only costs time.
            draft.write_text(json.dumps(digests))
    return digest_of([(file.name, digests[key]) for key, file in stamps.items()])


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "visual-depth"


def stamp(file: Path) -> str:
    status = file.stat()
    return f"{file}/{status.st_size}/{status.st_mtime_ns}/{status.st_ctime_ns}"


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest_of(value: Any) -> str:
    """Returns a short, stable hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:20]


def without_home(value: Any) -> Any:
    """Replaces the home folder with ~ in all of a value's texts, since results are shared and it names its owner."""
    if isinstance(value, dict):
        return {without_home(key): without_home(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(without_home, value))
    homes = "|".join(re.escape(str(home)) for home in (Path.home(), Path.home().resolve()))
    return re.sub(rf"(?<![\w/.~-])(?:{homes})(?![\w.-])", "~", value) if isinstance(value, str) else value
