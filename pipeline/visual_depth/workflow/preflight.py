"""Checks that come before any job, so that bad input costs seconds and leaves earlier results alone."""

import os
import shutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import get_args

from visual_depth import names
from visual_depth.config.entries import Model
from visual_depth.config.metrics import AddedMetric
from visual_depth.core.ask import PromptFormat
from visual_depth.data.images import size_of
from visual_depth.data.sample import Sample
from visual_depth.data.sources import check_samples
from visual_depth.data.stored_samples import StoredSamples
from visual_depth.errors import InputError, nearest
from visual_depth.families.checkpoint import fetch, locate
from visual_depth.methods.variants import with_processor_hint
from visual_depth.names import BUILT_IN_METRICS, GEOMETRY_METRICS, MATCH_METRICS, OUTPUT_METRICS
from visual_depth.paper.stages import FIGURES, SCORED, STAGES, notices, stages_of
from visual_depth.requests import Turn
from visual_depth.scoring.added import Added
from visual_depth.scoring.metric import check_metric, named_metric, own_metric, resolved
from visual_depth.store.identity import weights_fingerprint
from visual_depth.store.schemas import SCHEMAS
from visual_depth.study import layout
from visual_depth.study.decision import Decide
from visual_depth.study.job import Job
from visual_depth.study.model import OnModel, Pin
from visual_depth.study.samples import Samples
from visual_depth.study.stage import Draw, pairs_in
from visual_depth.study.study import Study
from visual_depth.workflow.jobs import Jobs
from visual_depth.workflow.work import disk_gb, needs_model
from visual_depth.workflow.workers import Task, Workers

# The summaries give the scores these columns on the way, so no metric can have their names.
WORKING_COLUMNS = ("value", "weight", "undrawn_weight", "gap", "part", "share", "stage", "subset", "size", "n")
EMBEDDED_TASKS = {"caption", "open"}
# Processors spend the most tokens on one of these: the largest image, the widest, the tallest or the squarest.
EXTREMES: tuple[Callable[[int, int], float], ...] = (
    lambda width, height: width * height,
    lambda width, height: width / height,
    lambda width, height: height / width,
    lambda width, height: min(width / height, height / width),
)
# What reads a draw's samples, and how they are asked.
Prompts = tuple[Callable[[], Iterable[Sample]], PromptFormat]


def check_config(study: Study) -> None:
    """Checks what needs no download if the config states its sizes, which is enough for a dry run."""
    for model in study.models.values():
        model.folder  # noqa: B018 - refuses a source that is neither a folder nor a Hub id
    tasks = {dataset.survey.task for dataset in study.datasets.values()}
    check_metric(study.config.recommendation.metric, tasks, study.config.metrics_of)
    for task in tasks:
        _check_added_metrics(study.config.metrics_of(task))
    _check_figures(study)
    study.check_methods()
    if not stages_of(study):
        raise InputError("\n".join(["no model and dataset share a stage, so there is nothing to run", *notices(study)]))
    for stage in STAGES:
        for pair in stage.pairs(study):
            stage.job.settings_for(study, pair)
            Pin.plan(study, pair.model)
            Samples.plan(study, pair.dataset, "evaluation")
    weights_fingerprint(study.config.scoring.embedder)


def before_running(jobs: Jobs, to_run: Sequence[Job], workers: Workers) -> None:
    """Checks what would otherwise fail hours in. It may download, and reads the samples that are not stored."""
    study, on_model = jobs.study, [job for job in to_run if isinstance(job, OnModel)]
    for name in dict.fromkeys(pair.model for pair in pairs_in(study, *STAGES)):
        study.models[name].check_against_checkpoint()
    drawn = [job for job in to_run if isinstance(job, Samples)]
    for name in dict.fromkeys(job.entry.name for job in drawn):
        splits = sorted(job.split for job in drawn if job.entry.name == name)
        check_samples(study.datasets[name].entry, study.config.seed, splits)
    _check_folder(jobs.root, sum(disk_gb(study, job) for job in on_model if not job.output().exists()))
    if any(job.embeds or isinstance(job, Decide) for job in to_run) and any(
        each.entry.of_evaluate for each in _metrics(study)
    ):
        workers.run(Task(partial(load_metrics, Study(study.config)), embeds=True))
    if any(job.embeds for job in to_run):
        _check_embedder(study, workers)
    prompt_format = (
        job
        for job in to_run
        if isinstance(job, Pin) or (isinstance(job, OnModel) and (not job.served or needs_model(job)))
    )
    for name in dict.fromkeys(job.model for job in prompt_format):
        entry = study.models[name].entry
        if entry.endpoint:
            jobs.making(layout.path(layout.MODEL, model=name)).served_today()
            continue
        locate(entry.source, entry.revision)  # Here, where the download shows its progress.
        others = [each.entry for each in study.models[name].other_models]
        for other in others:
            locate(other.source, other.revision)
        if prompts := _prompts(jobs, [job for job in on_model if job.model == name], drawn):
            # It brings torch, which the worker then has for its first job.
            workers.run(Task(partial(_check_prompts, entry, prompts), model=name))
            for other in others:
                workers.run(Task(partial(_check_other_model, other, prompts), model=name))


