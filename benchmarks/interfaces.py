"""Each Python interface beside stock transformers on the same replies, and a whole reply beside OpenVINO's tower."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from PIL.Image import Image

from benchmarks.models import smolvlm_with
from oracle import Oracle
from visual_depth import Cut, Method, Sample, ToMe, apply, compare, load_cut
from visual_depth.backends.engine.instruments import timed
from visual_depth.backends.engine.vlm import VLM
from visual_depth.store.identity import write_record

QUESTION = "Which bar is the highest? Answer briefly."
ANSWER_TOKENS = 4
# For a square image.
TILES = {1: {"do_image_splitting": False}, 5: {"size": {"longest_edge": 1024}}, 17: {}}
STOCK = "stock"


class Case(NamedTuple):
    tiles: int
    tokens: int


CASES = [Case(tiles, tokens) for tiles in TILES for tokens in (1, 256)]


def stock_reply(oracle: Oracle, image: Image, tokens: int) -> None:
    """Asks the stock model for a reply of just so many tokens, with the processor's time."""
    inputs = oracle.inputs([image], QUESTION)
    oracle.model.generate(**inputs, do_sample=False, min_new_tokens=tokens, max_new_tokens=tokens)


def in_turns(ways: dict[str, Callable[[Image], object]], images: Sequence[Image]) -> dict[str, list[float]]:
    """Returns each way's seconds for each image. The ways take turns, so that a slow spell hits them all."""
    rounds = [{name: timed(partial(way, image))[1] / 1000 for name, way in ways.items()} for image in images]
    return {name: [times[name] for times in rounds] for name in ways}


def ratio(slow: Sequence[float], fast: Sequence[float]) -> str:
    ratios = [one / other for one, other in zip(slow, fast, strict=True)]
    return f"{median(ratios):.2f}" + f" ({min(ratios):.2f} to {max(ratios):.2f})" * (len(ratios) > 1)


def chart_table(source: str, dtype: str, charts: Sequence[Image]) -> Iterator[str]:
    """Times a whole reply at the model's own resolution. The first chart only warms each way up."""
    vlm, oracle = smolvlm_with({}, "cpu", dtype, source)
    vlm.end_tokens, tower = [], _openvino_tower(oracle)
    tiles = {id(chart): oracle.inputs([chart], QUESTION)["pixel_values"].shape[1] for chart in charts}
    ways = {
        "visual-depth": lambda chart: vlm.sweep([chart], QUESTION, [Method()], ANSWER_TOKENS),
        "stock transformers": partial(stock_reply, oracle, tokens=ANSWER_TOKENS),
        f"OpenVINO {version('openvino')}, the tower alone": lambda chart: [tower() for _ in range(tiles[id(chart)])],
    }
    seconds = {name: times[1:] for name, times in in_turns(ways, charts).items()}
    yield f"| a chart of {sorted(set(tiles.values()))} tiles | seconds | of our time |\n|---|---|---|"
    for name, own in seconds.items():
        yield f"| {name} | {median(own):.2f} | {ratio(own, seconds['visual-depth'])} |"


def _openvino_tower(oracle: Oracle) -> Callable[[], object]:
    """Compiles the tower's layers with OpenVINO's defaults, and returns a call of them on one tile."""
    import openvino

    class Layers(torch.nn.Module):
        def __init__(self, layers: Any) -> None:
            super().__init__()
            self.layers = layers

        def forward(self, states: torch.Tensor) -> torch.Tensor:
            for layer in self.layers:
                states = layer(states, None)
            return states

    tower = Oracle.load(oracle.model.name_or_path).model.model.vision_model
    tile = torch.randn(1, tower.embeddings.num_patches, tower.config.hidden_size)
    converted = openvino.convert_model(
        Layers(tower.encoder.layers).eval(), example_input=tile, input=[list(tile.shape)]
    )
    return partial(openvino.compile_model(converted, "CPU"), tile.numpy())


def interface_rows(source: str, dtype: str, case: Case, images: Sequence[Image], with_compare: bool) -> str:
    """Times each interface on the same replies as stock `generate`, after each has answered once without an image."""
    vlm, oracle = smolvlm_with(TILES[case.tiles], "cpu", dtype, source)
    squares = [image.resize((max(image.size),) * 2) for image in images]
    with TemporaryDirectory() as folder:
        write_record(Path(folder), source=source, cut=vlm.layers, dtype=dtype, processor=TILES[case.tiles])
        exported = load_cut(folder, device="cpu")
    vlm.end_tokens = exported._backend.end_tokens = []

    def applied(image: Image) -> None:
        undo = apply(oracle.model, oracle.processor, ToMe(1.0))  # It runs our loop over the tower, and merges nothing.
        stock_reply(oracle, image, case.tokens)
        undo()

    vlm.sweep([], QUESTION, [Method()], 2)
    exported.generate([], QUESTION, 2)
    oracle.generate(oracle.inputs([], QUESTION), max_new_tokens=2)
    ways = {
        STOCK: partial(stock_reply, oracle, tokens=case.tokens),
        "sweep": lambda image: vlm.sweep([image], QUESTION, [Method()], case.tokens),
        "load_cut": lambda image: exported.generate([image], QUESTION, case.tokens),
        "apply": applied,
    }
    stock, *others = in_turns(ways, squares).values()
    compared = _compare_ratio(vlm, squares[0], case.tokens, median(stock)) if with_compare else ""
    cells = [source.split("-")[1], *map(str, case), f"{median(stock):.2f}", *(ratio(stock, own) for own in others)]
    return f"| {' | '.join([*cells, compared])} |"


def _compare_ratio(vlm: VLM, image: Image, tokens: int, stock_seconds: float) -> str:
    """Holds `compare` against a stock reply for each reply with an image that it asked for or timed."""
    replies, time = 3, vlm.time  # Base, the setting, and base again for the noise floor.

    def counting(*given: Any) -> Any:
        nonlocal replies
        replies += len(timings := time(*given))
        return timings

    sample = Sample(id="a", images=[image], question=QUESTION)
    with patch.object(vlm, "time", counting):
        _, spent = timed(lambda: compare(vlm, [sample], [Cut(vlm.layers - 1)], task="short", max_new_tokens=tokens))
    return f"{replies * stock_seconds / (spent / 1000):.2f}"


INTERFACE_HEADER = (
    "| model | tiles | tokens | stock s | `sweep`, times as fast | `load_cut` | `apply` | `compare` |\n"
    + "|---" * 8
    + "|"
)
