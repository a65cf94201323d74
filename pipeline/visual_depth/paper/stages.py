"""Every stage, in the order in which they are shown, and which of them a study runs."""

from collections import defaultdict
from collections.abc import Iterator

from visual_depth.core.decide import promise_of, series_of
from visual_depth.paper import cost, decoding, geometry, reasoning, recovery, substitution, truncation
from visual_depth.stats.promise import fewest_images
from visual_depth.study import layout, methods
from visual_depth.study.experiment import Experiment
from visual_depth.study.stage import Stage, pairs_in
from visual_depth.study.study import Pair, Study

PAPER_STAGES = tuple(each.STAGE for each in (geometry, substitution, truncation, recovery, decoding, cost, reasoning))
STAGES = (*PAPER_STAGES, methods.STAGE)
FIGURES = {stage.figure.name: stage.figure for stage in STAGES}
SCORED = {stage.name: stage for stage in STAGES if issubclass(stage.job, Experiment)}


def stages_of(study: Study) -> list[Stage]:
    return [stage for stage in STAGES if stage.pairs(study)]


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
    for pair in study.pairs:
        if study.is_chosen(pair, "methods"):
            for name, reason in dict.fromkeys(each[1:] for each in study.methods(pair).left_out):
                yield f"{name} is left out for model '{pair.model}' on dataset '{pair.dataset}': {reason}."
    named = [entry.stages for entry in study.config.models] + [entry.stages for entry in study.config.datasets]
    if not study.config.methods and any("methods" in stages for stages in named if stages):
        yield "The methods stage is left out, since the config names no methods: add `methods: auto`."
    if names := left_out(study):
        yield f"Left out, since no model and dataset take part in them: {', '.join(names)}."
    yield from too_few_samples(study)


def too_few_samples(study: Study) -> Iterator[str]:
    """To confirm anything, whatever the replies turn out to be."""
    section = study.config.recommendation
    promise = promise_of(section)
    short: dict[tuple[str, int], dict[str, None]] = defaultdict(dict)
    for what, pair, samples, chances in _verdicts(study):
        if (fewest := fewest_images(promise.shared_among(chances))) and samples < fewest:
            short[what, fewest][f"'{pair.dataset}' has {samples:,}"] = None
    for (what, fewest), datasets in short.items():
        yield (
            f"Too few samples to confirm {what}: {', '.join(datasets)}. Showing that it keeps "
            f"{100 * section.retain:g}% of base's quality takes {fewest:,} images even if no reply changes, and more "
            "if base often answers wrongly. Raise `limit`, or lower `recommendation.retain`."
        )


def _verdicts(study: Study) -> Iterator[tuple[str, Pair, int, int]]:
    """What may be confirmed, for which pair, on how many samples, and among how many the error rate is shared."""
    for pair in methods.STAGE.pairs(study):
        series = series_of([(each.entry, bool(each.adapter)) for each in study.methods(pair).settings])
        yield "a setting", pair, study.datasets[pair.dataset].count("methods"), len(set(series))
    for pair in pairs_in(study, truncation.STAGE, recovery.STAGE):
        stages = [stage.name for stage in (truncation.STAGE, recovery.STAGE) if stage.takes_part(study, pair)]
        yield "a cut", pair, max(map(study.datasets[pair.dataset].count, stages)), 1
