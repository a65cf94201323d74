"""The one claim that compares models."""

from dataclasses import replace

import numpy as np
import polars as pl

from visual_depth.measures.summaries import IS_VARIANT
from visual_depth.verdicts.claims.finding import (
    CONTRADICTED,
    INCONCLUSIVE,
    SUPPORTED,
    Finding,
    Means,
    Untestable,
    curve_mean,
)
from visual_depth.verdicts.claims.results import AGREEMENT, IS_BASE, Results

BEST, WORST = "llava", "internvl"


def across_models(results: Results, first_four: list[str]) -> Finding:
    """`first_four` holds every model's verdicts on the claims that are said to hold in all of them."""
    if len(results.models()) < 2:
        return Finding(note="Needs several models.")
    try:
        finding = _ranking(results)
    except Untestable as why:
        finding = Finding(note=str(why))
    verdicts = {finding.verdict, *first_four}
    verdict = next(each for each in (CONTRADICTED, INCONCLUSIVE, SUPPORTED) if each in verdicts)
    return replace(finding, verdict=verdict).noting(
        f"Of the {len(first_four)} verdicts on the first four claims, {first_four.count(SUPPORTED)} are "
        f"supported and {first_four.count(CONTRADICTED)} contradicted."
    )


def _ranking(results: Results) -> Finding:
    scores = results["truncation"].filter(IS_VARIANT | IS_BASE)
    on_every_model = pl.col("model").n_unique().over("dataset", "sample") == pl.col("model").n_unique()
    needs = "truncation of a LLaVA and an InternVL model on the same samples, to rank the families"
    shared = scores.filter(on_every_model).with_columns(value=AGREEMENT)
    means = Means(shared, ["model", "cut"], results.seed, needs)

    # LLaVA-NeXT is a LLaVA.
    named = results["models"].select("model", pl.col("family").str.replace(f"^{BEST}.*", BEST)).collect()
    ranked = named.filter(pl.col("model").is_in(means.levels("model"))).sort("model")
    agreement = {
        family: np.mean([curve_mean(means.at(model=m), means.levels("cut", model=m)) for m in models], axis=0)
        for family, models in ranked.group_by("family").agg("model").sort("family").iter_rows()
    }
    if not {BEST, WORST} <= agreement.keys():
        raise Untestable(f"Needs {needs}.")
    margins = [agreement[BEST] - other for family, other in agreement.items() if family != BEST]
    margins += [other - agreement[WORST] for family, other in agreement.items() if family != WORST]
    levels = ", ".join(f"{family} {level[0]:.2f}" for family, level in agreement.items())
    return means.judge(np.min(margins, axis=0), above=0).noting(f"Mean agreement over the cuts: {levels}.")
