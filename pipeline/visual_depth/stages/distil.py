"""Trains one cut's adapter on base's replies. A killed job goes on from its last checkpoint."""

import random
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import pyarrow.parquet as pq
import torch

from visual_depth.engine.adapters import new_adapter, save_adapter
from visual_depth.engine.distiller import Distiller
from visual_depth.engine.training import Example
from visual_depth.stages import interruption
from visual_depth.stages.job import Job
from visual_depth.stages.progress import report, with_progress
from visual_depth.stages.shard import Shard
from visual_depth.store import parquet
from visual_depth.store.atomic import atomic, remove_drafts
from visual_depth.tasks.prompts import prompt_for, written_form

Item = TypeVar("Item")
Result = TypeVar("Result")
SECONDS_BETWEEN_CHECKPOINTS = 60


def run(job: Job) -> None:
    shard, settings = Shard(job), job.settings
    vlm, cut, folder = shard.vlm, settings["cut"], job.outputs[0].parent
    torch.manual_seed(settings["seed"])
    with new_adapter(vlm, cut, settings["rank"], settings["alpha"], settings["dropout"]) as adapted:
        distiller = Distiller(vlm.decoder, adapted, cut, settings)
        batches = _batches(len(shard.cases.indices), settings["epochs"], settings["batch_size"], settings["seed"])
        _train(shard, distiller, batches)

        steps_per_epoch = len(batches) // settings["epochs"]
        curve = [
            {"step": step + 1, "epoch": step // steps_per_epoch + 1, "loss": loss}
            for step, loss in enumerate(distiller.losses)
        ]
        remove_drafts(folder)
        with atomic(folder) as draft:
            save_adapter(vlm, adapted, draft, cut, shard.model.source)
            attachments = {file.name: parquet.file_digest(file) for file in draft.iterdir()}
            provenance = shard.model.provenance | {"attachments": attachments}
            parquet.write(draft / job.outputs[0].name, "loss", [curve], provenance)
    shutil.rmtree(job.unfinished_folder, ignore_errors=True)


def _batches(samples: int, epochs: int, size: int, seed: int) -> list[list[int]]:
    shuffler = random.Random(seed)
    orders = [shuffler.sample(range(samples), samples) for _ in range(epochs)]
    return [order[start : start + size] for order in orders for start in range(0, samples, size)]


def _train(shard: Shard, distiller: Distiller, batches: list[list[int]]) -> None:
    checkpoint = shard.job.unfinished_folder / "checkpoint.pt"
    if checkpoint.exists():
        distiller.restore(checkpoint)
    remaining, saved = batches[len(distiller.losses) :], time.monotonic()
    with interruption.deferred() as interrupted:
        report(shard.job, f"training from step {len(distiller.losses) + 1} of {len(batches)}")
        for _, examples in zip(with_progress(shard.job, remaining, "steps"), _examples(shard, remaining), strict=True):
            distiller.step(examples)
            if interrupted() or time.monotonic() - saved > SECONDS_BETWEEN_CHECKPOINTS:
                distiller.save(checkpoint)
                saved = time.monotonic()
                if interrupted():
                    interruption.stop()


def _examples(shard: Shard, batches: list[list[int]]) -> Iterator[list[Example]]:
    encoder, form, targets = shard.vlm.encoder, written_form(shard.settings["task"]), _targets(shard)

    def process(batch: list[int]) -> list[tuple[dict[str, torch.Tensor], list[int]]]:
        return [
            (
                encoder.process(case.images, prompt_for(case.sample, form, shard.settings["prompt"])),
                targets[case.sample.id],
            )
            for case in map(shard.cases.__getitem__, batch)
        ]

    for processed in _one_ahead(process, batches):
        yield [Example(encoder.embed(inputs), target) for inputs, target in processed]


def _targets(shard: Shard) -> dict[str, list[int]]:
    """Base's tokens, and the end token if base wrote one. A reply that ran out of tokens is not taught to end."""
    ends, usual_end = shard.vlm.end_tokens, shard.vlm.processor.tokenizer.eos_token_id
    end = usual_end if usual_end in ends else ends[0]
    return {
        row["sample"]: [*row["token_ids"], end][: row["new_tokens"]]
        for path in shard.job.paths("generations/teacher/*/*/*")
        for row in pq.read_table(path, columns=["sample", "token_ids", "new_tokens"]).to_pylist()
    }


def _one_ahead(work: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """Works on the next item while the caller uses this one, so a GPU does not wait for images to decode."""
    with ThreadPoolExecutor(1) as pool:
        pending = [pool.submit(work, item) for item in items[:1]]
        for index in range(len(items)):
            pending += [pool.submit(work, item) for item in items[index + 1 : index + 2]]
            yield pending.pop(0).result()
