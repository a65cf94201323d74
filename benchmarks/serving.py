"""An exported cut on a batch of requests, beside the stock model on the same batch."""

from functools import partial
from unittest.mock import patch

from PIL.Image import Image

from benchmarks.workloads import CAPTION
from oracle import Oracle
from visual_depth.engine.meter import timed
from visual_depth.engine.shipping import CutModel
from visual_depth.engine.vlm import VLM

TOKENS = 32  # Every reply is made to run this long, so that a cut cannot win by saying less.
RUNS = 2  # The first warms up.


def replies_per_second(vlm: VLM, oracle: Oracle, images: list[Image]) -> dict[str, float]:
    def stock() -> None:
        oracle.model.generate(
            **oracle.batch([oracle.inputs([image], CAPTION) for image in images]),
            do_sample=False,
            min_new_tokens=TOKENS,
            max_new_tokens=TOKENS,
        )

    requests = [([image], CAPTION) for image in images]
    ways = {"stock": stock}
    for cut in (vlm.layers, vlm.layers // 2):
        ways[f"cut {cut}"] = partial(CutModel(vlm, cut).generate_batch, requests, TOKENS)
    with patch.object(vlm, "end_tokens", []):
        return {name: 1000 * len(images) / min(timed(way)[1] for _ in range(RUNS)) for name, way in ways.items()}
