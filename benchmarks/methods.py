"""Forty settings over all methods in one sweep, beside each run alone: `python -m benchmarks.methods`.

It counts the process's CPU time, on one thread, so that other work on the machine matters little.
"""

import argparse
import random
import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import chain, islice, zip_longest
from statistics import fmean
from typing import TypeVar

import torch
from PIL.Image import Image

from benchmarks.models import FIVE_TILES, ONE_TILE, SMOLVLM, pictures
from benchmarks.workloads import CAPTION
from visual_depth import Method, load_model
from visual_depth.backends.engine.vlm import VLM
from visual_depth.methods.registry import FOR_KNOWN_FAMILIES, settings_of

Result = TypeVar("Result")
SETTINGS = 40


def forty_settings(layers: int) -> list[Method]:
    """Takes settings from each method's own range in turn. ShortV costs the same in any order of layers."""
    in_turn = chain(*zip_longest(*(settings_of({"use": name}, layers) for name in FOR_KNOWN_FAMILIES)))
    return [each.with_layer_order(range(layers, 0, -1)) for each in islice(filter(None, in_turn), SETTINGS)]


def cpu_seconds(work: Callable[[], Result]) -> tuple[Result, float]:
    start = time.process_time()
    return work(), time.process_time() - start


def compare(vlm: VLM, photo: Image, new_tokens: int, sample: int, seed: int) -> bool:
    """Prints one photo's figures, and gives whether its replies were equal."""
    settings, sweep = forty_settings(vlm.layers), partial(vlm.sweep, [photo], CAPTION, max_new_tokens=new_tokens)
    replies, together = cpu_seconds(partial(sweep, settings))
    chosen = random.Random(seed).sample(range(SETTINGS), sample)
    runs = {index: cpu_seconds(partial(sweep, [settings[index]])) for index in chosen}
    equal = sum(reply.token_ids == replies[index].token_ids for index, ((reply,), _) in runs.items())
    alone = SETTINGS * fmean(seconds for _, seconds in runs.values())
    print(f"together {together:.1f} s, each alone {alone:.1f} s, share {together / alone:.3f}, {equal}/{sample} equal")
    return equal == sample


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.methods", description=__doc__)
    parser.add_argument("--photos", type=int, default=1)
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--sample", type=int, default=SETTINGS, help="settings that run alone, and stand for all")
    parser.add_argument("--tiled", action="store_true", help="five tiles an image, in place of one")
    options = parser.parse_args()
    torch.set_num_threads(1)
    vlm = load_model(SMOLVLM, dtype="float32", device="cpu", processor=FIVE_TILES if options.tiled else ONE_TILE)
    photos = pictures("smolvlm", options.photos)
    vlm.sweep(photos[:1], CAPTION, [Method()], 2)  # Warms up.
    equal = [compare(vlm, photo, options.new_tokens, options.sample, seed) for seed, photo in enumerate(photos)]
    return int(not all(equal))


if __name__ == "__main__":
    sys.exit(main())
