"""In a search's tables and cards, a setting is compared with base on the samples that it answered."""

from pathlib import Path

import polars as pl
import pytest

from servers.helpers import answer_of, config_for, questions
from servers.test_documents_on_a_server import replying
from visual_depth.cli import main

ROWS = [row | {"answer": "no" if number % 2 else "yes"} for number, row in enumerate(questions(120))]


def said(shade, side, _):
    """Base is wrong on every fifth image. A small image always gets yes, and a tiny one no."""
    if side < 200:
        return "yes" if side > 100 else "no"
    return "yes" if (shade % 2 == 0) != (shade % 5 == 0) else "no"


def f1(samples, side):
    pairs = [(said(number, side, None), ROWS[number]["answer"]) for number in (int(each[1:]) for each in samples)]
    return 2 * pairs.count(("yes", "yes")) / sum(pair.count("yes") for pair in pairs)


def test_a_total_such_as_f1_is_paired_like_a_mean(serve):
    methods = [{"use": "Downscale", "longest_edge": [224, 112, 56]}]
    config = config_for(replying(serve(), said), ROWS, methods, recommendation={"retain": 0.9, "minimise": "tokens"})
    assert answer_of(config)["confirmed"]
    samples = pl.read_parquet("results/tables/methods_samples.parquet")
    kept = dict(pl.read_parquet("results/tables/methods.parquet").filter(metric="f1")["setting", "retained"].rows())
    few, all_of_them = samples.filter(setting="Downscale(112)")["sample"], samples["sample"].unique()
    assert f1(few, 448) != pytest.approx(f1(all_of_them, 448))
    assert kept["Downscale(112)"] == pytest.approx(f1(few, 112) / f1(few, 448))
    assert kept["Downscale(224)"] == 1 and kept["Downscale(56)"] == 0

    for side, unchanged in ((112, f"{f1(few, 448):.3f}"), (56, "")):
        assert main(["export", "results", str(side), "--setting", f"Downscale({side})"]) == 0
        assert f"| `f1` | truth | {unchanged} | " in Path(f"{side}/README.md").read_text()
