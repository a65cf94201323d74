"""The file that says which model and setting an adapter or an export belongs to."""

import json
from pathlib import Path
from typing import Any

from visual_depth.errors import InputError

RECORD = "visual_depth.json"
VERSION = 2


def write_record(folder: Path, **fields: Any) -> None:
    (folder / RECORD).write_text(json.dumps({"format_version": VERSION, **fields}, indent=2))


def read_record(folder: Path) -> dict[str, Any]:
    try:
        record = json.loads((folder / RECORD).read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{folder} has no readable {RECORD}: {error}") from None
    if record["format_version"] > VERSION:
        raise InputError(f"{folder} was written by a newer visual-depth: upgrade to read it")
    return record
