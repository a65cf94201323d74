"""Builds the table of every claim, tested on every model, and of the one claim that compares models."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import polars as pl

from visual_depth.paper import cost, geometry
from visual_depth.paper.claims import findings
from visual_depth.paper.claims.evidence import (
    AGREEMENT,
    CONTRADICTED,
    INCONCLUSIVE,
    IS_BASE,
    SUPPORTED,
    At,
    Finding,
    Means,
    Results,
    Untestable,
    curve_mean,
)
from visual_depth.paper.stages import PAPER_STAGES, SCORED, model_cards
from visual_depth.stats.bounds import Floats
from visual_depth.stats.summaries import IS_VARIANT
from visual_depth.study import layout
from visual_depth.study.job import Job, Rule
from visual_depth.study.samples import subsets_of
from visual_depth.study.study import Study

ALL_MODELS = "all models"
# A claim is named after the function that tests it.
STATISTICS = {
    findings.image_stabilises: "margin by which late image entropy is within tolerance and text entropy is not",
    findings.image_interchangeable: "lowest agreement with base at any gap",
    findings.text_not_interchangeable: "fall in agreement from the smallest gap to the largest",
    findings.task_dependence: "share of depth needed beyond a single token's",
    findings.recovery: "gain in agreement with base",
    findings.recovery_grows: "rise in adapted agreement from the shallowest cut to the deepest",
    findings.captions_recover_more: "share of lost agreement regained, captions less short answers",
    findings.decoding_stabilises: "spread of the strategies without adapters less the spread with them",
    findings.prefill_saving: "share of the saved FLOPs that is prefill",
    findings.frontier_shift: "adapted quality less the best unadapted cut's at no more cost",
    findings.reasoning_no_rescue: "margin by which chains regain under half the loss and summaries degrade least",
}
FIRST_FOUR = list(STATISTICS)[:4]
RANKING = "margin by which LLaVA agrees most under a cut and InternVL least"
BEST, WORST = "llava", "internvl"


class Claims(Job):
    rule = "claims"
    version = 5

    seed: int
    tolerance: float

    @classmethod
    def plan(cls, study: Study) -> dict[str, Any]:
        inputs = {stage.name: stage.scores(study) for stage in PAPER_STAGES if stage.name in SCORED}
        inputs |= {"models": model_cards(study), "costs": cost.cut_costs(study, *cost.COSTED_FROM)}
        inputs |= geometry.STAGE.table_inputs(study, "geometry_samples", "stabilisation")
        return {"seed": study.config.seed, "tolerance": study.config.geometry.tolerance, "inputs": inputs}

    def run(self) -> None:
        self.write(self.output(), "claims", [self.rows()])

    def rows(self) -> list[dict[str, Any]]:
        subsets = subsets_of(self)
        frames = {
            **{stage: subsets.weigh(self.scan(stage, "scores")) for stage in SCORED},
            "geometry": subsets.weigh(self.scan("geometry_samples", "geometry_samples")),
            "stabilisation": self.scan("stabilisation", "stabilisation"),
            "costs": self.scan("costs", "cost"),
            "models": self.scan("models", "model"),
        }
        return claim_rows(Results(frames, self.seed, self.tolerance))


RULE = Rule.of(Claims, layout.tables("claims"))


def claim_rows(results: Results) -> list[dict[str, Any]]:
    rows = []
    first_four: dict[tuple[str, Callable[[Results], Finding]], str] = {}
    for model in results.models():
        for test, statistic in STATISTICS.items():
            try:
                finding = test(results.of(model))
            except Untestable as why:
                finding = why.finding
            if test in FIRST_FOUR:
                first_four[model, test] = finding.verdict
            rows.append({"model": model, "claim": test.__name__, "statistic": statistic, **asdict(finding)})
    finding = across_models(results, first_four)
    return [*rows, {"model": ALL_MODELS, "claim": "across_models", "statistic": RANKING, **asdict(finding)}]


def across_models(results: Results, first_four: Mapping[tuple[str, Callable[[Results], Finding]], str]) -> Finding:
    """Tests the claim that the findings hold in every model, and that the families rank as the paper says.

    `first_four` holds the verdicts, by model and test, on the claims that are said to hold in every model.
    """
    if len(results.models()) < 2:
        return Finding(note="Needs several models.", ran=False)
    # Any one of these, or the ranking, would contradict the whole, so they share its error rate.
    strictly = replace(results, parts_of=len(first_four) + 1)
    try:
        finding = _ranking(strictly)
    except Untestable as why:
        finding = why.finding
    disputed = [key for key, verdict in first_four.items() if verdict == CONTRADICTED]
    upheld = sum(test(strictly.of(model)).verdict == CONTRADICTED for model, test in disputed)
    supported = list(first_four.values()).count(SUPPORTED)
    if upheld:
        finding = replace(finding, verdict=CONTRADICTED, ran=True)
    elif finding.verdict == SUPPORTED and supported < len(first_four):
        finding = replace(finding, verdict=INCONCLUSIVE)
    return finding.noting(
        f"Of the {len(first_four)} verdicts on geometry, substitution and the depth that tasks need, "
        f"{supported} are supported and "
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
