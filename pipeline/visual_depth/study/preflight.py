"""Checks that come before any job, so that bad input costs seconds and leaves earlier results alone."""

from pathlib import Path

from visual_depth.errors import InputError
from visual_depth.families.checkpoint import local_folder
from visual_depth.spec.names import STAGES, Split
from visual_depth.store.parquet import read_footer
from visual_depth.study import settings
from visual_depth.study.study import Study
from visual_depth.tasks.sources import check_samples
from visual_depth.verdicts.metric import check_metric


def check_config(study: Study) -> None:
    """What can be told without a download, if the config states its sizes. Enough for a dry run."""
    for model in study.models.values():
        local_folder(model.entry.source)
    check_metric(study.config.recommendation.metric, {dataset.survey.task for dataset in study.datasets.values()})
    if not study.stages:
        raise InputError(
            "\n".join(["no model and dataset share a stage, so there is nothing to run", *study.notices()])
        )
    for stage in ("truncation", "recovery", "decoding", "cost", "reasoning"):
        for pair in study.pairs(stage):
            study.cuts(pair.model, stage)
    for pair in study.pairs(*STAGES):
        settings.for_model(study, pair.model)
        settings.for_samples(study, pair.dataset, "evaluation")
    settings.for_scoring(study)


def check_sources(study: Study, results: Path) -> None:
    """Reads each model's config, and decodes the images that are not stored yet."""
    pairs = study.pairs(*STAGES)
    for name in dict.fromkeys(pair.model for pair in pairs):
        study.models[name].check_against_checkpoint()
    trained = {pair.dataset for pair in study.pairs("recovery", "decoding")}
    for name in dict.fromkeys(pair.dataset for pair in pairs):
        splits: list[Split] = ["evaluation", "training"] if name in trained else ["evaluation"]
        if not all(_is_stored(study, results, name, split) for split in splits):
            check_samples(study.datasets[name].entry, study.config.seed, splits)


def _is_stored(study: Study, results: Path, dataset: str, split: Split) -> bool:
    try:
        stored = read_footer(results / "samples" / dataset / f"{split}.parquet").provenance["settings"]
    except InputError:
        return False
    return settings.for_samples(study, dataset, split).items() <= stored.items()
