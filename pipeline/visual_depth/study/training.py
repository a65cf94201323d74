"""Defines the jobs that learn from the training samples: a setting's adapter, and ShortV's ranking of the layers."""

import random
import re
import shutil
import signal
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow.parquet as pq

from visual_depth.config import sections
from visual_depth.core.ask import LabeledRequest, SampleContext
from visual_depth.data.prompts import written_form
from visual_depth.files import atomic, file_digest, remove_drafts
from visual_depth.methods.cuts import Cut
from visual_depth.methods.method import Method
from visual_depth.methods.shortv import ShortV
from visual_depth.names import BASE
from visual_depth.requests import Greedy
from visual_depth.study import layout
from visual_depth.study.experiment import Experiment
from visual_depth.study.job import Rule
from visual_depth.study.reuse import Reusable
from visual_depth.study.settings import StoredSetting, layer_order
from visual_depth.study.study import Pair, Study, StudyDataset

if TYPE_CHECKING:
    from visual_depth.backends.engine.training import Distiller, Example
    from visual_depth.backends.engine.vlm import VLM

# ShortV's authors rank the layers on this many samples.
CALIBRATION_SAMPLES = 40
SECONDS_BETWEEN_CHECKPOINTS = 60
# The signals with which a cluster ends a job.
STOP_SIGNALS = (signal.SIGUSR2, signal.SIGTERM)
# The target tokens, by sample.
Targets = dict[str, list[int]]


def needs_training(study: Study, pair: Pair) -> str | None:
    return None if study.datasets[pair.dataset].survey.training else "it has no training samples; set `train_limit`"


class Teacher(Experiment):
    """A job that generates base's replies to the training samples, which every adapter learns from."""

    rule = "teacher"
    stage = "distillation"
    split = "training"

    @classmethod
    def count(cls, dataset: StudyDataset) -> int:
        return dataset.survey.training

    @classmethod
    def settings_for(cls, study: Study, pair: Pair) -> dict[str, Any]:
        longest = study.datasets[pair.dataset].max_new_tokens
        return {"max_new_tokens": min(longest, study.config.recovery.max_target_tokens)}

    def requests(self, context: SampleContext) -> Iterator[LabeledRequest]:
        yield context.written.base()


class Calibration(Experiment):
    """A job that freezes the image tokens of training samples in one layer at a time, to rank the layers."""

    rule = "calibration"
    stage = "methods"
    split = "training"

    @classmethod
    def count(cls, dataset: StudyDataset) -> int:
        return min(dataset.survey.training, CALIBRATION_SAMPLES)

    @classmethod
    def settings_for(cls, study: Study, pair: Pair) -> dict[str, Any]:
        return {"max_new_tokens": 1}

    @classmethod
    def needed_by(cls, study: Study, pair: Pair, settings: Iterable[StoredSetting]) -> dict[str, list[str]]:
        return {"calibration": cls.files(study, pair)} if any(each.calibrated for each in settings) else {}

    def requests(self, context: SampleContext) -> Iterator[LabeledRequest]:
        if context.sample.images:
            question, layers = context.questions[0], context.model.layers
            yield question.ask(Cut(layers), {"control": BASE}, strategy=Greedy(1))
            for layer in range(1, layers + 1):
                yield question.ask(ShortV(1, (layer,)), {"target": layer}, strategy=Greedy(1))


def adapter_files(pair: Pair, names: Iterable[str]) -> dict[str, list[str]]:
    """Returns the paths of the named adapters, in the form of a job's inputs."""
    return {"adapters": [layout.path(layout.ADAPTER, **pair._asdict(), adapter=name) for name in names]}


