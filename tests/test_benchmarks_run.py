"""The benchmarks are too slow for the tests, so the headline's code runs here on a tiny model, untimed."""

from benchmarks import stage
from oracle import Oracle
from tiny_models import LAYERS, picture


def test_the_stage_and_its_batched_baseline_give_the_same_replies(tiny_folder):
    folder = tiny_folder("llava")
    found = stage.compare({"source": str(folder)}, Oracle.load(folder), [picture(seed) for seed in range(3)], "short")
    assert found.equal == found.replies == 3 * (LAYERS + 1 + 3)
    assert found.rule_seconds.keys() >= {"truncation", "score", "fig_truncation"}
