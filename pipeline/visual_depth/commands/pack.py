"""Copies a study's replies, scores and tables into a small folder that can be published, and audited by anyone.

Numbers go out wherever they stand. A text goes out only under a name that is listed here.
"""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from shlex import quote
from typing import Any
from urllib.parse import urlsplit

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
from tqdm import tqdm

from visual_depth.errors import InputError
from visual_depth.files import atomic, without_home
from visual_depth.store import parquet
from visual_depth.workflow.status import CONTENTS, Audit, Finding

FOLDERS = ("costs/", "models/", "samples/", "scores/", "tables/")
# A score's row holds its reply, and so repeats what these hold.
REPEATED = ("_samples.parquet", "/training.parquet", "tables/changes.parquet")
KEPT_ANYWAY = ("tables/geometry_samples.parquet",)
REPLY_COLUMNS = {"text", "base_text", "token_ids"}
# These may name a server, whose address is then replaced.
LABEL_COLUMNS = {"setting", "rival_settings", "entry", "note", "explanation", "others", "source"}
COLUMNS = REPLY_COLUMNS | LABEL_COLUMNS
COLUMNS |= {"model", "dataset", "task", "sample", "image", "subset", "group", "revision", "family", "stage", "form"}
COLUMNS |= {"control", "method", "modality", "strategy", "regime", "section", "adapter", "sources", "runs_in", "rival"}
COLUMNS |= {"metric", "against", "reason", "failure", "state", "outcome", "claim", "statistic", "verdict"}
COLUMNS |= {"latency_source", "rival_shares", "subsets", "weak_subsets", "load"}
# Of a footer: the keys whose value goes out whole, and those whose value is filtered again.
WHOLE = {"kind", "stage", "packages", "code", "made_with", "machine", "subset_sizes", "lengths", "warnings"}
WHOLE |= {"content"}
WHOLE |= {"model", "dataset", "name", "task", "split", "format", "benchmark", "subsets", "source", "embedder"}
WHOLE |= {"revision", "base_revision", "fingerprint", "signature", "software", "weights", "processor", "quantization"}
WHOLE |= {"dtype", "device", "residual", "metric", "minimise", "cuts", "samples", "controls", "loss", "tolerance"}
WHOLE |= {
    "label",
    "use",
    "by",
    "sources",
    "adapter",
    "tower",
    "decoder",
    "detail",
    "order",
    "added_metrics",
    "corpus_metrics",
}
FILTERED = {"settings", "replies", "loading", "bar", "entry", "methods", "first", "second", "then"}
# These map names of the user's to what is filtered again.
BY_NAME = {"models", "datasets", "servers"}
# These name files on the author's disk.
PATH_KEYS = ("source", "embedder", "use", "metric")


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
        copier = _Copier(found, results, draft)
        checksums = {name: copier.copy(name) for name in found}
        listing = {"models": {}, "datasets": {}, **parquet.of_cache("pack"), "inputs": checksums}
        parquet.write(draft / CONTENTS, "receipt", [[{"file": name} for name in found]], listing)
    size = tqdm.format_sizeof(sum(path.stat().st_size for path in folder.rglob("*.parquet")), "B")
    print(f"Wrote {folder}: {len(found):,} files of {size}, with the replies and the samples' ids.")
    print("It has no images, questions, truths, prompts or addresses of servers, but a reply may quote them.")
    print(f"Anyone can check it with: visual-depth audit {quote(str(folder))}")


class _Copier:
    """Copies what may be published of each file."""

    def __init__(self, found: Mapping[str, Finding], results: Path, draft: Path) -> None:
        self._found, self._results, self._draft = found, results, draft
        self._checksums: dict[str, str] = {}
        models = (model for each in found.values() for model in each.provenance["models"].values())
        self._aliases = _aliases(name.rpartition(" at ")[2] for each in models for name in each.get("servers", ()))

    def copy(self, name: str) -> str:
        """Returns a file's checksum in the pack. It is copied after its inputs, since it records theirs."""
        if name not in self._checksums:
            provenance = self._found[name].provenance
            inputs = {each: self.copy(each) for each in provenance["inputs"] if each in self._found}
            public = _public({"replies": self._made_by(provenance), **provenance, "packed": True})
            footer = json.loads(self._anonymous(json.dumps(public, ensure_ascii=False))) | {"inputs": inputs}
            parquet.write(self._draft / name, provenance["kind"], [self._table(name)], footer)
            self._checksums[name] = parquet.read_footer(self._draft / name).checksum
        return self._checksums[name]

    def _made_by(self, provenance: Mapping[str, Any]) -> dict[str, Any]:
        """Returns how the replies behind a file were made, since their own files stay behind."""
        shards = (self._results / name for name in provenance["inputs"] if name.startswith("generations/"))
        maker = next((parquet.read_footer(path).provenance for path in shards if path.exists()), {})
        return {key: maker[key] for key in ("made_with", "machine", "settings") if key in maker}

    def _table(self, name: str) -> pa.Table:
        schema = pq.read_schema(self._results / name)
        columns = [each.name for each in schema if each.name in COLUMNS or pa.types.is_primitive(each.type)]
        table = pl.read_parquet(self._results / name, glob=False, columns=columns)
        for column in LABEL_COLUMNS.intersection(columns):
            texts = table[column].explode() if table[column].dtype.is_nested() else table[column]
            public = {each: self._label(column, each) for each in texts.drop_nulls().unique()}
            own = pl.col(column)
            changed = (
                own.list.eval(pl.element().replace(public)) if table[column].dtype.is_nested() else own.replace(public)
            )
            table = table.with_columns(changed) if public else table
        return table.to_arrow()

    def _label(self, column: str, text: str) -> str:
        public = json.dumps(_public(json.loads(text))) if column == "entry" else _without_paths(text, column)
        return self._anonymous(public)

    def _anonymous(self, text: str) -> str:
        if not self._aliases:
            return text
        longest_first = sorted(self._aliases, key=len, reverse=True)
        return re.sub("|".join(map(re.escape, longest_first)), lambda found: self._aliases[found[0]], text)


def _aliases(endpoints: Iterable[str]) -> dict[str, str]:
    """Numbers the servers, by their endpoints and by the shorter form in a setting's label."""
    urls = sorted({each for each in endpoints if "://" in each})
    forms = ((url, "".join(urlsplit(url)[1:3]).removesuffix("/v1")) for url in urls)
    return {form: f"server {number}" for number, own in enumerate(forms, 1) for form in own}


def _public(value: Any) -> Any:
    """Returns what may be published of a footer, or of a part of one."""
    if isinstance(value, list):
        return list(map(_public, value))
    if not isinstance(value, dict):
        return value if isinstance(value, int | float) else None
    public = {}
    for key, each in value.items():
        if key in BY_NAME:
            public[key] = {name: _public(own) for name, own in each.items()}
        elif key in FILTERED:
            public[key] = _public(each)
        elif key in WHOLE or isinstance(each, int | float):
            public[key] = _without_paths(each, key)
    return public


def _without_paths(value: Any, key: str) -> Any:
    is_path = key in PATH_KEYS and isinstance(value, str) and value.startswith(("/", "~", "."))
    return f"(local) {Path(value).name}" if is_path else without_home(value)
