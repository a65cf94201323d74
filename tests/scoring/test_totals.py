import numpy as np
import polars as pl
import pytest

from visual_depth.stats.summaries import summarise_totals


def totals(truths, texts, per_image=1):
    pair = {"model": "m", "dataset": "d", "task": "short", "cut": 3, "yes_no_accuracy_truth": 0.0}
    rows = [
        pair | {"sample": str(n), "image": str(n // per_image), "truth": [truth], "text": text}
        for n, (truth, text) in enumerate(zip(truths, texts, strict=True))
    ]
    return summarise_totals(pl.LazyFrame(rows), ["cut"], 0, None).rows_by_key("metric", named=True, unique=True)


def test_a_reply_that_is_neither_word_misses_a_yes():
    found = totals(["Yes"] * 5 + ["no"] * 3, ["Yes.", "yes, one", "No", "A dog", "", "Yes", "no", "Maybe"])
    means = {metric: row["mean"] for metric, row in found.items()}
    assert means == pytest.approx({"precision": 2 / 3, "recall": 2 / 5, "f1": 1 / 2})


def test_a_model_that_never_says_yes_has_no_precision():
    assert {metric: row["mean"] for metric, row in totals(["yes", "no"], ["no", "no"]).items()} == {
        "recall": 0,
        "f1": 0,
    }


def test_f1s_interval_covers_it_when_an_images_questions_fail_together():
    random, covered = np.random.default_rng(0), 0
    for _ in range(100):
        is_yes, is_right = random.random(120) < 0.5, np.repeat(random.random(20) < 0.8, 6)
        row = totals(*(np.where(each, "yes", "no").tolist() for each in (is_yes, is_yes == is_right)), 6)["f1"]
        covered += row["low"] <= 0.8 <= row["high"]
    assert covered >= 93
