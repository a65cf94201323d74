"""Checks that come before any job, so that bad input costs seconds and leaves earlier results alone."""

import os
import shutil
from collections.abc import Collection, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from visual_depth.data.sources import check_samples, read_samples
from visual_depth.errors import InputError
from visual_depth.experiments.cases import StoredSamples
from visual_depth.families.checkpoint import fetch, local_folder
from visual_depth.names import STAGES
from visual_depth.scoring.metric import check_metric
from visual_depth.spec.jobs import OnModel
from visual_depth.store.job import Job
from visual_depth.store.schemas import VARIANT_KEYS
from visual_depth.study import settings
from visual_depth.study.estimate import disk_gb
from visual_depth.study.jobs import Jobs
from visual_depth.study.study import Pair, Study

EMBEDDED_TASKS = {"caption", "open"}


def check_config(study: Study) -> None:
    """What can be told without a download, if the config states its sizes. Enough for a dry run."""
    for model in study.models.values():
        local_folder(model.entry.source)
    check_metric(study.config.recommendation.metric, {dataset.survey.task for dataset in study.datasets.values()})
    study.check_methods()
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


def before_running(jobs: Jobs, to_run: Sequence[Job[Any]]) -> None:
    """What would otherwise fail hours in. It may download, and reads the samples that are not stored yet."""
    study, on_model = jobs.study, [job for job in to_run if isinstance(job.settings, OnModel)]
    for name in dict.fromkeys(pair.model for pair in study.pairs(*STAGES)):
        study.models[name].check_against_checkpoint()
    drawn = [job.settings for job in to_run if job.rule == "samples"]
    for name in dict.fromkeys(draw.entry.name for draw in drawn):
        splits = sorted(draw.split for draw in drawn if draw.entry.name == name)
        check_samples(study.datasets[name].entry, study.config.seed, splits)
    _check_folder(jobs.root, sum(disk_gb(study, job) for job in on_model if not job.output().exists()))
    if any(job.rule == "score" for job in to_run):
        _check_embedder(study)
    _check_prompts(jobs, on_model, {job.output() for job in to_run})


def _check_folder(results: Path, needed_gb: float) -> None:
    nearest = next(folder for folder in (results.absolute(), *results.absolute().parents) if folder.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"results: {nearest} is not a folder that you can write to")
    if (free_gb := shutil.disk_usage(nearest).free / 1e9) < needed_gb:
        raise InputError(
            f"results: {results} has {free_gb:,.1f} GB free, and this run will write about {needed_gb:,.1f} GB. "
            "Make room, set geometry.keep_activations to false, or correct the estimate with the model's `image_tokens`"
        )


def _check_embedder(study: Study) -> None:
    tasks = {study.datasets[pair.dataset].survey.task for pair in study.pairs(*VARIANT_KEYS)}
    if tasks & EMBEDDED_TASKS or study.pairs("reasoning"):
        try:
            folder = fetch(study.config.scoring.embedder, None)
        except InputError as error:
            raise InputError(f"scoring.embedder: {error}. Offline, run `visual-depth prefetch` first") from None
        if not any(folder.rglob("config.json")) and not (folder / "modules.json").exists():
            raise InputError(f"scoring.embedder: {folder} holds no sentence-transformers model")


def _check_prompts(jobs: Jobs, on_model: Sequence[Job[OnModel]], remade: Collection[Path]) -> None:
    """Once for each model and samples file. It also shows a processor option that would have no effect."""
    if not on_model:
        return
    from visual_depth.workflow.prompt_lengths import (
        chat_of,
        check_lengths,  # It brings torch.
    )

    study, chats = jobs.study, cache(lambda name: chat_of(jobs.study.models[name].entry))
    for (model, path), job in {(job.settings.model, job.inputs["samples"][0]): job for job in on_model}.items():
        draw, pair = jobs.making(path), Pair(model, job.settings.dataset)
        own = settings.for_prompts(study, pair)
        if draw.output() in remade:
            entry = study.datasets[pair.dataset].entry
            check_lengths(chats(model), partial(read_samples, entry, study.config.seed, draw.settings.split), own)
        else:
            check_lengths(chats(model), partial(StoredSamples, draw.output()), own)
