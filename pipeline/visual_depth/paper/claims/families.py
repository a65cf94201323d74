"""The one claim that compares models."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
import polars as pl

from visual_depth.paper.claims.finding import CONTRADICTED, INCONCLUSIVE, SUPPORTED, Finding, Untestable, curve_mean
from visual_depth.paper.claims.means import At, Means
from visual_depth.paper.claims.results import AGREEMENT, IS_BASE, Results
from visual_depth.stats.bounds import Floats
from visual_depth.stats.summaries import IS_VARIANT

BEST, WORST = "llava", "internvl"


def across_models(results: Results, first_four: Mapping[tuple[str, Callable[[Results], Finding]], str]) -> Finding:
    """`first_four` holds the verdicts, by model and test, on the claims that are said to hold in every model."""
    if len(results.models()) < 2:
        return Finding(note="Needs several models.")
    # Any one of these, or the ranking, would contradict the whole, so they share its error rate.
    strictly = replace(results, parts_of=len(first_four) + 1)
    try:
        finding = _ranking(strictly)
    except Untestable as why:
        finding = Finding(note=str(why))
    disputed = [key for key, verdict in first_four.items() if verdict == CONTRADICTED]
    upheld = sum(test(strictly.of(model)).verdict == CONTRADICTED for model, test in disputed)
    supported = list(first_four.values()).count(SUPPORTED)
    if upheld:
        finding = replace(finding, verdict=CONTRADICTED)
    elif finding.verdict == SUPPORTED and supported < len(first_four):
        finding = replace(finding, verdict=INCONCLUSIVE)
    return finding.noting(
        f"Of the {len(first_four)} verdicts on the first four claims, {supported} are supported and "
        f"{len(disputed)} contradicted" + (f", {upheld} of them even allowing for their number." if disputed else ".")
    )


def _ranking(results: Results) -> Finding:
    scores = results["truncation"].filter(IS_VARIANT | IS_BASE)
    on_every_model = pl.col("model").n_unique().over("dataset", "sample") == pl.col("model").n_unique()
    needs = "truncation of a LLaVA and an InternVL model on the same samples, to rank the families"
    shared = scores.filter(on_every_model).with_columns(value=AGREEMENT)
    means = Means(results, shared, ["model", "cut"], needs)

    # LLaVA-NeXT is a LLaVA.
    named = results["models"].select("model", pl.col("family").str.replace(f"^{BEST}.*", BEST)).collect()
    ranked = named.filter(pl.col("model").is_in(means.levels("model"))).sort("model")
    families = dict(ranked.group_by("family").agg("model").sort("family").iter_rows())
    if not {BEST, WORST} <= families.keys():
        raise Untestable(f"Needs {needs}.")

    def agreement(at: At) -> dict[str, Floats]:
        return {
            family: np.mean([curve_mean(at(model=m), means.levels("cut", model=m)) for m in models], axis=0)
            for family, models in families.items()
        }

    def margins(at: At) -> list[Floats]:
        others = agreement(at)
        best, worst = others.pop(BEST), others.pop(WORST)
        return [best - worst, *(margin for other in others.values() for margin in (best - other, other - worst))]

    levels = ", ".join(f"{family} {level[0]:.2f}" for family, level in agreement(means.observed).items())
    return means.judge(margins, above=0).noting(f"Mean agreement over the cuts: {levels}.")
