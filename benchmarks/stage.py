"""The truncation stage as the workflow runs it, beside stock `generate` batched over the same samples.

Both make every cut and the three controls, run the vision tower once an image, and start with the model loaded.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import pyarrow.parquet as pq
import torch
from PIL.Image import Image

from benchmarks.instruments import peak_memory, phase_times
from benchmarks.workloads import CAPTION
from in_process import jobs_of
from oracle import Oracle
from visual_depth.backends.engine.instruments import timed
from visual_depth.backends.engine.vlm import VLM
from visual_depth.data.images import open_image
from visual_depth.experiments.cases import StoredSamples
from visual_depth.stages import dispatch, loaded_model
from visual_depth.store.job import Job

NEW_TOKENS = 32
# Each reply by its control or cut, and its sample's place in the draw.
Replies = dict[tuple[str | int, int], list[int]]


@dataclass(frozen=True)
class Comparison:
    stage_ms: float
    phases: dict[str, float]
    peak_bytes: int
    stock_ms: float
    equal: int
    replies: int


def compare(vlm: VLM, oracle: Oracle, photos: list[Image]) -> Comparison:
    with _job(vlm, photos) as job:
        with peak_memory(vlm.model.device.type) as peak, phase_times() as phases:
            _, stage_ms = timed(lambda: dispatch.run(job))
        draw = StoredSamples(job.input("samples"))
        place = {sample.id: index for index, sample in enumerate(draw)}
        rows = pq.read_table(job.output()).to_pylist()
        images = [open_image(sample.images[0]) for sample in draw]
    ours = {(row["control"] or row["cut"], place[row["sample"]]): row["token_ids"] for row in rows}
    stock, stock_ms = timed(lambda: _stock(oracle, images, vlm.layers))
    equal = sum(tokens == ours[key] for key, tokens in stock.items())
    return Comparison(stage_ms, dict(phases), peak[0], stock_ms, equal, len(stock))


@contextmanager
def _job(vlm: VLM, photos: list[Image]) -> Iterator[Job[Any]]:
    """In an empty results folder, so with no stored reply or image feature."""
    with TemporaryDirectory() as folder, patch.object(loaded_model, "load_model", lambda *_, **__: vlm):
        for index, photo in enumerate(photos):
            photo.save(Path(folder, f"{index}.png"))
        dataset = {"name": "photos", "format": "folder", "source": folder, "max_new_tokens": NEW_TOKENS}
        model = {"name": "timed", "source": "already/loaded", "layers": vlm.layers}
        jobs = jobs_of(
            {"results": f"{folder}/.results", "shard_size": len(photos), "models": [model], "datasets": [dataset]}
        )
        job, card = jobs.making("generations/truncation/timed/photos/0.parquet"), jobs.making("models/timed.parquet")
        pinned = {"source": model["source"], "revision": None}
        card.write(card.output(), "model", [[{"layers": vlm.layers}]], models={"timed": pinned})
        dispatch.run(jobs.making(job.inputs["samples"][0]))
        with patch.object(vlm.encoder, "vision_cache"):  # The job sets its own.
            yield job


def _stock(oracle: Oracle, images: list[Image], layers: int) -> Replies:
    count, batch = len(images), oracle.batch([oracle.inputs([image], CAPTION) for image in images])
    replies: Replies = {}

    def run(name: str | int, inputs: dict[str, torch.Tensor], places: list[int]) -> None:
        written = oracle.model.generate(**inputs, do_sample=False, repetition_penalty=1.0, max_new_tokens=NEW_TOKENS)
        for place, tokens in zip(places, written[:, inputs["input_ids"].shape[1] :].tolist(), strict=True):
            replies[name, place] = oracle.up_to_the_end(tokens)

    with oracle.keeping_vision():
        for cut in range(layers + 1):
            with oracle.hiding(oracle.is_image(batch), cut):
                run(cut, batch, list(range(count)))
        run("noise_floor", batch, list(range(count)))
    # With one prompt for all, a wrong image's reply is the next sample's own, and one call serves for no image.
    replies |= {("wrong_image", place): copy(replies[layers, (place + 1) % count]) for place in range(count)}
    run("no_image", oracle.inputs([], CAPTION), [0])
    return replies | {("no_image", place): replies["no_image", 0] for place in range(count)}
