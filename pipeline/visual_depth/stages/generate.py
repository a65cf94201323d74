"""Runs every generating stage: looks its requests up in the reply store, computes the rest, and writes the shard."""

from collections.abc import Iterator, Sequence
from typing import Any

from visual_depth.errors import InputError
from visual_depth.experiments.rows import rows_of
from visual_depth.experiments.shard import Shard
from visual_depth.requests import key_of
from visual_depth.spec.jobs import Generating
from visual_depth.stages.progress import Progress, report
from visual_depth.store import parquet, replies
from visual_depth.store.job import Job
from visual_depth.store.replies import Arithmetic
from visual_depth.store.versions import RULE_VERSIONS

# Their images are held at once. It is more than any wave takes, and bounds the memory of a very large shard.
SAMPLES_IN_MEMORY = 256


def run(job: Job[Generating]) -> None:
    shard, name = Shard.of(job), job.settings.model
    keys = set(shard.keys())
    facts, stored = shard.store.best_stock(keys)
    if keys - stored:
        facts = _compute(shard, keys)
    elif keys:
        report(job, f"all {len(keys):,} replies were stored")
    models = {name: {**(facts or {}), **shard.pinned}}
    rows = _rows(shard, Arithmetic.of(facts)) if facts else iter(())
    job.write(job.output(), "generations", rows, models=models, engine_version=RULE_VERSIONS["replies"])


def _compute(shard: Shard, keys: set[str]) -> dict[str, Any]:
    """Stores each wave as it finishes, so a killed job loses at most one. Gives the facts of the loaded model."""
    from visual_depth.backends.engine.generate import generate
    from visual_depth.stages.loaded_model import LoadedModel

    model, store = LoadedModel(shard.job, shard.draw[shard.indices[0]]), shard.store
    missing = keys - store.keys_among(keys, Arithmetic.of(model.facts))
    report(shard.job, f"{len(keys) - len(missing):,} replies stored, {len(missing):,} new")
    progress, pieces = Progress(shard.job, len(missing), "replies"), []
    for indices in _in_parts(shard.indices):
        key_by_request = {each.request: key_of(each.request) for _, asked in shard.asked(indices) for each in asked}
        for wave in generate(model.vlm, [request for request, key in key_by_request.items() if key in missing]):
            done = {key_by_request[request]: reply for request, reply in wave.items()}
            if done:
                pieces.append(store.add(done, model.provenance))
                missing -= done.keys()
                progress.advance(len(done))
    replies.merge(pieces)
    return model.facts


def _rows(shard: Shard, arithmetic: Arithmetic) -> Iterator[list[parquet.Row]]:
    for indices in _in_parts(shard.indices):
        samples = [(sample, [(each, key_of(each.request)) for each in asked]) for sample, asked in shard.asked(indices)]
        keys = {key for _, asked in samples for _, key in asked}
        found = shard.store.read(keys, arithmetic)
        if keys - found.keys():
            raise InputError(f"replies vanished from {shard.store.folder} while this job ran: run it again")
        for sample, asked in samples:
            yield list(rows_of(sample, [(each, found[key]) for each, key in asked], shard.job.settings))


def _in_parts(indices: Sequence[int]) -> list[Sequence[int]]:
    return [indices[start : start + SAMPLES_IN_MEMORY] for start in range(0, len(indices), SAMPLES_IN_MEMORY)]
