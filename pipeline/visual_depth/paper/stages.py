"""Every stage, in the order in which they are shown, and which of them a study runs."""

import math
from collections import defaultdict
from collections.abc import Iterator

from visual_depth.core.decide import series_of, target_of
from visual_depth.core.race import FIRST_ALPHA, OPENING_SHARE, pilot_images
from visual_depth.paper import cost, decoding, geometry, reasoning, recovery, substitution, truncation
from visual_depth.stats.noninferiority import AlphaShare, fewest_images, most_confirmable
from visual_depth.study import layout, methods
from visual_depth.study.experiment import Experiment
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
        if study.config.search or not figure.is_of_a_search
    ]


def left_out(study: Study) -> list[str]:
    asked_for = STAGES if study.config.methods else PAPER_STAGES
    return [stage.name for stage in asked_for if not stage.pairs(study)]


def model_cards(study: Study) -> list[str]:
    return sorted({layout.path(layout.MODEL, model=pair.model) for pair in pairs_in(study, *STAGES)})


def notices(study: Study) -> Iterator[str]:
    """What a study will and will not do, for before it starts."""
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
    """At best, whatever the replies turn out to be. Where that is enough, only a search says so."""
    target = target_of(study.config.recommendation)
    short: dict[tuple[str, int], dict[str, None]] = defaultdict(dict)
    for what, pair, samples, pilot, share in _verdicts(study):
        alphas = [AlphaShare(share, pilot), *[AlphaShare(OPENING_SHARE)] * bool(pilot)]
        fewest, most = fewest_images(target, share), most_confirmable(samples, alphas, target)
        at_most = f"'{pair.dataset}' has {samples:,}, which can confirm {math.floor(100 * most)}% at most"
        if fewest and samples < pilot + fewest:
            short[what, pilot + fewest][at_most] = None
        elif fewest and pilot:
            yield f"The search needs {pilot + fewest:,} images if no reply changes; {at_most}."
    for (what, fewest), datasets in short.items():
        yield (
            f"Too few samples to confirm {what}: {'; '.join(datasets)}. Showing that it keeps "
            f"{100 * target.retain:g}% of base's quality takes {fewest:,} images even if no reply changes, and more "
            "if base often answers wrongly. Raise `limit`, or lower `recommendation.retain`."
        )


def _verdicts(study: Study) -> Iterator[tuple[str, Pair, int, int, float]]:
    """What may be confirmed, for which pair, on how many samples, after how many of them, and with what stake."""
    for pair in methods.STAGE.pairs(study):
        samples = study.datasets[pair.dataset].count("methods")
        if study.config.search:
            yield "a setting", pair, samples, pilot_images(target_of(study.config.recommendation)), FIRST_ALPHA
        else:
            series = series_of([(each.entry, bool(each.adapter)) for each in study.methods(pair).settings])
            yield "a setting", pair, samples, 0, 1 / len(set(series))
    for pair in pairs_in(study, truncation.STAGE, recovery.STAGE):
        stages = [stage.name for stage in (truncation.STAGE, recovery.STAGE) if stage.takes_part(study, pair)]
        yield "a cut", pair, max(map(study.datasets[pair.dataset].count, stages)), 0, 1
