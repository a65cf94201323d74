"""Stores every state of a shard's prompts, with a row group for each sample, modality and state."""

from collections.abc import Iterator

from visual_depth.backends.engine.vlm import VLM
from visual_depth.experiments.cases import StoredSamples, plain_turn
from visual_depth.spec.jobs import Shard
from visual_depth.stages.loaded_model import LoadedModel
from visual_depth.stages.progress import with_progress
from visual_depth.store import parquet, tensors
from visual_depth.store.job import Job


def run(job: Job[Shard]) -> None:
    draw = StoredSamples(job.input("samples"))
    if indices := range(len(draw))[slice(*job.settings.samples)]:
        model = LoadedModel(job, draw[indices[0]])
        parquet.write(job.output(), "activations", _states(job, model.vlm, draw, indices), model.provenance)
    else:
        job.write(job.output(), "activations", [], engine_version=None)


def _states(job: Job[Shard], vlm: VLM, draw: StoredSamples, indices: range) -> Iterator[list[parquet.Row]]:
    for index in with_progress(job, indices, "samples"):
        sample = draw[index]
        keys = {"sample": sample.id, "image": sample.image_key}
        for modality, states in vars(vlm.states_of(plain_turn(sample, job.settings))).items():
            for layer, state in enumerate(states if states.shape[1] else []):
                yield [{**keys, "modality": modality, "layer": layer, **tensors.as_row(state)}]
