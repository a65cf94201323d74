"""Every claim, tested on every model."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from visual_depth.paper import cost, geometry
from visual_depth.paper.claims import adapters, cuts, states
from visual_depth.paper.claims.families import across_models
from visual_depth.paper.claims.finding import Finding, Untestable
from visual_depth.paper.claims.results import Results
from visual_depth.paper.stages import PAPER_STAGES, SCORED, model_cards
from visual_depth.study import layout
from visual_depth.study.job import Job, Rule
from visual_depth.study.samples import subsets_of
from visual_depth.study.study import Study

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


class Claims(Job):
    rule = "claims"
    version = 2
    megabytes = 8000

    seed: int
    tolerance: float

    @classmethod
    def plan(cls, study: Study) -> dict[str, Any]:
        inputs = {stage.name: stage.scores(study) for stage in PAPER_STAGES if stage.name in SCORED}
        inputs |= {"models": model_cards(study), "costs": cost.cut_costs(study, *cost.PRICED_FROM)}
        inputs |= geometry.STAGE.table_inputs(study, "geometry_samples", "stabilisation")
        return {"seed": study.config.seed, "tolerance": study.config.geometry.tolerance, "inputs": inputs}

    def run(self) -> None:
        subsets = subsets_of(self)
        frames = {
            **{stage: subsets.weigh(self.scan(stage, "scores")) for stage in SCORED},
            "geometry": subsets.weigh(self.scan("geometry_samples", "geometry_samples")),
            "stabilisation": self.scan("stabilisation", "stabilisation"),
            "costs": self.scan("costs", "cost"),
            "models": self.scan("models", "model"),
        }
        self.write(self.output(), "claims", [claim_rows(Results(frames, self.seed, self.tolerance))])


RULE = Rule.of(Claims, layout.tables("claims"))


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
