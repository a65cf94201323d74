"""The intervals, on images that are drawn again from the published scores. Run this file for docs/statistics.md."""

from functools import cache
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from visual_depth.paper.claims import findings
from visual_depth.paper.claims.evidence import Results
from visual_depth.stats.bounds import mean_interval, varies
from visual_depth.stats.summaries import GAIN_LIMITS, LIMITS, SCORE_COLUMNS, UNWEIGHTED

SCORES = Path(__file__).parents[2] / "docs" / "results" / "smolvlm-pilot" / "scores"
CLAIMS = {
    findings.recovery: "recovery",
    findings.recovery_grows: "recovery",
    findings.frontier_shift: "recovery",
    findings.captions_recover_more: "recovery",
    findings.text_not_interchangeable: "substitution",
    findings.image_interchangeable: "substitution",
    findings.task_dependence: "truncation",
    findings.decoding_stabilises: "decoding",
}


@cache
def published(stage):
    tables = [pl.read_parquet(path) for path in sorted(SCORES.glob(f"{stage}/*/*.parquet"))]
    return pl.concat(tables, how="diagonal_relaxed").with_columns(**UNWEIGHTED)


@cache
def populations():
    """Each metric's values by image at each cut, and their differences from the cut before, with their limits."""
    found = []
    for rows in published("truncation").filter(pl.col("control").is_null()).partition_by("model", "dataset", "form"):
        for column, (metric, _) in SCORE_COLUMNS.items():
            if column not in rows.columns or rows[column].null_count() or rows["image"].n_unique() < 30:
                continue
            by_cut = rows.pivot("cut", index="image", values=column, aggregate_function="mean").drop("image")
            found += [(values, LIMITS[metric]) for values in by_cut.to_numpy().T]
            found += [(values, GAIN_LIMITS[metric]) for values in np.diff(by_cut.to_numpy()).T]
    return [each for each in found if np.ptp(each[0]) > 1e-6]


def simulate(chosen, n, trials):
    """Gives each population's coverage, and each interval's width over Student's wherever the values vary."""
    rng, covered, widths = np.random.default_rng(n), [], []
    for population, limits in chosen:
        drawn = rng.choice(population, (n, trials))
        low, high = mean_interval(drawn, np.ones_like(drawn), np.ones(trials), limits, 0)
        covered.append(((low <= population.mean()) & (population.mean() <= high)).mean())
        student = 2 * stats.t.ppf(0.975, n - 1) * stats.sem(drawn)
        widths.append((high - low)[varies(drawn)] / student[varies(drawn)])
    return np.array(covered), np.concatenate(widths)


def judged(claim, rows):
    return claim(Results({CLAIMS[claim]: rows.lazy(), "cost": rows.clear().lazy()}, 0, 0.1))


def claim_coverage(claim, model, n, trials):
    """Each dataset has `n` images, so the truth is the statistic on a study in which all images count alike."""
    rows, rng = published(CLAIMS[claim]).filter(model=model), np.random.default_rng(n)
    images = rows.select("dataset", "image").unique().sort("dataset", "image")
    truth = judged(claim, rows.with_columns(weight=1 / pl.col("image").n_unique().over("dataset"))).value
    covered = 0
    for _ in range(trials):
        drawn = pl.concat(own[rng.integers(len(own), size=n)] for own in images.partition_by("dataset"))
        study = rows.join(drawn.with_row_index("copy"), ["dataset", "image"])
        found = judged(claim, study.with_columns(pl.col("image", "sample") + pl.col("copy").cast(pl.String)))
        covered += (found.low is None or found.low <= truth) and (found.high is None or truth <= found.high)
    return covered / trials


@pytest.mark.parametrize("n", [30, 100])
def test_intervals_on_real_scores_cover_and_are_near_students(n):
    covered, widths = simulate(populations()[::9], n, 200)
    assert len(covered) > 40 and covered.mean() >= 0.93 and np.median(covered) >= 0.95
    assert widths.max() <= 1.3 + 1e-9 and np.median(widths) < 1.2


def test_the_claim_of_recovery_has_an_interval_near_the_paired_students():
    rows = published("recovery").filter(model="smolvlm-256m", dataset="flickr8k")
    cut = rows.filter(pl.col("control").is_null(), pl.col("cut") < pl.max("cut"))
    pairs = cut.pivot("adapted", index="image", values="semantic_similarity", aggregate_function="mean")
    student = stats.ttest_rel(pairs["true"], pairs["false"]).confidence_interval()
    found = judged(findings.recovery, rows)
    assert len(pairs) >= 30
    assert 1 <= (found.high - found.low) / (student.high - student.low) <= 1.3 + 1e-9


@pytest.mark.parametrize("model", ["smolvlm-256m", "smolvlm-500m"])
def test_a_difference_of_two_shares_of_the_depth_stays_within_its_range(model):
    found = judged(findings.task_dependence, published("truncation").filter(model=model))
    assert -1 <= found.low < found.value < found.high <= 1


@given(st.lists(st.floats(0, 1), min_size=4, max_size=60), st.sampled_from([(0, 1), (0, np.inf)]))
def test_an_interval_stays_within_its_limits_and_near_its_values(values, limits):
    column = np.array(values)[:, None]
    low, high = mean_interval(column, np.ones_like(column), np.ones(1), limits, 0)
    assert low >= 0 and high <= (1 if limits[1] == 1 else 7 * column.max() + 1e-12)


if __name__ == "__main__":
    for n in (30, 100):
        covered, widths = simulate(populations(), n, 500)
        print(f"{n} images, {len(covered)} populations: {covered.mean():.1%} covered, width {np.median(widths):.2f}")
        print(f"under 93%: {(covered < 0.93).sum()}, the worst at {covered.min():.0%}")
    for claim in CLAIMS:
        rates = (claim_coverage(claim, f"smolvlm-{size}", 30, 200) for size in ("256m", "500m"))
        print(claim.__name__, *(f"{rate:.1%}" for rate in rates), flush=True)
