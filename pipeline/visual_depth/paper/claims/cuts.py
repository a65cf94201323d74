"""Claims about the cut model without an adapter: by task, under reasoning, and in cost."""

from dataclasses import replace

import numpy as np
import polars as pl

from visual_depth.paper.claims.evidence import (
    AGREEMENT_OF_ANY_FORM,
    CONTRADICTED,
    INCONCLUSIVE,
    IS_BASE,
    IS_CUT,
    SMALLEST_EFFECT,
    SUPPORTED,
    At,
    Means,
    Results,
    Untestable,
    curve_mean,
    dataset_names,
    ratio,
    truth_or_base,
)
from visual_depth.stats.bounds import Floats
from visual_depth.workflow.status import Finding

# A curve that climbs less than this from the shallowest cut to base says nothing about depth.
LEAST_CLIMB = 0.05
PREFILL_SHARE, LARGEST_BEND = 0.9, 0.05


def task_dependence(results: Results) -> Finding:
    # No cut can be expected to agree with base better than base does with itself.
    noise_floor = pl.col("control").eq_missing("noise_floor")
    ceiling = pl.when(noise_floor.any().over("dataset", "form")).then(noise_floor).otherwise(IS_BASE)
    scores = results["truncation"].filter(IS_CUT | ceiling, pl.col("task") != "short")
    needs = "truncation on a caption dataset and on a choice dataset"
    means = Means(results, scores.with_columns(value=AGREEMENT_OF_ANY_FORM), ["form", "cut"], needs)
    letter, caption = (_depth_needed(means, means.observed, form)[0] for form in ("letter", "caption"))
    if np.isnan(letter + caption):
        raise Untestable("Captions or single tokens agree with base at the shallowest cut already.")
    longer, note = ["caption"], f"Depth needed: single token {letter:.0%}, caption {caption:.0%}"
    index = (
        _depth_needed(means, means.observed, "index_answer")[0] if "index_answer" in means.levels("form") else np.nan
    )
    if np.isnan(index):
        note += ". Index-and-answer replies are left out: their scores do not climb with the cut."
    else:
        longer, note = [*longer, "index_answer"], f"{note}, index and answer {index:.0%}."

    def margins(at: At) -> list[Floats]:
        return [_depth_needed(means, at, form) - _depth_needed(means, at, "letter") for form in longer]

    return means.judge(margins, above=SMALLEST_EFFECT).noting(note)


def _depth_needed(means: Means, at: At, form: str) -> Floats:
    """The share of depth at which agreement arrives, on average: for a step at cut k, about k / layers.

    Scaling each curve from its shallowest cut to base puts metrics with different chance levels on one scale.
    """
    curves, cuts = at(form=form), means.levels("cut", form=form)
    if len(cuts) < 3:
        raise Untestable("Needs at least two cuts short of the full depth.")
    arrived = ratio(curve_mean(curves, cuts) - curves[:, 0], curves[:, -1] - curves[:, 0], LEAST_CLIMB)
    return 1 - arrived * np.ptp(cuts) / cuts[-1]


def reasoning_no_rescue(results: Results) -> Finding:
    answer = truth_or_base(pl.col("choice_match_truth"), pl.col("choice_match"))
    scores = results["reasoning"].with_columns(uncut=IS_BASE, value=pl.coalesce(answer, "semantic_similarity"))
    compared = scores.filter(IS_CUT | (IS_BASE & (pl.col("section") == "answer")))
    needs = "the reasoning stage, with every section of the chain scored at some cut"
    means = Means(results, compared, ["section", "uncut"], needs)

    def effects(at: At) -> tuple[Floats, Floats, list[Floats]]:
        """What direct answers lose, what chains regain, and the summary's lead over each other section."""
        direct, chain, summary, *others = (
            at(section=section, uncut=False)[:, 0]
            for section in ("answer", "conclusion", "summary", "caption", "reasoning")
        )
        return at(uncut=True)[:, 0] - direct, chain - direct, [summary - other for other in others]

    def margins(at: At) -> list[Floats]:
        lost, regained, leads = effects(at)
        return [lost / 2 - regained, *leads]

    lost, regained, leads = effects(means.observed)
    finding = means.judge(margins, above=0).noting(
        f"Cuts cost direct answers {lost[0]:.2f} and chains regain {regained[0]:.2f}; "
        f"summaries lead the next section by {np.min(leads):.2f}."
    )
    if lost[0] < SMALLEST_EFFECT:
        return replace(finding, verdict=INCONCLUSIVE).noting("The cuts leave chains nothing to make up for.")
    return finding


def prefill_saving(results: Results) -> Finding:
    prefill, total = pl.col("prefill_gflops"), pl.col("prefill_gflops") + pl.col("decode_gflops")
    saved = total.last() - total.first()
    line = total.first() + saved * pl.col("cut") / pl.col("cut").last()
    costs = (
        results["costs"]
        .sort("cut")
        .group_by("dataset")
        .agg(
            pl.col("n").first(),
            share=(prefill.last() - prefill.first()) / saved,
            bend=(total - line).abs().max() / saved,
        )
        .drop_nans()
        .collect()
    )
    if costs.is_empty():
        raise Untestable("Needs the cost, truncation or recovery stage, for its token counts.")
    share, bend, n = costs.select(pl.min("share"), pl.max("bend"), pl.sum("n")).row(0)
    return Finding(
        verdict=SUPPORTED if share >= PREFILL_SHARE and bend <= LARGEST_BEND else CONTRADICTED,
        note=f"Cost strays from a straight line by at most {bend:.1%} of the saving. FLOPs are exact counts.",
        dataset=dataset_names(costs),
        value=share,
        low=share,
        high=share,
        n=n,
    )
