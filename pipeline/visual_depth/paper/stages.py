"""Every stage, in the order in which they are shown, and which of them a study runs."""

import math
from collections import defaultdict
from collections.abc import Iterator

from visual_depth.core.savings import Goal, series_of
from visual_depth.core.schedules.grid import Ladder
from visual_depth.paper import cost, decoding, geometry, reasoning, recovery, substitution, truncation
from visual_depth.stats.noninferiority import AlphaShare, QualityTarget, fewest_images, most_confirmable
from visual_depth.study import layout, methods
from visual_depth.study.experiment import Experiment
from visual_depth.study.schedules import job_of_schedule
from visual_depth.study.stage import Figure, Stage, pairs_in
from visual_depth.study.study import Pair, Study

PAPER_STAGES = tuple(each.STAGE for each in (geometry, substitution, truncation, recovery, decoding, cost, reasoning))
STAGES = (*PAPER_STAGES, methods.STAGE)
FIGURES = {figure.name: figure for stage in STAGES for figure in stage.figures}
SCORED = {stage.name: stage for stage in STAGES if issubclass(stage.job, Experiment)}


def stages_of(study: Study) -> list[Stage]:
    return [stage for stage in STAGES if stage.pairs(study)]


def figures_of(study: Study) -> list[Figure]:
    return [
        figure
        for stage in stages_of(study)
        for figure in stage.figures
        if not figure.is_of_a_schedule or figure.name in job_of_schedule(study).tables
    ]


def left_out(study: Study) -> list[str]:
    asked_for = STAGES if study.config.methods else PAPER_STAGES
    return [stage.name for stage in asked_for if not stage.pairs(study)]


def model_cards(study: Study) -> list[str]:
    return sorted({layout.path(layout.MODEL, model=pair.model) for pair in pairs_in(study, *STAGES)})


def notices(study: Study) -> Iterator[str]:
    """Yields what a study will and will not do, to be said before it starts."""
    for name, dataset in study.datasets.items():
        yield dataset.survey.describe(name)
        for stage in (stage for stage in PAPER_STAGES if stage.name in (dataset.entry.stages or ())):
            if reason := stage.unsuited(study, Pair(next(iter(study.models)), name)):
                yield f"Dataset '{name}' is left out of {stage.name}: {reason}."
    for name, model in study.models.items():
        own = [pair for pair in study.pairs if pair.model == name]
        chosen = [stage.name for stage in PAPER_STAGES if any(study.is_chosen(pair, stage.name) for pair in own)]
        if chosen and model.why_no_insides:
            yield f"Model '{name}' is left out of {', '.join(chosen)}: {model.why_no_insides}."
    for pair in study.pairs:
        if study.is_chosen(pair, "methods"):
            for name, reason in dict.fromkeys(each[1:] for each in study.methods(pair).left_out):
                yield f"{name} is left out for model '{pair.model}' on dataset '{pair.dataset}': {reason}."
    named = [entry.stages for entry in study.config.models] + [entry.stages for entry in study.config.datasets]
    only_settings = any(model.why_no_insides for model in study.models.values())
    if not study.config.methods and (only_settings or any("methods" in stages for stages in named if stages)):
        yield "The methods stage is left out, since the config names no methods: add `methods: auto`."
    if names := left_out(study):
        yield f"Left out, since no model and dataset take part in them: {', '.join(names)}."
    yield from what_can_be_confirmed(study)


def what_can_be_confirmed(study: Study) -> Iterator[str]:
    """Yields what the images can confirm at best, whatever the replies turn out to be."""
    target = Goal.of(study.config.recommendation).target
    short: dict[tuple[str, int], dict[str, None]] = defaultdict(dict)
    for what, pair, images, alphas in _verdicts(study, target):
        fewest, pilot = fewest_images(target, alphas[0].share), alphas[0].start
        most = math.floor(100 * most_confirmable(images, alphas, target))
        at_most = f"'{pair.dataset}' has {images:,} images, which can confirm {most}% at most"
        if fewest and images < pilot + fewest:
            short[what, pilot + fewest][at_most] = None
        elif fewest and pilot:
            yield f"The search needs {pilot + fewest:,} images if no reply changes; {at_most}."
    for (what, fewest), datasets in short.items():
        yield (
            f"Too few images to confirm {what}: {'; '.join(datasets)}. Showing that it keeps "
            f"{100 * target.retain:g}% of base's quality takes {fewest:,} images even if no reply changes, and more "
            "if base often answers wrongly. Raise `limit`, or lower `recommendation.retain`."
        )


def _verdicts(study: Study, target: QualityTarget) -> Iterator[tuple[str, Pair, int, list[AlphaShare]]]:
    """Yields what may be confirmed, for which pair, on how many images, and with what shares of the error rate."""

    def images(pair: Pair, *stages: str) -> int:
        dataset = study.datasets[pair.dataset]
        return min(dataset.survey.images, max(map(dataset.count, stages)))

    for pair in methods.STAGE.pairs(study):
        series = len(set(series_of([(each.entry, bool(each.adapter)) for each in study.methods(pair).settings])))
        yield "a setting", pair, images(pair, "methods"), job_of_schedule(study).schedule.opening_alphas(target, series)
    for pair in pairs_in(study, truncation.STAGE, recovery.STAGE):
        stages = [stage.name for stage in (truncation.STAGE, recovery.STAGE) if stage.takes_part(study, pair)]
        yield "a cut", pair, images(pair, *stages), Ladder.opening_alphas(target, 1)
