"""The whole `snakemake` command for a cut sweep, beside stock `generate` batched over the same samples.

Both make every cut and the three controls, and run the vision tower once an image. The baseline starts with its model
loaded, and ends with token ids. The command starts from nothing, and ends with scores, tables and the figure.
"""

import json
import subprocess
import sys
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import polars as pl
import torch
from PIL.Image import Image

from benchmarks.instruments import usage_by_rule
from benchmarks.workloads import CAPTION
from oracle import Oracle
from visual_depth.backends.engine.instruments import timed
from visual_depth.config.files import BUNDLE
from visual_depth.data.images import open_image
from visual_depth.data.stored_samples import StoredSamples

NEW_TOKENS = 32
# Each reply by its control or cut, and its sample's place in the draw.
Replies = dict[tuple[str | int, int], list[int]]


@dataclass(frozen=True)
class Comparison:
    command_ms: float
    rule_seconds: dict[str, float]
    stock_ms: float
    equal: int
    replies: int


def compare(model: dict[str, Any], oracle: Oracle, photos: list[Image], task: str = "caption") -> Comparison:
    """Times a stage beside stock `generate`. `model` is its config entry, and the task `short` needs no embedder."""
    with TemporaryDirectory() as folder:
        for index, photo in enumerate(photos):
            photo.save(Path(folder, f"{index}.png"))
        results = Path(folder, ".results")
        dataset = {"name": "photos", "format": "folder", "source": folder, "max_new_tokens": NEW_TOKENS}
        dataset |= {"task": task, "prompt": CAPTION}
        config = {"results": str(results), "models": [{"name": "timed", **model}], "datasets": [dataset]}
        Path(folder, ".study.json").write_text(json.dumps(config))
        command = [sys.executable, "-m", "snakemake", "fig_truncation", "--configfile", f"{folder}/.study.json"]
        _, command_ms = timed(lambda: subprocess.run(command, cwd=BUNDLE, check=True, capture_output=True))

        draw = StoredSamples(results / "samples/photos/evaluation.parquet")
        place = {sample.id: index for index, sample in enumerate(draw)}
        rows = pl.read_parquet(results / "generations/truncation/timed/photos/*.parquet").to_dicts()
        images = [open_image(sample.images[0]) for sample in draw]
        seconds = dict(usage_by_rule(results)["rule", "seconds"].rows())
    ours = {(row["control"] or row["cut"], place[row["sample"]]): row["token_ids"] for row in rows}
    stock, stock_ms = timed(lambda: _stock(oracle, images, max(row["cut"] for row in rows)))
    equal = sum(tokens == ours[key] for key, tokens in stock.items())
    return Comparison(command_ms, seconds, stock_ms, equal, len(stock))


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
