"""Migrates the results of earlier releases. Their files are never rewritten, so they open as they always did."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from visual_depth.core.ask import LabeledRequest
from visual_depth.errors import InputError
from visual_depth.requests import Chain, Reply, key_of
from visual_depth.store import parquet
from visual_depth.store.parquet import Row
from visual_depth.store.schemas import ANY_VARIANT
from visual_depth.study.experiment import Experiment
from visual_depth.study.job import Job
from visual_depth.study.reuse import Reusable
from visual_depth.workflow.jobs import JOB_TYPES

# This file marks a results folder as migrated.
MARKER = "cache/format-2"
RULES_OF_FORMAT_1 = {"pruning": "cost", "cost": "cut_costs"}
NAMING_COLUMNS = [column for column in ("sample", "form", "repeat", *ANY_VARIANT) if column != "section"]


def made_by(provenance: Mapping[str, Any]) -> tuple[str, int]:
    """Returns the current name of the rule that made a file, and the version that the rule had then."""
    rule, version = provenance["stage"], provenance["stage_version"]
    if provenance["format_version"] > 1:
        return rule, version
    if rule == "samples":
        # The first release recorded no subsets' sizes. Both misread some tables, and offline ignored a revision.
        entry, is_first = provenance["settings"]["entry"], "reading" not in provenance["settings"]
        return rule, 0 if is_first or entry["format"] == "table" or entry["revision"] else version
    return RULES_OF_FORMAT_1.get(rule, rule), version


def migrate(root: Path) -> None:
    """Keeps what the first release computed. It comes before any job, as Snakemake deletes an output to remake it."""
    if not root.is_dir() or (root / MARKER).exists():
        return
    patterns = ("generations/*/*/*", "cache/unfinished/*", "activations/*/*", "adapters/*/*/*")
    for path in sorted(path for folder in patterns for path in root.glob(f"{folder}/[!.]*.parquet")):
        with suppress(InputError):  # A damaged file has nothing to give.
            job = _job_of_first_release(root, path)
            if isinstance(job, Experiment):
                _import_replies(job)
            elif isinstance(job, Reusable):
                job.set_aside(job.content_key)
    with suppress(OSError):  # A folder that is only read is looked through again.
        (root / MARKER).parent.mkdir(exist_ok=True)
        (root / MARKER).touch()


def _job_of_first_release(root: Path, path: Path) -> Job | None:
    """Returns the job that wrote a model's result, if that file and the inputs that it read are still as they were."""
    provenance = parquet.read_footer(path).provenance
    # The first release did not notice an overflow in float16.
    if "engine_version" in provenance or provenance["settings"].get("loading", {}).get("dtype") == "float16":
        return None
    parquet.verified(path)
    inputs = defaultdict(list)
    for name in provenance["inputs"]:
        inputs[name.partition("/")[0]].append(name)
    outputs = {"file": path.relative_to(root).as_posix()}
    job = JOB_TYPES[made_by(provenance)[0]].stored(provenance, root=root, inputs=inputs, outputs=outputs)
    return job if job and job.provenance()["inputs"] == provenance["inputs"] else None


def _import_replies(job: Experiment) -> None:
    """Copies a job's generations from the first release, which had no reply store, into the store."""
    footer, named = parquet.read_footer(job.output()), defaultdict(list)
    for row in pq.read_table(job.output()).to_pylist():
        named[_name(row)].append(row)
    replies: dict[str, Reply] = {}
    for each in (each for asked in job.asked(job.drawn_samples, job.model_info) for each in asked):
        if rows := named.get(_name({"sample": each.sample.id, "form": each.form, **each.columns})):
            replies.setdefault(key_of(each.request), _reply(each, rows))
    if replies:
        replace(job.store(job.weights), made_by=footer.provenance).add(replies, f"from-{footer.checksum[:20]}")


def _name(row: Mapping[str, Any]) -> tuple[object, ...]:
    return tuple(map(row.get, NAMING_COLUMNS))


def _reply(asked: LabeledRequest, rows: list[Row]) -> Reply:
    """Rebuilds a reply from its stored row, or a chain from the row of each section."""
    parts, texts = [row["token_ids"] for row in rows], [row["text"] for row in rows]
    if isinstance(strategy := asked.request.strategy, Chain) and not strategy.staged:
        # Only the sections of a free chain were stored as text, and only they are ever read.
        parts, texts = parts[:1], [" ".join(f"<{row['section']}> {row['text']}" for row in rows)]
    measures = {key: rows[0][key] for key in ("image_tokens", "text_tokens", "first_token_kl", "letter_mass")}
    return Reply(parts, texts, **measures)
