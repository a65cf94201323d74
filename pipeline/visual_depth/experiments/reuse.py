"""Activations, adapters and costs that outlive a change which the model cannot see, such as a corrected answer.

Before a run, each such result that is about to be remade is set aside under a key of what the model was really given.
Its job looks there first.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from visual_depth.data.prompts import forms_of
from visual_depth.errors import InputError
from visual_depth.experiments.calibration import layer_order
from visual_depth.experiments.cases import StoredSamples, turn_of
from visual_depth.files import atomic, digest_of
from visual_depth.store import parquet
from visual_depth.store.job import Job, stored_job
from visual_depth.store.replies import model_key
from visual_depth.store.versions import RULE_VERSIONS, known_fault

RULES = ("activations", "distil", "cost", "method_costs")
FOLDER = "cache/earlier"
UNFINISHED = "cache/unfinished"
# What a job reads of base's generations.
BASE_COLUMNS = ["sample", "form", "token_ids", "image_tokens", "text_tokens", "new_tokens"]


def set_aside(job: Job[Any]) -> None:
    """As hard links, which take no room. Where a file system has none, the result is simply made again."""
    path = job.output()
    with suppress(InputError, OSError):
        provenance = parquet.verified(path).provenance
        key = provenance.get("content") or ((older := stored_job(job.root, path)) and content_key(older))
        if key and not known_fault(provenance):
            with atomic(_place(job) / key) as draft:
                draft.mkdir()
                for name in (path.name, *provenance.get("attachments", ())):
                    os.link(path.with_name(name), draft / name)


def earlier_result(job: Job[Any]) -> Path | None:
    if job.rule not in RULES or not _place(job).is_dir():
        return None
    return next((_place(job) / content_key(job)).glob("*.parquet"), None)


def discard(job: Job[Any]) -> None:
    shutil.rmtree(_place(job), ignore_errors=True)


def _place(job: Job[Any]) -> Path:
    return job.root / FOLDER / digest_of(job.output().relative_to(job.root).as_posix())


def restore(job: Job[Any], earlier: Path) -> None:
    """Writes the earlier result as this job's own."""
    before, output = parquet.verified(earlier).provenance, job.output()
    name, now = job.settings.model, job.provenance()
    pinned = job.footers[job.input("models")].provenance["models"][name]
    kept = {key: value for key, value in before.items() if key not in now or key == "packages"}
    for attached in before.get("attachments", ()):
        with atomic(output.with_name(attached)) as draft:
            shutil.copyfile(earlier.with_name(attached), draft)
    provenance = now | kept | {"models": {name: before["models"][name] | pinned}, "content": earlier.parent.name}
    parquet.write(output, before["kind"], parquet.row_groups(earlier), provenance)
    discard(job)


def unfinished_folder(job: Job[Any]) -> Path:
    """Where a job keeps its work so far. Only one that gives the model the same will find it."""
    return job.root / UNFINISHED / content_key(job)


def content_key(job: Job[Any]) -> str:
    pinned = parquet.read_footer(job.input("models")).provenance["models"][job.settings.model]
    rule, model = [job.rule, RULE_VERSIONS[job.rule]], model_key(pinned, job.settings.loading)
    return digest_of([rule, job.settings.model_dump(mode="json"), model, *_seen(job)])


def _seen(job: Job[Any]) -> Iterator[str]:
    draw = StoredSamples(job.input("samples"))
    for index in range(len(draw))[slice(*getattr(job.settings, "samples", [None]))]:
        sample = draw[index]
        turns = [turn_of(sample, form, job.settings).content for form in forms_of(sample, job.settings.task)]
        yield digest_of([sample.id, turns])
    if order := layer_order(job.paths("calibration")):
        yield str(order)
    for path in sorted(job.paths("generations")):
        rows = pq.read_table(path, columns=[*BASE_COLUMNS, "control"]).to_pylist()
        yield digest_of([row for row in rows if row["control"] == "base"])
