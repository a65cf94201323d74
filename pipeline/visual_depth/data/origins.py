"""Locates a dataset, at a local path or on the Hub, and opens the tables of its splits."""

import os
import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

from visual_depth.data.rows import BATCH_ROWS, Rows, Table, numbered, open_table
from visual_depth.errors import InputError


@dataclass(frozen=True)
class Hub:
    id: str
    revision: str | None


Origin = Path | Hub


def local_path(source: str) -> Path:
    path = Path(os.path.expanduser(source)).absolute()  # noqa: PTH111 (Path's raises on an unknown user)
    if not path.exists():
        raise InputError(f"the {'file' if path.suffix else 'folder'} {path} does not exist")
    return path


def locate(source: str, revision: str | None) -> Origin:
    """Returns a source as a local path or a Hub dataset.

    A Hub id is `owner/name`, unless `name` ends like a file's or `owner` is a folder here.
    """
    hub_id = re.fullmatch(r"(\w[\w.-]*)/\w[\w.-]*", source, re.ASCII)
    if hub_id and not Path(source).suffix[1:].isalpha() and not Path(hub_id[1]).is_dir():
        return Hub(source, revision)
    return local_path(source)


def visible_files(folder: Path) -> list[Path]:
    """Returns every file below a folder, following links, except hidden files and those in hidden folders."""
    found, seen = [], set()
    for parent, folders, files in os.walk(folder, onerror=_refuse, followlinks=True):
        if (real := Path(parent).resolve()) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX", "@eaDir")))
        found += [Path(parent, name) for name in sorted(files) if not name.startswith(".")]
    return found


def _refuse(error: OSError) -> None:
    raise InputError(f"cannot list the folder {error.filename}: {error.strerror}")


def split_tables(origin: Origin, split: str, config: str | None = None) -> list[Table]:
    """Returns a split's tables, from the Hub or a local copy of its Parquet files. A missing split has none."""
    if isinstance(origin, Hub):
        splits = _load(origin, config)
        name = " ".join(filter(None, (origin.id, config, split)))
        if split not in splits:
            return []
        return [Table(name, None, partial(_hub_rows, splits[split]), lambda: splits[split].column_names)]
    patterns = (f"{split}.parquet", f"{split}-*.parquet", f"{split}/*.parquet")
    files = {path for pattern in patterns for depth in ("", "*/") for path in origin.glob(depth + pattern)}
    return [open_table(path) for path in sorted(files) if not path.name.startswith(".")]


def _load(hub: Hub, config: str | None) -> Any:
    import datasets

    # Offline, `datasets` gives the newest copy in its cache, whatever the revision. So each has a cache of its own.
    cache = Path(datasets.config.HF_DATASETS_CACHE)
    cache /= f"revisions/{quote(hub.revision, safe='')}" if hub.revision else ""
    try:
        return datasets.load_dataset(hub.id, config, revision=hub.revision, cache_dir=str(cache))
    except Exception as error:  # `datasets` and the HTTP clients under it share no base class
        wanted = f"its revision '{hub.revision}'" if hub.revision else "it"
        advice = ". Run `visual-depth prefetch` where the Hub can be reached" * isinstance(error, ConnectionError)
        raise InputError(
            f"'{hub.id}' is no local folder, and the Hub did not provide {wanted}: {error}{advice}"
        ) from None


def _hub_rows(split: Any) -> Rows:
    # As Arrow, images stay the encoded files.
    batches = split.with_format("arrow").iter(BATCH_ROWS)
    return numbered(row for batch in batches for row in batch.to_pylist())
