"""Exported settings, alone and on a batch of requests, beside the stock model on the same requests."""

from collections.abc import Callable
from functools import partial
from statistics import median
from unittest.mock import patch

from PIL.Image import Image

from benchmarks.workloads import CAPTION
from oracle import Oracle
from visual_depth import FastV, Method, Resolution
from visual_depth.engine.meter import timed
from visual_depth.engine.shipping import CutModel
from visual_depth.engine.vlm import VLM
from visual_depth.families.registry import family_of

TOKENS = 24  # Every reply is made to run this long, so that a setting cannot win by saying less.
ROUNDS = 3
SETTINGS = (FastV(0.5), Resolution(0.5), Resolution(0.25))
STOCK = "stock `generate`"


def table(vlm: VLM, oracle: Oracle, images: list[Image]) -> str:
    """The processor's time counts on both sides."""

    def stock(batch: list[Image]) -> None:
        inputs = oracle.batch([oracle.inputs([image], CAPTION) for image in batch])
        oracle.model.generate(**inputs, do_sample=False, min_new_tokens=TOKENS, max_new_tokens=TOKENS)

    def exported(method: Method, batch: list[Image]) -> None:
        CutModel(vlm, method).generate_batch([([image], CAPTION) for image in batch], TOKENS)

    family = family_of(vlm.model.config.to_dict(), "the model")
    ways = {STOCK: stock, "exported, unchanged": partial(exported, Method())}
    ways |= {f"exported, `{each.label}`": partial(exported, each) for each in SETTINGS if not each.unsuited(family)}
    with patch.object(vlm, "end_tokens", []):
        for way in ways.values():
            way(images[:1])
        columns = [_cells(ways, batch) for batch in (images[:1], images)]
    header = f"| way | s a reply, alone | times faster | s a reply, {len(images)} at once | times faster |"
    return "\n".join(
        [header, "|---" * 5 + "|", *(f"| {name} | {columns[0][name]} | {columns[1][name]} |" for name in ways)]
    )


def _cells(ways: dict[str, Callable[[list[Image]], None]], batch: list[Image]) -> dict[str, str]:
    """The ways take turns, so that a slow spell of the machine hits them all."""
    rounds = [{name: timed(partial(way, batch))[1] for name, way in ways.items()} for _ in range(ROUNDS)]
    cells = {}
    for name in ways:
        seconds = median(times[name] for times in rounds) / 1000 / len(batch)
        ratios = [times[STOCK] / times[name] for times in rounds]
        spread = f"{median(ratios):.1f} ({min(ratios):.1f} to {max(ratios):.1f})"
        cells[name] = f"{seconds:.2f} | {'' if name == STOCK else spread}"
    return cells
