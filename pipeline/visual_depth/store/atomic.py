"""Files and folders that appear whole or not at all."""

import glob
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a hidden path to write a file or a folder at, which takes `path`'s place on success."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.draft")
    try:
        yield draft
        # A full disk may only show itself when the data is flushed.
        for file in draft.iterdir() if draft.is_dir() else [draft]:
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
