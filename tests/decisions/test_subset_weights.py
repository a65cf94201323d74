"""The draw takes subsets in turn, whatever their sizes. The statistics must undo that."""

import numpy as np
import polars as pl
import pytest

from data.sample_files import entry, png, write
from decisions.made_up_study import Study
from decisions.simulated_cuts import confirmed_on_subsets
from visual_depth.stats.summaries import Subsets
from visual_depth.store import parquet
from visual_depth.study.samples import Samples
from visual_depth.study.stage import Tables


def test_the_samples_file_records_the_size_of_every_subset_drawn_or_not(tmp_path):
    sizes = {"common": 9, "rare": 2, "rarer": 1}
    for number, subset in enumerate(name for name, size in sizes.items() for _ in range(size)):
        write(tmp_path / "photos" / subset / f"{number}.png", png(number))
    dataset = entry("folder", tmp_path / "photos", limit=2)
    files = {"root": tmp_path, "outputs": {"samples": "samples.parquet"}}
    Samples(entry=dataset, split="evaluation", task="caption", seed=0, **files).run()
    footer = parquet.verified(tmp_path / "samples.parquet")
    assert (footer.rows, footer.provenance["subset_sizes"]) == (2, sizes)


@pytest.mark.parametrize(
    ("sizes", "shares", "n"),
    [
        ([9100] + [100] * 9, [0.9] + [1] * 9, 300),
        # The draw mostly misses the one subset that matters.
        ([9000] + [5] * 200, [0.5] + [1] * 200, 80),
    ],
)
def test_small_easy_subsets_do_not_confirm_a_bad_cut(sizes, shares, n):
    assert confirmed_on_subsets(sizes, shares, n, trials=60) <= 0.05


def test_a_small_hard_subset_does_not_hide_a_good_cut():
    assert confirmed_on_subsets([9900, 100], [1, 0.5], n=400, trials=10) == 1


def test_weights_follow_the_samples_that_a_stage_ran_on():
    subsets = Subsets({"d": {"1": "a", "2": "b", "3": "a", "4": "c"}}, {"d": {"a": 8, "b": 2, "c": 5}})
    rows = pl.LazyFrame({"model": "m", "dataset": list("dddde"), "sample": list("11231")})
    weighed = subsets.weigh(rows).collect()
    assert weighed["weight"].to_list() == pytest.approx([1.2, 1.2, 0.6, 1.2, 1])
    assert weighed["undrawn_weight"].to_list() == pytest.approx([1.5] * 4 + [0])


def lopsided(root, subsets=("common", "rare"), **footer):
    """At cut 6, one in fourteen of the common subset's answers changes, and none of the rare one's."""
    study = Study(root, 2800)
    study.base("truncation", "short")
    study.scores("truncation", "short", (np.arange(study.n) % 28 != 0) * 1.0, cut=6)
    study.drawn("short", np.resize(subsets, study.n), **footer)
    return study


def test_the_recommendation_and_the_tables_describe_the_source(tmp_path):
    study = lopsided(tmp_path, subset_sizes={"common": 18_000, "rare": 2000})
    row = study.recommend()["short", False]
    assert not row["confirmed"] and "93.6%" in row["note"]
    Tables(stage="truncation", seed=0, root=tmp_path, inputs={"results": ["scores/truncation/m/short.parquet"]}).run()
    assert pl.read_parquet(tmp_path / "tables/truncation.parquet")["mean"].item() == pytest.approx(1 - 0.9 / 14)


def test_claims_describe_the_source(tmp_path):
    study = Study(tmp_path, 40)
    for target in (1, 2):
        study.scores("substitution", "short", np.arange(40) % 2 * 1.0, modality="image", source=0, target=target)
    study.drawn("short", np.resize(["common", "rare"], 40), subset_sizes={"common": 900, "rare": 100})
    assert study.claim("image_interchangeable")["value"] == pytest.approx(0.1)
