"""Every claim, tested on every model."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from visual_depth.paper.claims import adapters, cuts, states
from visual_depth.paper.claims.families import across_models
from visual_depth.paper.claims.finding import Finding, Untestable
from visual_depth.paper.claims.results import Results

ALL_MODELS = "all models"
# A claim is named after the function that tests it.
STATISTICS = {
    states.image_stabilises: "margin by which late image entropy is within tolerance and text entropy is not",
    states.image_interchangeable: "lowest agreement with base at any gap",
    states.text_not_interchangeable: "fall in agreement from the smallest gap to the largest",
    cuts.task_dependence: "share of depth needed beyond a single token's",
    adapters.recovery: "gain in agreement with base",
    adapters.recovery_grows: "rise in adapted agreement from the shallowest cut to the deepest",
    adapters.captions_recover_more: "share of lost agreement regained, captions less short answers",
    adapters.decoding_stabilises: "drop in the CV across strategies",
    cuts.prefill_saving: "share of the saved FLOPs that is prefill",
    adapters.frontier_shift: "adapted quality less the best unadapted cut's at no more cost",
    cuts.reasoning_no_rescue: "margin by which chains regain under half the loss and summaries degrade least",
}
FIRST_FOUR = list(STATISTICS)[:4]
RANKING = "margin by which LLaVA agrees most under a cut and InternVL least"


def claim_rows(results: Results) -> list[dict[str, Any]]:
    rows = []
    first_four: dict[tuple[str, Callable[[Results], Finding]], str] = {}
    for model in results.models():
        for test, statistic in STATISTICS.items():
            try:
                finding = test(results.of(model))
            except Untestable as why:
                finding = Finding(note=str(why))
            if test in FIRST_FOUR:
                first_four[model, test] = finding.verdict
            rows.append({"model": model, "claim": test.__name__, "statistic": statistic, **asdict(finding)})
    finding = across_models(results, first_four)
    return [*rows, {"model": ALL_MODELS, "claim": "across_models", "statistic": RANKING, **asdict(finding)}]
