"""Copies a study's replies, scores and tables into a small folder that can be published, and audited by anyone."""

from collections.abc import Mapping
from pathlib import Path
from shlex import quote
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from tqdm import tqdm

from visual_depth.errors import InputError
from visual_depth.files import atomic, without_home
from visual_depth.store import parquet
from visual_depth.workflow.status import CONTENTS, Audit, Finding

FOLDERS = ("costs/", "models/", "samples/", "scores/", "tables/")
# A score's row holds its reply, and so repeats what these hold.
REPEATED = ("_samples.parquet", "/training.parquet")
KEPT_ANYWAY = ("tables/geometry_samples.parquet",)
# The dataset's own content, and what would give it away.
WITHHELD = ("images", "question", "choices", "truth", "prompt", "doc", "system", "messages")
# These name files on the author's disk.
PATH_KEYS = ("source", "images", "embedder")


def pack(results: Path, folder: Path) -> None:
    if folder.exists() and any(folder.iterdir()):
        raise InputError(f"{folder} is not empty: name a new folder")
    audit, names = Audit(results), (path.relative_to(results).as_posix() for path in results.rglob("[!.]*.parquet"))
    wanted = sorted(
        name for name in names if name.startswith(FOLDERS) and (name in KEPT_ANYWAY or not name.endswith(REPEATED))
    )
    found = {name: audit.of(name) for name in wanted}
    if not any(name.startswith(("scores/", "tables/")) for name in found):
        raise InputError(f"{results} holds no scores or tables: name the `results` folder of a study that has run")
    for each in (each for each in found.values() if each.state != "sound"):
        raise InputError(
            f"{results / each.path} is {each.state}: {each.reason}. `visual-depth audit` says how to fix it"
        )
    with atomic(folder.resolve()) as draft:
        checksums: dict[str, str] = {}
        for name in found:
            _copy(name, found, results, draft, checksums)
        listing = {"models": {}, "datasets": {}, **parquet.of_cache("pack"), "inputs": checksums}
        parquet.write(draft / CONTENTS, "receipt", [[{"file": name} for name in found]], listing)
    size = tqdm.format_sizeof(sum(path.stat().st_size for path in folder.rglob("*.parquet")), "B")
    print(
        f"Wrote {folder}: {len(found):,} files of {size}, with no images, questions or truths. Replies may quote them."
    )
    print(f"Anyone can check it with: visual-depth audit {quote(str(folder))}")


def _copy(name: str, found: Mapping[str, Finding], results: Path, draft: Path, checksums: dict[str, str]) -> None:
    """Copies a file into the pack after its inputs, since it must record their new checksums."""
    if name in checksums:
        return
    provenance, table = found[name].provenance, pq.read_table(results / name)
    inputs = [each for each in provenance["inputs"] if each in found]
    for each in inputs:
        _copy(each, found, results, draft, checksums)
    left_out = [each for each in provenance["inputs"] if each not in found and (results / each).exists()]
    makers = [parquet.read_footer(results / each).provenance for each in left_out if each.startswith("generations/")]
    made_by = {key: makers[0][key] for key in ("made_with", "machine", "settings") if makers and key in makers[0]}
    own = {key: value for key, value in provenance.items() if key != "reads"} | {"replies": made_by, "packed": True}
    table = table.drop_columns([column for column in WITHHELD if column in table.column_names])
    if provenance["kind"] == "model":
        table = pa.Table.from_pylist(_without_paths(table.to_pylist()), table.schema)
    packed = _without_paths(own) | {"inputs": {each: checksums[each] for each in inputs}}
    parquet.write(draft / name, provenance["kind"], [table], packed)
    checksums[name] = parquet.read_footer(draft / name).checksum


def _without_paths(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: _without_paths(each, name) for name, each in value.items()}
    if isinstance(value, list):
        return [_without_paths(each, key) for each in value]
    is_path = key in PATH_KEYS and isinstance(value, str) and value.startswith(("/", "~", "."))
    return f"(local) {Path(value).name}" if is_path else without_home(value)
