"""How often the tables' intervals hold the truth. Run this file for docs/statistics.md."""

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from scipy import stats

from visual_depth.stats.bounds import lower_bound
from visual_depth.stats.comparisons import at_equal_cost
from visual_depth.stats.summaries import NOT_NEGATIVE, summarise
from visual_depth.store.schemas import SCHEMAS

WORLDS = {"normal": stats.norm(10), "exponential": stats.expon(), "log-normal": stats.lognorm(1)}


def coverage(world, n, trials):
    values, names = WORLDS[world].rvs(trials * n, random_state=0), np.tile(np.arange(n), trials).astype(str)
    rows = pl.DataFrame({"value": values, "sample": names, "image": names, "trial": np.arange(trials).repeat(n)})
    found, truth = summarise(rows, ["trial"], 0, NOT_NEGATIVE), WORLDS[world].mean()
    return ((found["low"] <= truth) & (found["high"] >= truth)).mean()


def any_false_difference(methods, n, trials):
    """Among methods that are all equally good, how often some interval leaves out 0."""
    rng, pair, wrong = np.random.default_rng(0), {"model": "m", "dataset": "d", "task": "short"}, 0
    named = [pair | {"method": f"M{k}", "setting": f"M{k}()", "adapted": False} for k in range(methods)]
    costs = pl.DataFrame([each | {"gflops": 1.0, "prompt_tokens": 1.0, "entry": ""} for each in named])
    for _ in range(trials):
        rows = [
            each | {"sample": str(index), "image": str(index), "exact_match": float(score)}
            for each in named
            for index, score in enumerate(rng.random(n) < 0.5)
        ]
        table = pl.concat(at_equal_cost(pl.LazyFrame(pa.Table.from_pylist(rows, SCHEMAS["scores"])), costs, 0))
        wrong += ((table["low"] > 0) | (table["high"] < 0)).any()
    return wrong / trials


@pytest.mark.parametrize(("world", "least"), [("normal", 0.95), ("exponential", 0.95), ("log-normal", 0.92)])
@pytest.mark.parametrize("n", [4, 8, 30])
def test_values_without_limits_are_covered_at_small_sizes(world, least, n):
    assert coverage(world, n, 2000) >= least


def test_too_few_images_give_no_interval():
    rows = pl.DataFrame({"value": [2.0], "sample": "a", "image": "a", "trial": 0})
    assert summarise(rows, ["trial"], 0)["mean", "low", "high"].row(0) == (2, None, None)


@pytest.mark.parametrize(("matches", "n"), [(100, 100), (95, 100), (50, 100), (8, 10), (20, 400)])
def test_far_out_in_the_tail_the_bound_is_clopper_pearsons(matches, n):
    scores = (np.arange(n)[:, None] < matches) * 1.0
    exact = stats.beta.ppf(1e-4, matches, n - matches + 1)
    assert exact - 0.003 <= lower_bound(scores, np.ones((n, 1)), 1, 0, 1e-4, 0).item() <= exact + 0.002


@pytest.mark.slow
def test_the_differences_between_methods_hold_together():
    assert any_false_difference(methods=8, n=100, trials=30) <= 0.07


if __name__ == "__main__":
    for world in WORLDS:
        print(f"| {world} |", *(f"{coverage(world, n, 10_000):.1%} |" for n in (4, 8, 30, 100)))
    print(any_false_difference(methods=8, n=100, trials=100))
