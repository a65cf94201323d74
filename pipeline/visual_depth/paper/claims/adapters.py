"""Claims about distillation: what the adapters recover, and at what cost."""

import numpy as np
import polars as pl

from visual_depth.paper.claims.evidence import (
    AGREEMENT,
    AGREEMENT_OF_ANY_FORM,
    IS_CUT,
    QUALITY,
    SMALLEST_EFFECT,
    At,
    Means,
    Results,
    ratio,
    rise,
)
from visual_depth.stats.bounds import Floats
from visual_depth.stats.weights import weighted_mean
from visual_depth.workflow.status import Finding

SMALLEST_CV_DROP = 0.01
NEEDS = "the recovery stage"


def _at_cuts(results: Results, stage: str, value: pl.Expr = AGREEMENT) -> pl.LazyFrame:
    return results[stage].with_columns(value=value).filter(IS_CUT)


def recovery(results: Results) -> Finding:
    means = Means(results, _at_cuts(results, "recovery"), ["adapted"], NEEDS)
    finding = means.judge(lambda at: [(at(adapted=True) - at(adapted=False))[:, 0]], above=SMALLEST_EFFECT)
    style = results["recovery"].filter(control="style_only").group_by("adapted").agg(value=weighted_mean(AGREEMENT))
    if len(levels := style.drop_nulls().sort("adapted").collect()["value"]) == 2:
        return finding.noting(f"Style alone, an adapter at cut 0, gains {levels[1] - levels[0]:.2f}.")
    return finding


def recovery_grows(results: Results) -> Finding:
    means = Means(results, _at_cuts(results, "recovery").filter(adapted=True), ["cut"], NEEDS)
    return means.judge(lambda at: [rise(at(), means.levels("cut"), "trained cuts")], above=SMALLEST_EFFECT)


def captions_recover_more(results: Results) -> Finding:
    scores = _at_cuts(results, "recovery").filter(pl.col("task") != "choice")
    needs = "recovery on a caption dataset and on a short-answer dataset"
    means = Means(results, scores, ["task", "adapted"], needs)

    def regained(at: At, task: str) -> Floats:
        before, after = (at(task=task, adapted=adapted)[:, 0] for adapted in (False, True))
        return ratio(after - before, 1 - before, SMALLEST_EFFECT)

    finding = means.judge(lambda at: [regained(at, "caption") - regained(at, "short")], above=SMALLEST_EFFECT)
    if finding.value is None:
        return finding.noting("The cuts cost one of the tasks nothing.")
    captions, short = (regained(means.observed, task)[0] for task in ("caption", "short"))
    return finding.noting(f"Loss regained: captions {captions:.0%}, short answers {short:.0%}.")


def decoding_stabilises(results: Results) -> Finding:
    scores = _at_cuts(results, "decoding", AGREEMENT_OF_ANY_FORM)
    means = Means(results, scores, ["adapted", "cut", "strategy"], "the decoding stage")
    shape = (-1, len(means.levels("cut")), len(means.levels("strategy")))

    def drop(at: At) -> list[Floats]:
        before, after = (at(adapted=adapted).reshape(shape) for adapted in (False, True))
        drops = ratio(before.std(2), before.mean(2)) - ratio(after.std(2), after.mean(2))
        # A cut whose mean is 0 has no CV.
        return [ratio(np.nansum(drops, axis=1), np.isfinite(drops).sum(1))]

    return means.judge(drop, above=SMALLEST_CV_DROP)


def frontier_shift(results: Results) -> Finding:
    scores = _at_cuts(results, "recovery", QUALITY)
    means = Means(results, scores, ["adapted", "cut"], NEEDS)
    cuts = np.arange(len(means.levels("cut")))

    def over_the_frontier(at: At) -> list[Floats]:
        """Merged adapters cost nothing, so equal cost is the same cut; the frontier may also use a cheaper one."""
        return [(at(adapted=True) - np.maximum.accumulate(at(adapted=False), axis=1)).mean(1)]

    def over_each_stop(at: At) -> list[Floats]:
        """Against unadapted cuts that go no deeper than some cut, which the frontier is at least as good as."""
        return [(at(adapted=True) - at(adapted=False)[:, cuts.clip(max=deepest)]).mean(1) for deepest in cuts]

    finding = means.judge(over_the_frontier, above=SMALLEST_EFFECT, implied=over_each_stop)
    leads = (
        _at_cuts(results, "cost", QUALITY)
        .filter(pl.col("method") != "cut")
        .drop_nulls("value")
        .join(
            scores.filter(adapted=True).select("dataset", "sample", "cut", ours="value"),
            ["dataset", "sample", "cut"],
        )
        .group_by("method")
        .agg(lead=weighted_mean(pl.col("ours") - pl.col("value")))
    )
    for method, lead in leads.drop_nulls().sort("method").collect().iter_rows():
        finding = finding.noting(f"Against {method} at equal FLOPs: {lead:+.2f}.")
    return finding
