"""Implements `audit`, which lists every stored file with its state, and `show`, which explains one."""

import json
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from shlex import quote

import polars as pl
import pyarrow.parquet as pq
import yaml
from tabulate import tabulate
from tqdm import tqdm

from visual_depth.commands.clean import DAMAGED
from visual_depth.config.files import load_config
from visual_depth.errors import InputError
from visual_depth.locks import lock
from visual_depth.store.parquet import read_footer
from visual_depth.study.study import Study
from visual_depth.workflow.jobs import Jobs
from visual_depth.workflow.status import CONTENTS, Audit, Finding, Freshness

HEADERS = ("state", "file", "stage", "rows", "size", "made with", "reason")
FIXES = {
    "damaged": "Set it aside with `visual-depth audit RESULTS --repair`, then run the study again.",
    "stale": "Run the study again; what is sound is kept. If the study no longer makes it, use `visual-depth clean`.",
    "missing input": "Run the study again, which remakes the input.",
}
FIRST_ROWS = 5
INPUTS_SHOWN = 8


def audit(results: Path, as_json: bool, config: Path | None = None, strict: bool = False, repair: bool = False) -> int:
    if not results.is_dir():
        raise InputError(f"{results} is not a folder")
    jobs = Jobs(Study(load_config(config)), results) if config else None
    with lock(results) if repair else nullcontext():
        return _audit(results, jobs, as_json, strict, repair)


def _audit(results: Path, jobs: Jobs | None, as_json: bool, strict: bool, repair: bool) -> int:
    findings = Audit(results).everything()
    if not findings:
        raise InputError(f"{results} holds no stored files")
    findings = list(map(Freshness(jobs).applied_to, findings)) if jobs else findings
    states = Counter[str](finding.state for finding in findings)
    if as_json:
        print(json.dumps([vars(finding) | {"mend": FIXES.get(finding.state)} for finding in findings], indent=2))
    else:
        # Whatever needs attention comes last, where it stays on the screen.
        in_order = sorted(findings, key=lambda finding: finding.state != "sound")
        print(tabulate(map(_line, in_order), HEADERS, disable_numparse=True))
        print(f"\n{len(findings)} files:", ", ".join(f"{count} {state}" for state, count in states.items()))
        for state, fix in FIXES.items():
            if states[state] and not (results / CONTENTS).exists() and not (repair and state == "damaged"):
                print(f"{state}: {fix}")
    if repair and (damaged := states.pop("damaged", 0)):
        _set_aside(results, [finding.path for finding in findings if finding.state == "damaged"])
        print(f"Moved {damaged} damaged to {results / DAMAGED}. Run the study again to remake them.", file=sys.stderr)
    return 1 if states["damaged"] or (strict and any(each.state != "sound" for each in findings)) else 0


def _set_aside(results: Path, names: list[str]) -> None:
    for name in names:
        if (results / name).exists():
            target = results / DAMAGED / f"{name}.damaged"
            target.parent.mkdir(parents=True, exist_ok=True)
            (results / name).replace(target)
        if name.startswith("activations/"):  # They are only remade for a measurement that is missing.
            (results / name.replace("activations", "measurements", 1)).unlink(missing_ok=True)


def _line(finding: Finding) -> tuple[object, ...]:
    models = finding.provenance.get("models", {})
    made_with = [
        " ".join(filter(None, [name, (model["revision"] or "")[:7], model.get("dtype"), model.get("device")]))
        for name, model in models.items()
    ]
    origin = made_with[0] if len(models) == 1 else f"{len(models)} models" if models else ""
    size = tqdm.format_sizeof(finding.bytes, "B")
    return finding.state, finding.path, finding.stage, finding.rows, size, origin, finding.reason


def show(file: Path) -> int:
    if not file.is_file():
        raise InputError(f"{file} is not a file")
    file = file.resolve()
    root = _results_folder(file)
    states, name = Audit(root), file.relative_to(root).as_posix()
    finding = states.of(name)
    print(f"{name}: {finding.state}" + (f" ({finding.reason})" if finding.reason else ""))
    if finding.state != "damaged":
        provenance = {key: value for key, value in finding.provenance.items() if key != "inputs"}
        print(f"\nProvenance\n{yaml.safe_dump(provenance, allow_unicode=True, default_flow_style=None)}")
        print("Lineage", name, *_lineage(states, root, name, set()), sep="\n")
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


def _lineage(states: Audit, root: Path, name: str, seen: set[str], indent: str = "  ") -> Iterator[str]:
    inputs = list(states.of(name).provenance.get("inputs", ()))
    for source in inputs[:INPUTS_SHOWN]:
        if not (root / source).exists():
            yield f"{indent}{source} (gone)"
        elif source in seen:
            yield f"{indent}{source} (as above)"
        else:
            seen.add(source)
            yield f"{indent}{source} ({states.of(source).state})"
            yield from _lineage(states, root, source, seen, indent + "  ")
    if len(inputs) > INPUTS_SHOWN:
        yield f"{indent}and {len(inputs) - INPUTS_SHOWN} more"


def _first_rows(file: Path) -> str:
    stored = pq.ParquetFile(file)
    readable = [name for name in stored.schema_arrow.names if name not in ("images", "values")]
    rows = pl.scan_parquet(file, glob=False).select(readable).head(FIRST_ROWS).collect()
    filled = rows.select(column for column in rows.columns if rows[column].count())
    return filled.glimpse(return_type="string", max_items_per_column=FIRST_ROWS).split("\n", 2)[2]
