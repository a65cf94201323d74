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
ROUNDS = 4  # The first warms up.


def replies_per_second(vlm: VLM, oracle: Oracle, images: list[Image]) -> dict[str, list[float]]:
    """Each way's rate in each round. The ways take turns, so that a slow spell of the machine hits them all."""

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
        rounds = [{name: 1000 * len(images) / timed(way)[1] for name, way in ways.items()} for _ in range(ROUNDS)]
    return {name: [rates[name] for rates in rounds[1:]] for name in ways}
