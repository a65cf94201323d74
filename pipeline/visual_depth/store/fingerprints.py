"""Content hashes of users' files, so that a changed file reruns its jobs and a touched or copied one does not."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from visual_depth.errors import InputError
from visual_depth.store.atomic import atomic
from visual_depth.store.parquet import digest_of, file_digest


def fingerprint(files: Sequence[Path]) -> str | None:
    """Of the files' names and contents. Checkpoints are large, so each hash is kept until its file is written to."""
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
