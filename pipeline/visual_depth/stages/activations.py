"""Stores every state of a shard's prompts, with a row group for each sample, modality and state."""

from collections.abc import Iterator

from visual_depth.stages.job import Job
from visual_depth.stages.progress import with_progress
from visual_depth.stages.shard import Shard
from visual_depth.store import parquet, tensors
from visual_depth.tasks.prompts import FORMS, prompt_for


def run(job: Job) -> None:
    shard = Shard(job)
    provenance = shard.model.provenance if shard.cases.indices else job.provenance()
    parquet.write(job.outputs[0], "activations", _states(shard), provenance)


def _states(shard: Shard) -> Iterator[list[parquet.Row]]:
    for index in with_progress(shard.job, shard.cases.indices, "samples"):
        case = shard.cases[index]
        text = prompt_for(case.sample, FORMS[shard.settings["task"]][0], shard.settings["prompt"])
        keys = {"sample": case.sample.id, "image": case.sample.image_key}
        for modality, states in vars(shard.vlm.states(case.images, text)).items():
            for layer, state in enumerate(states if states.shape[1] else []):
                yield [{**keys, "modality": modality, "layer": layer, **tensors.as_row(state)}]
