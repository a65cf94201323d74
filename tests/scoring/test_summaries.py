import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from scipy import stats

from visual_depth.names import STRATEGIES
from visual_depth.paper.decoding import variation
from visual_depth.paper.recovery import with_paired_gains
from visual_depth.paper.substitution import by_gap
from visual_depth.stats import summaries
from visual_depth.stats.summaries import summarise
from visual_depth.store.schemas import SCHEMAS

PAIR = {"model": "m", "dataset": "d", "task": "short"}


def scores(rows):
    rows = [{**PAIR, "image": row["sample"], "form": "short", **row} for row in rows]
    return pl.LazyFrame(pa.Table.from_pylist(rows, SCHEMAS["scores"]))


def values(numbers, images, group=0):
    samples = map(str, range(len(numbers)))
    return pl.DataFrame({"value": numbers, "sample": samples, "image": map(str, images), "group": group})


def test_intervals_cover_the_true_mean_95_times_in_100():
    rng = np.random.default_rng(0)
    found = summarise(pl.concat(values(rng.normal(size=100), range(100), trial) for trial in range(600)), ["group"], 0)
    assert ((found["low"] < 0) & (found["high"] > 0)).mean() >= 0.95


def test_more_questions_on_the_same_images_do_not_narrow_the_interval():
    numbers = np.random.default_rng(0).normal(size=20)
    once = summarise(values(numbers, range(20)), ["group"], 0)
    repeated = summarise(values(numbers.repeat(5), np.arange(20).repeat(5)), ["group"], 0)
    assert repeated["mean", "low", "high"].row(0) == pytest.approx(once["mean", "low", "high"].row(0))
    assert (once["n"].item(), repeated["n"].item()) == (20, 100)


def test_an_interval_depends_on_the_seed_but_not_on_row_order():
    rows = values(np.random.default_rng(0).normal(size=30), np.arange(30) // 2)
    assert summarise(rows, ["group"], 0).equals(summarise(rows.reverse(), ["group"], 0))
    assert not summarise(rows, ["group"], 0).equals(summarise(rows, ["group"], 1))


def test_gains_are_paired():
    frame = scores(
        {"sample": str(index), "cut": 3, "adapted": adapted, "bleu": index % 2 * 0.8 + 0.1 * adapted}
        for index in range(400)
        for adapted in (False, True)
    )
    summary = with_paired_gains(summaries.summarise_scores(frame, ["control", "cut", "adapted"], 0), frame, 0)
    # Only what 400 images may have missed is in doubt: up to 0.9% of them could lose or gain everything.
    paired = pytest.approx((0.1, 0.1 - 0.0092 * 1.1, 0.1 + 0.0092 * 0.9), abs=0.001)
    assert summary["gain", "gain_low", "gain_high"].rows() == [(None,) * 3, paired]


@pytest.mark.parametrize(("matches", "n"), [(0, 8), (8, 8), (15, 16), (50, 100)])
def test_the_interval_on_matches_is_clopper_pearsons(matches, n):
    found = summarise(values((np.arange(n) < matches) * 1.0, range(n)), ["group"], 0, limits=(0, 1))
    exact = stats.binomtest(matches, n).proportion_ci()
    assert found["low", "high"].row(0) == pytest.approx(tuple(exact), abs=0.02)


def test_an_interval_holds_its_mean_when_cosines_are_negative():
    low, mean, high = summarise(values([-0.2] * 20, range(20)), ["group"], 0, (0, 1))["low", "mean", "high"].row(0)
    assert low == pytest.approx(mean) and mean < high


def test_gap_curves_leave_out_image_cells_at_the_last_state():
    frame = scores(
        {"sample": "a", "modality": modality, "source": source, "target": target, "exact_match": float(target == 2)}
        for modality in ("image", "text")
        for source, target in ((0, 1), (1, 2), (0, 2))
    )
    assert by_gap(frame, 0)["modality", "gap", "mean"].rows() == [
        ("image", 1, 0),
        ("text", 1, 0.5),
        ("text", 2, 1),
    ]


def test_gap_curves_leave_out_keep_last_at_the_last_state():
    frame = scores(
        {"sample": "a", "control": "keep_last", "modality": "text", "source": target - 1, "target": target}
        | {"exact_match": float(target == 2)}
        for target in (1, 2)
    )
    assert by_gap(frame, 0)["gap", "mean"].rows() == [(1, 0)]


@pytest.mark.parametrize(("means", "cv"), [([1, 1, 1, 1, 6], 1.0), ([0.5] * 5, 0.0), ([0.0] * 5, None)])
def test_variation_is_the_population_form(means, cv):
    keys = {**PAIR, "cut": 1, "adapted": False, "metric": "bleu", "against": "base"}
    assert variation(pl.DataFrame({**keys, "strategy": STRATEGIES, "mean": means}))["cv"].item() == cv
