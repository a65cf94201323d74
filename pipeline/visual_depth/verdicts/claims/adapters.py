"""Claims about distillation: what the adapters recover, and at what cost."""

import numpy as np
import polars as pl

from visual_depth.verdicts.claims.finding import SMALLEST_EFFECT, Finding, Means, ratio, rise
from visual_depth.verdicts.claims.results import AGREEMENT, AGREEMENT_OF_ANY_FORM, IS_CUT, QUALITY, Results

SMALLEST_CV_DROP = 0.01
NEEDS = "the recovery stage"


def _at_cuts(results: Results, stage: str, value: pl.Expr = AGREEMENT) -> pl.LazyFrame:
    return results[stage].with_columns(value=value).filter(IS_CUT)


def recovery(results: Results) -> Finding:
    means = Means(_at_cuts(results, "recovery"), ["adapted"], results.seed, NEEDS)
    finding = means.judge((means.at(adapted=True) - means.at(adapted=False))[:, 0], above=SMALLEST_EFFECT)
    style = results["recovery"].filter(control="style_only").group_by("adapted").agg(value=AGREEMENT.mean())
    if len(levels := style.drop_nulls().sort("adapted").collect()["value"]) == 2:
        return finding.noting(f"Style alone, an adapter at cut 0, gains {levels[1] - levels[0]:.2f}.")
    return finding


def recovery_grows(results: Results) -> Finding:
    means = Means(_at_cuts(results, "recovery").filter(adapted=True), ["cut"], results.seed, NEEDS)
    return means.judge(rise(means.at(), means.levels("cut"), "trained cuts"), above=SMALLEST_EFFECT)


def captions_recover_more(results: Results) -> Finding:
    scores = _at_cuts(results, "recovery").filter(pl.col("task") != "choice")
    needs = "recovery on a caption dataset and on a short-answer dataset"
    means = Means(scores, ["task", "adapted"], results.seed, needs)
    regained = {}
    for task in ("caption", "short"):
        before, after = (means.at(task=task, adapted=adapted)[:, 0] for adapted in (False, True))
        regained[task] = ratio(after - before, 1 - before, SMALLEST_EFFECT)
    finding = means.judge(regained["caption"] - regained["short"], above=SMALLEST_EFFECT)
    if finding.value is None:
        return finding.noting("The cuts cost one of the tasks nothing.")
    return finding.noting(
        f"Loss regained: captions {regained['caption'][0]:.0%}, short answers {regained['short'][0]:.0%}."
    )


def decoding_stabilises(results: Results) -> Finding:
    scores = _at_cuts(results, "decoding", AGREEMENT_OF_ANY_FORM)
    means = Means(scores, ["adapted", "cut", "strategy"], results.seed, "the decoding stage")
    before, after = (
        # [1 + resamples, cuts, strategies]
        means.at(adapted=adapted).reshape(-1, len(means.levels("cut")), len(means.levels("strategy")))
        for adapted in (False, True)
    )
    drops = ratio(before.std(2), before.mean(2)) - ratio(after.std(2), after.mean(2))
    # A cut whose mean is 0 has no CV.
    drop = ratio(np.nansum(drops, axis=1), np.isfinite(drops).sum(1))
    return means.judge(drop, above=SMALLEST_CV_DROP)


def frontier_shift(results: Results) -> Finding:
    scores = _at_cuts(results, "recovery", QUALITY)
    means = Means(scores, ["adapted", "cut"], results.seed, NEEDS)
    # Merged adapters cost nothing, so equal cost is the same cut; the frontier may also use a cheaper one.
    frontier = np.maximum.accumulate(means.at(adapted=False), axis=1)
    finding = means.judge((means.at(adapted=True) - frontier).mean(1), above=SMALLEST_EFFECT)
    leads = (
        _at_cuts(results, "cost", QUALITY)
        .filter(pl.col("method") != "cut")
        .drop_nulls("value")
        .join(
            scores.filter(adapted=True).select("dataset", "sample", "cut", ours="value"),
            ["dataset", "sample", "cut"],
        )
        .group_by("method")
        .agg(lead=(pl.col("ours") - pl.col("value")).mean())
    )
    for method, lead in leads.drop_nulls().sort("method").collect().iter_rows():
        finding = finding.noting(f"Against {method} at equal FLOPs: {lead:+.2f}.")
    return finding
