"""How much disk and device memory a job will take, from the config's sizes alone."""

from typing import Any

from visual_depth.spec.jobs import Distilling, Shard
from visual_depth.store.job import Job
from visual_depth.study.sources import StudyModel
from visual_depth.study.study import Pair, Study
from visual_depth.workflow.resources import weights_gb

TEXT_TOKENS = 64
USUAL_IMAGE_TOKENS = 576
# A generation is stored four times: in the reply store, in its shard, as scored and in its table.
BYTES_PER_GENERATION = 4 * 150
# A layer's seven LoRA pairs, in multiples of rank times width, at four bytes each.
ADAPTER_BYTES = 4 * 20


def disk_gb(study: Study, job: Job[Any]) -> float:
    """Of what stays on disk, but for generations, which have to be counted."""
    model, settings = study.models[job.settings.model], job.settings
    if isinstance(settings, Distilling):
        return ADAPTER_BYTES * settings.rank * model.width * model.layers / 1e9
    if job.rule == "activations" and isinstance(settings, Shard):
        start, stop = settings.samples
        held = stop - start if study.config.geometry.keep_activations or start == 0 else 0
        return held * (model.layers + 1) * _state_gb(model)
    return 0


def device_gb(study: Study, job: Job[Any]) -> float:
    model, settings = study.models[job.settings.model], job.settings
    if isinstance(settings, Distilling):
        # The backward pass keeps about 30 states' worth of each layer, or one with checkpointing.
        states = settings.micro_batch_size * (
            model.layers + 30 * (1 if settings.gradient_checkpointing else model.layers)
        )
    else:
        states = 3 * (model.layers + 1)  # One sample's states, keys and values. A wave fills whatever else is free.
    return weights_gb(model, on_gpu=True) + states * _state_gb(model)


def vision_cache_gb(study: Study, model: str) -> float:
    return sum(_images(study, Pair(model, dataset)) for dataset in study.datasets) * _state_gb(study.models[model])


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 90 * 60 else f"{seconds / 3600:,.1f} h"


def _images(study: Study, pair: Pair) -> int:
    dataset = study.datasets[pair.dataset]
    stages = [stage for stage in study.stages if study.takes_part(pair, stage)]
    training = dataset.count("teacher") if {"recovery", "decoding"} & set(stages) else 0
    return max(map(dataset.count, stages), default=0) + training


def _state_gb(model: StudyModel) -> float:
    """One state of a prompt with one image."""
    tokens = (model.entry.image_tokens or USUAL_IMAGE_TOKENS) + TEXT_TOKENS
    return tokens * model.width * (4 if model.entry.dtype == "float32" else 2) / 1e9
