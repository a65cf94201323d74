"""Taking the shards of releases that had no reply store into it, so that nothing in them is computed again."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from visual_depth.errors import InputError
from visual_depth.experiments.question import Asked
from visual_depth.experiments.shard import Shard
from visual_depth.requests import Chain, Reply, key_of
from visual_depth.store import parquet
from visual_depth.store.job import stored_job
from visual_depth.store.parquet import Row
from visual_depth.store.replies import FOLDER
from visual_depth.store.schemas import ANY_VARIANT
from visual_depth.store.versions import known_fault

NAMING_COLUMNS = [column for column in ("sample", "form", "repeat", *ANY_VARIANT) if column != "section"]


def take_in(root: Path) -> None:
    """Must come before any job, since Snakemake deletes an output before it remakes it."""
    for path in sorted([*root.glob("generations/*/*/*/[!.]*.parquet"), *root.glob("cache/unfinished/*/*.parquet")]):
        with suppress(InputError):  # A damaged shard has nothing to give.
            footer = parquet.read_footer(path)
            provenance, name = footer.provenance, f"from-{footer.checksum[:20]}"
            if "engine_version" in provenance or known_fault(provenance):
                continue
            folder = root / FOLDER / provenance["settings"]["model"] / provenance["settings"]["dataset"]
            if footer.rows and not (folder / f"{name}.parquet").exists() and (job := stored_job(root, path)):
                shard = Shard.of(job)
                shard.store.add(_replies(shard, pq.read_table(path).to_pylist()), provenance, name)


def _replies(shard: Shard, rows: list[Row]) -> dict[str, Reply]:
    named = defaultdict(list)
    for row in rows:
        named[_name(row)].append(row)
    replies: dict[str, Reply] = {}
    for sample, asked in shard.asked():
        for each in asked:
            if own := named.get(_name({"sample": sample.id, "form": each.form, **each.columns})):
                replies.setdefault(key_of(each.request), _reply(each, own))
    return replies


def _name(row: Mapping[str, Any]) -> tuple[object, ...]:
    return tuple(map(row.get, NAMING_COLUMNS))


def _reply(asked: Asked, rows: list[Row]) -> Reply:
    """From its row, or a chain from the row of each section."""
    parts, texts = [row["token_ids"] for row in rows], [row["text"] for row in rows]
    if isinstance(strategy := asked.request.strategy, Chain) and not strategy.staged:
        # Only the sections of a free chain were stored as text, and only they are ever read.
        parts, texts = parts[:1], [" ".join(f"<{row['section']}> {row['text']}" for row in rows)]
    measures = {key: rows[0][key] for key in ("image_tokens", "text_tokens", "first_token_kl", "letter_mass")}
    return Reply(parts, texts, **measures)
