"""Whether a study has too few samples to confirm anything, whatever its replies turn out to be."""

from collections import defaultdict
from collections.abc import Iterator

from visual_depth.stats.promise import Promise, fewest_images
from visual_depth.study.study import Pair, Study
from visual_depth.verdicts.settings_tried import series_of


def too_few_samples(study: Study) -> Iterator[str]:
    section = study.config.recommendation
    promise = Promise(section.retain, section.confidence, section.looks)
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
    for pair in study.pairs("methods"):
        series = series_of([(each.entry, bool(each.adapter)) for each in study.methods(pair).settings])
        yield "a setting", pair, study.datasets[pair.dataset].count("methods"), len(set(series))
    for pair in study.pairs("truncation", "recovery"):
        stages = [stage for stage in ("truncation", "recovery") if study.takes_part(pair, stage)]
        yield "a cut", pair, max(map(study.datasets[pair.dataset].count, stages)), 1