def load_metrics(study: Study) -> None:
    """Loads each metric of the user's, which downloads those of `evaluate`, and checks that the deciding ones can."""
    for metric in _metrics(study):
        metric.check()
    for task in {dataset.survey.task for dataset in study.datasets.values()}:
        resolved(named_metric(study.config.recommendation.metric, task), study.config.metrics_of(task))


def _metrics(study: Study) -> list[Added]:
    config, tasks = study.config, sorted({dataset.survey.task for dataset in study.datasets.values()})
    deciding = (own_metric(named_metric(config.recommendation.metric, task)) for task in tasks)
    return [*(Added(each) for task in tasks for each in config.metrics_of(task)), *filter(None, deciding)]


def _check_added_metrics(entries: Sequence[AddedMetric]) -> None:
    taken = {*BUILT_IN_METRICS, *SCHEMAS["scores"].names, *WORKING_COLUMNS}
    for entry in entries:
        if entry.name in taken:
            raise InputError(f"metrics: the name '{entry.name}' is taken: write {{use: {entry.use}, name: another}}")
        taken.add(entry.name)
        Added(entry).files  # noqa: B018 - loads a function, or finds a folder


def _check_figures(study: Study) -> None:
    added = (each.name for task in get_args(names.Task) for each in study.config.metrics_of(task))
    known = {"metrics": [*MATCH_METRICS, *OUTPUT_METRICS, *GEOMETRY_METRICS, *added]}
    known |= {"datasets": list(study.datasets), "models": list(study.models)}
    for figure, key in product(FIGURES, known):
        for name in set(getattr(study.config.figures.of(figure), key) or ()) - set(known[key]):
            where = f"figures.{figure}" if getattr(getattr(study.config.figures, figure), key) else "figures"
            raise InputError(f"{where}.{key}: none is named '{name}'; the nearest is '{nearest(name, known[key])}'")
    Draw.style_of(study)


def _check_folder(results: Path, needed_gb: float) -> None:
    nearest = next(folder for folder in (results.absolute(), *results.absolute().parents) if folder.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"results: {nearest} is not a folder that you can write to")
    if (free_gb := shutil.disk_usage(nearest).free / 1e9) < needed_gb:
        raise InputError(
            f"results: {results} has {free_gb:,.1f} GB free, and this run will write about {needed_gb:,.1f} GB. "
            "Make room, set geometry.keep_activations to false, or correct the estimate with the model's `image_tokens`"
        )


def _check_embedder(study: Study, workers: Workers) -> None:
    tasks = {study.datasets[pair.dataset].survey.task for pair in pairs_in(study, *SCORED.values())}
    if tasks & EMBEDDED_TASKS or SCORED["reasoning"].pairs(study):
        try:
            folder = fetch(study.config.scoring.embedder, None)
        except InputError as error:
            raise InputError(f"scoring.embedder: {error}. Offline, run `visual-depth prefetch` first") from None
        if not any(folder.rglob("config.json")) and not (folder / "modules.json").exists():
            raise InputError(f"scoring.embedder: {folder} holds no sentence-transformers model")
        workers.prepare(Task(partial(_load_for_scoring, study.config.scoring.embedder), embeds=True))


def _load_for_scoring(source: str) -> None:
    from visual_depth.scoring.text import load_embedder

    load_embedder(source)


def _prompts(jobs: Jobs, on_model: Sequence[OnModel], drawn: Sequence[Samples]) -> list[Prompts]:
    """Builds the prompts, once for each samples file."""
    found: list[Prompts] = []
    remade = {job.output() for job in drawn}
    for path, job in {job.inputs["samples"][0]: job for job in on_model}.items():
        samples, longest = jobs.making(path), jobs.study.datasets[job.dataset].max_new_tokens
        read = samples.drawn if samples.output() in remade else partial(StoredSamples, samples.output())
        found.append((read, replace(job.prompt_format, max_new_tokens=longest)))
    return found


def _check_prompts(model: Model, prompts: Sequence[Prompts]) -> None:
    """Checks that each prompt fits the model's context, by its processor, which also refuses an idle option.

    Processing every image would take long, so only the prompts that could come near the limit are processed.
    """
    from visual_depth.backends.engine.chat import load_chat

    chat = load_chat(model.source, model.revision, model.processor)
    for samples, prompt_format in prompts:
        probes = (
            Turn((image,), "", name=f"an image of '{prompt_format.dataset}'") for image in _extreme_images(samples())
        )
        image_tokens = max((chat(probe)["input_ids"].shape[1] for probe in probes), default=0)
        for turn in (turn for sample in samples() for turn in prompt_format.turns(sample)):
            # No token is shorter than a byte.
            text_tokens = len(chat.text(replace(turn, images=())).encode())
            if 2 * image_tokens * len(turn.images) + text_tokens + prompt_format.max_new_tokens > chat.context:
                chat(turn, new_tokens=prompt_format.max_new_tokens)


def _check_other_model(model: Model, prompts: Sequence[Prompts]) -> None:
    try:
        _check_prompts(model, prompts)
    except InputError as error:
        raise InputError(f"Model({model.source!r}): {with_processor_hint(error)}") from None


def _extreme_images(samples: Iterable[Sample]) -> set[bytes]:
    best: dict[object, tuple[float, bytes]] = {}
    for image in (image for sample in samples for image in sample.images):
        size = size_of(image)
        for measure in EXTREMES:
            if measure not in best or measure(*size) > best[measure][0]:
                best[measure] = measure(*size), image
    return {image for _, image in best.values()}
