"""Trains one setting's adapter on base's replies. A killed job goes on from its last checkpoint."""

import random
import shutil
import time
from collections.abc import Iterator

import pyarrow.parquet as pq
import torch

from visual_depth.backends.engine.adapters import new_adapter, save_adapter
from visual_depth.backends.engine.training import Distiller, Example, ExampleInputs, example_inputs
from visual_depth.backends.engine.vlm import VLM
from visual_depth.backends.engine.waves import one_ahead
from visual_depth.data.prompts import written_form
from visual_depth.experiments import reuse
from visual_depth.experiments.calibration import layer_order
from visual_depth.experiments.cases import StoredSamples, turn_of
from visual_depth.experiments.methods import trained_for
from visual_depth.files import atomic, file_digest, remove_drafts
from visual_depth.methods.method import Method
from visual_depth.spec.jobs import Distilling
from visual_depth.stages import interruption
from visual_depth.stages.loaded_model import LoadedModel
from visual_depth.stages.progress import report, with_progress
from visual_depth.store import parquet
from visual_depth.store.job import Job

SECONDS_BETWEEN_CHECKPOINTS = 60


def run(job: Job[Distilling]) -> None:
    settings, draw, folder = job.settings, StoredSamples(job.input("samples")), job.output().parent
    method = trained_for(settings, layer_order(job.paths("calibration")))
    model = LoadedModel(job, draw[0])
    torch.manual_seed(settings.seed)
    with new_adapter(model.vlm, settings.rank, settings.alpha, settings.dropout) as adapted:
        distiller = Distiller(model.vlm.decoder, adapted, method, settings, settings.seed)
        batches = _batches(len(draw), settings.epochs, settings.batch_size, settings.seed)
        _train(job, model.vlm, method, distiller, batches)

        steps_per_epoch = len(batches) // settings.epochs
        curve = [
            {"step": step + 1, "epoch": step // steps_per_epoch + 1, "loss": loss}
            for step, loss in enumerate(distiller.losses)
        ]
        remove_drafts(folder)
        with atomic(folder) as draft:
            save_adapter(model.vlm, adapted, draft, method, model.source)
            attachments = {file.name: file_digest(file) for file in draft.iterdir()}
            parquet.write(draft / job.output().name, "loss", [curve], model.provenance | {"attachments": attachments})
    shutil.rmtree(reuse.unfinished_folder(job), ignore_errors=True)


def _batches(samples: int, epochs: int, size: int, seed: int) -> list[list[int]]:
    shuffler = random.Random(seed)
    orders = [shuffler.sample(range(samples), samples) for _ in range(epochs)]
    return [order[start : start + size] for order in orders for start in range(0, samples, size)]


def _train(job: Job[Distilling], vlm: VLM, method: Method, distiller: Distiller, batches: list[list[int]]) -> None:
    checkpoint = reuse.unfinished_folder(job) / "checkpoint.pt"
    if checkpoint.exists():
        distiller.restore(checkpoint)
    remaining, saved = batches[len(distiller.losses) :], time.monotonic()
    with interruption.deferred() as interrupted:
        report(job, f"training from step {len(distiller.losses) + 1} of {len(batches)}")
        steps = with_progress(job, remaining, "steps")
        for _, examples in zip(steps, _examples(job, vlm, method, remaining), strict=True):
            distiller.step(examples)
            if interrupted() or time.monotonic() - saved > SECONDS_BETWEEN_CHECKPOINTS:
                distiller.save(checkpoint)
                saved = time.monotonic()
                if interrupted():
                    interruption.stop()


def _examples(job: Job[Distilling], vlm: VLM, method: Method, batches: list[list[int]]) -> Iterator[list[Example]]:
    settings, draw, targets = job.settings, StoredSamples(job.input("samples")), _targets(job, vlm)

    def processed(index: int) -> tuple[ExampleInputs, list[int]]:
        sample = draw[index]
        turn = turn_of(sample, written_form(settings.task, sample), settings)
        return example_inputs(vlm, method, turn), targets[sample.id]

    for batch in one_ahead(list(map(processed, batch)) for batch in batches):
        yield [Example.of(vlm, method, inputs, target) for inputs, target in batch]


def _targets(job: Job[Distilling], vlm: VLM) -> dict[str, list[int]]:
    """Base's tokens, and the end token if base wrote one. A reply that ran out of tokens is not taught to end."""
    usual_end = vlm.processor.tokenizer.eos_token_id
    end = usual_end if usual_end in vlm.end_tokens else vlm.end_tokens[0]
    return {
        row["sample"]: [*row["token_ids"], end][: row["new_tokens"]]
        for path in job.paths("generations")
        for row in pq.read_table(path, columns=["sample", "token_ids", "new_tokens"]).to_pylist()
    }