class Distil(Reusable, sections.Training):
    """A job that trains the adapter of a `cut` or a `setting`. If killed, it resumes from its last checkpoint."""

    rule = "distil"
    stage = "distillation"
    split = "training"

    cut: int | None = None
    setting: StoredSetting | None = None

    @property
    def runs_own_code(self) -> bool:
        return bool(self.setting and self.setting.runs_own_code)

    def stale_reason(self, provenance: Mapping[str, Any]) -> str | None:
        if provenance["format_version"] == 1 and self.read("models", "model")["family"].item() == "gemma3":
            return "it was taught another end token than base writes"
        return super().stale_reason(provenance)

    @classmethod
    def plan(cls, study: Study, model: str, dataset: str, adapter: str) -> dict[str, Any]:
        """Plans the job for the adapter in the folder `adapter`. A cut's adapter serves both recovery and methods."""
        pair, own = Pair(model, dataset), study.config.recovery.model_dump(exclude={"cuts", "max_target_tokens"})
        inputs = {"generations": Teacher.files(study, pair)}
        if cut := re.fullmatch(r"cut-(\d+)", adapter):
            return cls.on(study, pair, **inputs) | own | {"cut": int(cut[1])}
        setting = next(setting for setting in study.methods(pair).settings if setting.adapter == adapter)
        inputs |= Calibration.needed_by(study, pair, [setting])
        return cls.on(study, pair, **inputs) | own | {"setting": setting}

    @cached_property
    def method(self) -> Method:
        return (
            self.setting.rebuilt(layer_order(self.paths("calibration"))).method if self.setting else Cut(self.cut or 0)
        )

    def run(self) -> None:
        import torch

        from visual_depth.backends.engine.adapters import new_adapter, save_adapter
        from visual_depth.backends.engine.training import Distiller

        drawn_samples, folder, unfinished = self.drawn_samples, self.output().parent, self.unfinished
        vlm, batches = self.load(drawn_samples[0]), self._batches(len(drawn_samples))
        targets = self._targets(vlm)
        torch.manual_seed(self.seed)
        with new_adapter(vlm, self.rank, self.alpha, self.dropout) as adapted:
            distiller = Distiller(vlm.decoder, adapted, self.method, self, self.seed, vlm.budget)
            self._train(vlm, distiller, targets, batches, unfinished / "checkpoint.pt")
            curve = [
                {"step": step + 1, "epoch": step // (len(batches) // self.epochs) + 1, "loss": loss}
                for step, loss in enumerate(distiller.losses)
            ]
            remove_drafts(folder)
            with atomic(folder) as draft:
                save_adapter(vlm, adapted, draft, self.method, self.source)
                attachments = {file.name: file_digest(file) for file in draft.iterdir()}
                made_by = self.made_by(vlm.identity)
                self.write(draft / self.output().name, "loss", [curve], **made_by, attachments=attachments)
        shutil.rmtree(unfinished, ignore_errors=True)

    def _batches(self, samples: int) -> list[list[int]]:
        shuffler, size = random.Random(self.seed), self.batch_size
        orders = [shuffler.sample(range(samples), samples) for _ in range(self.epochs)]
        return [order[start : start + size] for order in orders for start in range(0, samples, size)]

    def _train(
        self, vlm: "VLM", distiller: "Distiller", targets: Targets, batches: list[list[int]], checkpoint: Path
    ) -> None:
        if checkpoint.exists():
            distiller.restore(checkpoint)
        remaining, saved = batches[len(distiller.losses) :], time.monotonic()
        with _deferred_stop_signals() as signals:
            self.note(f"training from step {len(distiller.losses) + 1} of {len(batches)}")
            for _, examples in zip(
                self.counted(remaining, "steps"), self._examples(vlm, targets, remaining), strict=True
            ):
                distiller.step(examples)
                if (stops := bool(signals)) or time.monotonic() - saved > SECONDS_BETWEEN_CHECKPOINTS:
                    distiller.save(checkpoint)
                    saved = time.monotonic()
                if stops:
                    break

    def _examples(self, vlm: "VLM", targets: Targets, batches: list[list[int]]) -> Iterator[list["Example"]]:
        from visual_depth.backends.engine.batching import one_ahead
        from visual_depth.backends.engine.training import Example, ExampleInputs, example_inputs

        drawn_samples = self.drawn_samples

        def processed(index: int) -> tuple[ExampleInputs, list[int]]:
            sample = drawn_samples[index]
            turn = self.prompt_format.turn(sample, written_form(self.task, sample))
            return example_inputs(vlm, self.method, turn), targets[sample.id]

        for batch in one_ahead((list(map(processed, batch)) for batch in batches), vlm.model.device):
            yield [Example.of(vlm, self.method, inputs, target) for inputs, target in batch]

    def _targets(self, vlm: "VLM") -> Targets:
        """Returns each sample's target tokens: base's reply, and the end token if base wrote one.

        A reply that ran out of tokens is not taught to end.
        """
        from visual_depth.backends.engine.training import end_token

        tables = (
            pq.read_table(path, columns=["sample", "token_ids", "new_tokens"]) for path in self.paths("generations")
        )
        replies, targets = {row["sample"]: row for table in tables for row in table.to_pylist()}, {}
        for sample in self.drawn_samples:
            written = targets[sample.id] = replies[sample.id]["token_ids"]
            if len(written) < replies[sample.id]["new_tokens"]:
                written.append(
                    end_token(vlm, self.prompt_format.turn(sample, written_form(self.task, sample)), written)
                )
        return targets


@contextmanager
def _deferred_stop_signals() -> Iterator[list[int]]:
    """Defers stop signals until the block ends, and yields the list of those received."""
    received: list[int] = []
    previous = {number: signal.signal(number, lambda number, _: received.append(number)) for number in STOP_SIGNALS}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    if received:
        signal.raise_signal(received[0])


RULES = (
    Rule.of(Teacher, layout.generations(Teacher.rule)),
    Rule.of(Calibration, layout.generations(Calibration.rule)),
    Rule.of(Distil, layout.ADAPTER),
)
