"""How much work, disk and device memory a config implies, from its sizes alone."""

from collections.abc import Iterator
from dataclasses import dataclass

from visual_depth.spec.cuts import substitution_pairs
from visual_depth.study.resources import weights_gb
from visual_depth.study.sources import StudyModel
from visual_depth.study.study import Pair, Study
from visual_depth.tasks.prompts import FORMS

TEXT_TOKENS = 64
USUAL_IMAGE_TOKENS = 576
BASE_AND_CONTROLS = 4
# A generation is stored three times: as generated, as scored and in its table.
BYTES_PER_GENERATION = 3 * 150
# A layer's seven LoRA pairs, in multiples of rank times width, at four bytes each.
ADAPTER_BYTES = 4 * 20


@dataclass(frozen=True)
class Estimate:
    model_jobs: int = 0
    generations: int = 0
    disk_gb: float = 0
    device_gb: float = 0

    def __add__(self, other: "Estimate") -> "Estimate":
        return Estimate(
            self.model_jobs + other.model_jobs,
            self.generations + other.generations,
            self.disk_gb + other.disk_gb,
            max(self.device_gb, other.device_gb),
        )


def estimates(study: Study) -> Iterator[tuple[str, str, Estimate]]:
    """For each stage and model. Distillation, which recovery and decoding share, is a stage of its own here."""
    for stage in study.stages:
        for name in study.models:
            if pairs := [pair for pair in study.pairs(stage) if pair.model == name]:
                yield stage, name, sum((_stage(study, pair, stage) for pair in pairs), Estimate())
    for name in study.models:
        if pairs := [pair for pair in study.pairs("recovery", "decoding") if pair.model == name]:
            yield "distillation", name, sum((_distillation(study, pair) for pair in pairs), Estimate())
    for name, model in study.models.items():
        if images := sum(_images(study, Pair(name, dataset)) for dataset in study.datasets):
            yield "vision cache", name, Estimate(disk_gb=images * _state_gb(model))


def _stage(study: Study, pair: Pair, stage: str) -> Estimate:
    model, samples = study.models[pair.model], study.datasets[pair.dataset].count(stage)
    jobs = len(study.shards(pair.dataset, stage)) + (stage == "cost")
    # The weights, and one sample's states, keys and values. A sweep fills whatever else is free.
    device_gb = weights_gb(model, on_gpu=True) + 3 * (model.layers + 1) * _state_gb(model)
    if stage == "geometry":
        held = samples if study.config.geometry.keep_activations else min(samples, study.config.shard_size)
        return Estimate(jobs, 0, held * (model.layers + 1) * _state_gb(model), device_gb)
    generations = samples * _generations_per_sample(study, pair, stage)
    return Estimate(jobs, generations, generations * BYTES_PER_GENERATION / 1e9, device_gb)


def _generations_per_sample(study: Study, pair: Pair, stage: str) -> int:
    config, forms = study.config, len(FORMS[study.datasets[pair.dataset].survey.task])
    if stage == "substitution":
        cells = len(substitution_pairs(study.models[pair.model].layers, config.substitution.step))
        return 1 + cells * (5 if config.substitution.controls else 2)
    cuts = len(study.cuts(pair.model, stage))
    return {
        "truncation": forms * (cuts + BASE_AND_CONTROLS),
        "reasoning": 2 * (cuts + BASE_AND_CONTROLS),
        "recovery": forms * (1 + 2 * (cuts + 1)),
        "decoding": 1 + 2 * cuts * (2 + 3 * config.decoding.repeats),
        "cost": 3 + 3 * cuts,
    }[stage]


def _distillation(study: Study, pair: Pair) -> Estimate:
    model, training = study.models[pair.model], study.config.recovery
    adapters = len(study.adapter_cuts(pair.model, "recovery" if study.takes_part(pair, "recovery") else "decoding"))
    # The backward pass keeps about 30 states' worth of each layer, or one with checkpointing.
    states_held = model.layers + 30 * (1 if training.gradient_checkpointing else model.layers)
    return Estimate(
        adapters + len(study.shards(pair.dataset, "teacher")),
        study.datasets[pair.dataset].count("teacher"),
        adapters * ADAPTER_BYTES * training.rank * model.width * model.layers / 1e9,
        weights_gb(model, on_gpu=True) + training.micro_batch_size * states_held * _state_gb(model),
    )


def _images(study: Study, pair: Pair) -> int:
    dataset = study.datasets[pair.dataset]
    stages = [stage for stage in study.stages if study.takes_part(pair, stage)]
    training = dataset.count("teacher") if {"recovery", "decoding"} & set(stages) else 0
    return max(map(dataset.count, stages), default=0) + training


def _state_gb(model: StudyModel) -> float:
    """One state of a prompt with one image."""
    tokens = (model.entry.image_tokens or USUAL_IMAGE_TOKENS) + TEXT_TOKENS
    return tokens * model.width * (4 if model.entry.dtype == "float32" else 2) / 1e9
