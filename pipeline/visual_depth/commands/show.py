"""Explains one stored file."""

from collections.abc import Iterator
from pathlib import Path
from shlex import quote

import polars as pl
import pyarrow.parquet as pq
import yaml

from visual_depth.errors import InputError
from visual_depth.store.parquet import read_footer
from visual_depth.workflow.status import Audit

FIRST_ROWS = 5
INPUTS_SHOWN = 8


def show(file: Path) -> int:
    if not file.is_file():
        raise InputError(f"{file} is not a file")
    file = file.resolve()
    root = _results_folder(file)
    audit, name = Audit(root), file.relative_to(root).as_posix()
    finding = audit.of(name)
    print(f"{name}: {finding.state}" + (f" ({finding.reason})" if finding.reason else ""))
    if finding.state != "damaged":
        provenance = {key: value for key, value in finding.provenance.items() if key != "inputs"}
        print(f"\nProvenance\n{yaml.safe_dump(provenance, allow_unicode=True, default_flow_style=None)}")
        print("Lineage", name, *_lineage(audit, root, name, set()), sep="\n")
        print(f"\nFirst of {finding.rows:,} rows\n{_first_rows(file)}")
    if name.startswith("cache/"):
        print("\nTo rebuild it, delete it: the next job that needs it makes it again.")
    else:
        print(f"\nTo rebuild it:\n  rm {quote(str(file))}\n  visual-depth run --config YOUR.yaml RESULTS/{quote(name)}")
        print("with RESULTS written as in that config.")
    return 1 if finding.state == "damaged" else 0


def _results_folder(file: Path) -> Path:
    for folder in file.parents:
        if (folder / "models").is_dir() or (folder / "samples").is_dir():
            return folder
    read_footer(file)  # A file on its own, with nothing to check its inputs against.
    return file.parent


def _lineage(audit: Audit, root: Path, name: str, seen: set[str], indent: str = "  ") -> Iterator[str]:
    inputs = list(audit.of(name).provenance.get("inputs", ()))
    for source in inputs[:INPUTS_SHOWN]:
        if not (root / source).exists():
            yield f"{indent}{source} (gone)"
        elif source in seen:
            yield f"{indent}{source} (as above)"
        else:
            seen.add(source)
            yield f"{indent}{source} ({audit.of(source).state})"
            yield from _lineage(audit, root, source, seen, indent + "  ")
    if len(inputs) > INPUTS_SHOWN:
        yield f"{indent}and {len(inputs) - INPUTS_SHOWN} more"


def _first_rows(file: Path) -> str:
    stored = pq.ParquetFile(file)
    readable = [name for name in stored.schema_arrow.names if name not in ("images", "values")]
    rows = pl.scan_parquet(file, glob=False).select(readable).head(FIRST_ROWS).collect()
    filled = rows.select(column for column in rows.columns if rows[column].count())
    return filled.glimpse(return_type="string", max_items_per_column=FIRST_ROWS).split("\n", 2)[2]
