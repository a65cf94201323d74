"""Defines the jobs that ask a model about a shard of samples, and that then score its replies.

They are separate jobs, so a new metric runs no model.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from visual_depth.config import sections
from visual_depth.config.entries import Dataset
from visual_depth.config.metrics import AddedMetric
from visual_depth.core.ask import LabeledRequest, ModelInfo, PromptFormat, SampleContext, ask, keyed_passes
from visual_depth.core.score import score, unreadable
from visual_depth.data.sample import Sample
from visual_depth.errors import InputError
from visual_depth.families.checkpoint import fetch, read_config
from visual_depth.files import digest_of, fingerprint
from visual_depth.names import BASE
from visual_depth.requests import Adapter
from visual_depth.scoring.added import Added, add_scores
from visual_depth.scoring.benchmark import BenchmarkScores
from visual_depth.scoring.conventions import CONVENTION_COLUMNS, FOLLOWS, Conventions
from visual_depth.scoring.metric import files_of
from visual_depth.store import parquet, replies
from visual_depth.store.identity import Identity, weights_fingerprint
from visual_depth.store.parquet import Footer, Row
from visual_depth.store.replies import ReplyStore, plain
from visual_depth.store.schemas import ADDED, schema_of
from visual_depth.study import layout
from visual_depth.study.job import Job, package_versions
from visual_depth.study.layout import Outputs
from visual_depth.study.model import OnModel
from visual_depth.study.settings import layer_order
from visual_depth.study.study import Pair, Study, StudyDataset

ROWS_SCORED_AT_ONCE = 50_000


class Shard(OnModel):
    """A job that runs the model on part of the drawn samples."""

    samples: tuple[int, int]
    """The index of the shard's first sample among the drawn samples, and the index after its last."""

    @classmethod
    def count(cls, dataset: StudyDataset) -> int:
        """Returns how many samples all the shards take."""
        return dataset.count(cls.stage)

    @classmethod
    def places(cls, study: Study, pair: Pair) -> list[tuple[int, int]]:
        count, size = cls.count(study.datasets[pair.dataset]), study.config.shard_size
        return [(start, min(start + size, count)) for start in range(0, count, size)]

    @classmethod
    def files(cls, study: Study, pair: Pair, outputs: Outputs | None = None) -> list[str]:
        """Returns one output path for each shard. By default these are the shards' generations."""
        shards = range(len(cls.places(study, pair)))
        return [layout.path(outputs or layout.generations(cls.rule), **pair._asdict(), shard=each) for each in shards]

    @classmethod
    def plan(cls, study: Study, model: str, dataset: str, shard: str) -> dict[str, Any]:
        pair = Pair(model, dataset)
        own = cls.settings_for(study, pair) | {"samples": cls.places(study, pair)[int(shard)]}
        return cls.on(study, pair, **cls.inputs_for(study, pair)) | own

    @classmethod
    def settings_for(cls, study: Study, pair: Pair) -> dict[str, Any]:
        return {}

    @classmethod
    def inputs_for(cls, study: Study, pair: Pair) -> dict[str, list[str]]:
        """Returns the job's inputs besides the model and the samples."""
        return {}

    @property
    def indices(self) -> range:
        return self.indices_in(self.drawn_samples)

    def indices_in(self, drawn_samples: Sequence[Sample]) -> range:
        # A Hub dataset may hold fewer samples than the config allows for, which leaves shards empty.
        return range(len(drawn_samples))[slice(*self.samples)]


class Experiment(Shard):
    """A job that generates replies for a shard. A subclass lists the `requests` that it makes of each sample."""

    max_new_tokens: int

    def requests(self, context: SampleContext) -> Iterator[LabeledRequest]:
        raise NotImplementedError

    @classmethod
    def plan(cls, study: Study, model: str, dataset: str, shard: str) -> dict[str, Any]:
        return {"max_new_tokens": study.datasets[dataset].max_new_tokens} | super().plan(study, model, dataset, shard)

    @property
    def prompt_format(self) -> PromptFormat:
        return replace(super().prompt_format, max_new_tokens=self.max_new_tokens)

    @property
    def model_info(self) -> ModelInfo:
        layers = pq.read_table(self.input("models"), columns=["layers"])["layers"][0].as_py()
        return ModelInfo(
            layers, dict(map(stored_adapter, self.paths("adapters"))), layer_order(self.paths("calibration"))
        )

    def asked(self, drawn_samples: Sequence[Sample], model: ModelInfo) -> Iterator[Iterator[LabeledRequest]]:
        """Returns the requests for each of the shard's samples."""
        prompt_format = self.prompt_format
        return (
            self.requests(SampleContext(drawn_samples, index, prompt_format, model))
            for index in self.indices_in(drawn_samples)
        )

    def keys(self, drawn_samples: Sequence[Sample], model: ModelInfo) -> list[str]:
        """Returns a cache key for each generation and each of its passes, so equal requests repeat their keys."""
        keyed = (
            keyed_passes(each.request, model.layers) for asked in self.asked(drawn_samples, model) for each in asked
        )
        return [key for passes in keyed for key in passes.values()]

    @property
    def reply_folder(self) -> Path:
        return self.root / replies.FOLDER / self.model / self.dataset

    def store(self, weights: Identity) -> ReplyStore:
        """Returns the reply store of these weights, loaded as the config says."""
        return ReplyStore(self.reply_folder, {**weights, **self.loading.model_dump()}, is_stale=self.stale_reason)

    def stale_reason(self, provenance: Mapping[str, Any]) -> str | None:
        if provenance["format_version"] == 1 and _was_saved_in_4_bits(self.source, self.weights["revision"]):
            return "the FLOPs of its 4-bit weights were not counted"
        return super().stale_reason(provenance)

    def made_with(self, store: ReplyStore, keys: Collection[str], is_adding: bool = False) -> list[dict[str, str]]:
        """Returns the package versions that the job's replies were made with, which may be older than the job."""
        found = store.packages_behind(keys)
        return found + [package_versions()] * (is_adding and package_versions() not in found)

    def needs_model(self) -> bool:
        if not self.reply_folder.is_dir():
            return True
        keys = set(self.keys(self.drawn_samples, self.model_info))
        return keys != self.store(self.weights).held(keys)[1]

    def run(self) -> None:
        drawn_samples, model_info, weights, backend = self.drawn_samples, self.model_info, self.weights, None
        keys = set(self.keys(drawn_samples, model_info))
        identity, stored = self.store(weights).held(keys)
        if keys - stored:
            backend = self.backend(drawn_samples[self.samples[0]])
            identity = backend.identity
        identity = {**(identity or self.loading.model_dump()), **weights}
        provenance = self.provenance(**self.made_by(identity if keys else weights))
        store = ReplyStore(self.reply_folder, identity, provenance, self.stale_reason)
        new = len(plain(keys - store.held(keys)[1])) if backend else 0
        self.note(f"{len(plain(keys)) - new:,} replies stored, {new:,} new")
        provenance["made_with"] = self.made_with(store, keys, is_adding=bool(backend))
        if backend:
            backend.on_progress = self.counter(new, "replies")
        answered = ask(
            backend.answer if backend else None, self.asked(drawn_samples, model_info), model_info.layers, store
        )
        if self.runs_own_code:  # The footer comes first, and must name every file that its replies depend on.
            answered = iter(list(answered))
            provenance["reads"] = store.files_read_for(keys)
        rows = ([self.columns | row for row in of_sample] for of_sample in answered)
        parquet.write(self.output(), "generations", rows, provenance)


def _was_saved_in_4_bits(source: str, revision: str | None) -> bool:
    with suppress(InputError):  # Its results are all that is here.
        return "quantization_config" in read_config(source, revision)
    return False


def stored_adapter(loss_curve: Path) -> tuple[str, Adapter]:
    """Returns the name of the adapter whose checksum this file records, and the adapter."""
    provenance = parquet.read_footer(loss_curve).provenance
    settings = provenance["settings"]
    digest = digest_of([provenance["attachments"]["adapter_model.safetensors"], settings["alpha"]])
    return loss_curve.parent.name, Adapter(loss_curve.parent, digest)


class Score(Job, sections.Scoring):
    rule = "score"
    version = 5
    fingerprinted = "the embedder"
    cores = "a share"
    embeds = True

    fingerprint: str | None = None
    metrics: list[AddedMetric] = []  # noqa: RUF012
    metrics_code: str | None = None
    """The fingerprint of the files that define the `metrics`."""

    @property
    def runs_own_code(self) -> bool:
        return self.metrics_code is not None

    @classmethod
    def plan(
        cls, study: Study, experiments: Mapping[str, type[Experiment]], stage: str, model: str, dataset: str
    ) -> dict[str, Any]:
        section, inputs = study.config.scoring, {"generations": experiments[stage].files(study, Pair(model, dataset))}
        if study.datasets[dataset].entry.format == "lmms-eval":
            inputs["samples"] = [layout.path(layout.SAMPLES, dataset=dataset, split="evaluation")]
        metrics = study.config.metrics_of(study.datasets[dataset].survey.task)
        own = {"metrics": metrics, "metrics_code": fingerprint(files_of([Added(each) for each in metrics]))}
        return {**section.model_dump(), **own, "fingerprint": weights_fingerprint(section.embedder), "inputs": inputs}

    def run(self) -> None:
        shards = self.paths("generations")
        telling = self.scan("generations", "generations").select(CONVENTION_COLUMNS)
        telling = telling.filter((pl.col("control") == BASE) | (pl.col("image_scale") != 1))
        rows = telling.collect().to_dicts()
        bases, conventions = [row for row in rows if row["control"] == BASE], Conventions.of(rows)
        warnings, lengths = (
            list(unreadable(bases, self.embedder)),
            lengths_of({each: self.footers[each] for each in shards}),
        )
        for warning in warnings:
            self.say(f"warning: {warning}")
        if lengths:
            self.note(lengths)
        templated = any(self.footers[shard].provenance["settings"].get("template") for shard in shards)
        batches = (rows for shard in self.counted(shards, "shards") for rows in _batches(shard))
        every_reply = (row for shard in shards for rows in _batches(shard) for row in rows)
        benchmark = benchmark_scores(self, every_reply)
        scores: Iterable[Any] = score(batches, bases, self.embedder, benchmark, templated, conventions)
        more: dict[str, Any] = {FOLLOWS: conventions.follows_the_image}
        if any(row["form"] in ("caption", "open", "chain") for row in bases):
            more["embedder"] = f"{self.embedder} at {self.fingerprint or fetch(self.embedder, None).name}"
        if added := [Added(each) for each in self.metrics]:  # The footer comes first, and tells of them.
            names = [each.name for each in added]
            schema = schema_of("scores", names)
            scores = [pa.Table.from_pylist(add_scores(rows, added), schema) for rows in scores]
            more |= {ADDED: names, "corpus_metrics": [each.name for each in added if each.is_of_a_corpus]}
        self.write(self.output(), "scores", scores, warnings=warnings, lengths=lengths, **more)


def benchmark_scores(job: Job, replies: Iterable[Row]) -> BenchmarkScores | None:
    """Returns a benchmark's scorer if the job has a benchmark's samples among its inputs, and otherwise None."""
    for path in job.paths("samples"):
        if (entry := Dataset(**job.footers[path].provenance["settings"]["entry"])).format == "lmms-eval":
            return BenchmarkScores(entry.benchmark_name, path, replies)
    return None


def _batches(shard: Path) -> Iterator[list[Row]]:
    """Yields a shard's rows in batches. Row groups hold whole samples, so each row's base is in the same batch."""
    rows: list[Row] = []
    for group in parquet.row_groups(shard):
        rows += group.to_pylist()
        if len(rows) > ROWS_SCORED_AT_ONCE:
            yield rows
            rows = []
    yield rows


def lengths_of(shards: Mapping[Path, Footer]) -> str | None:
    """Describes the range of a sample's image tokens, and how many replies reached the token limit."""
    image_tokens, counts, limit = set[int](), Counter[tuple[str, bool]](), None
    for path, footer in shards.items():
        limit = footer.provenance["settings"].get("max_new_tokens")
        for row in pq.read_table(path, columns=["control", "form", "image_tokens", "token_ids"]).to_pylist():
            image_tokens.add(row["image_tokens"])
            if limit and row["form"] not in ("letter", "chain") and row["control"] in (None, "base"):
                counts[row["control"] or "other", len(row["token_ids"]) >= limit] += 1
    if not image_tokens - {None}:
        return None
    least, most = min(image_tokens), max(image_tokens)
    words = f"{least:,}{f' to {most:,}' * (most > least)} image tokens a sample"
    if counts:
        base, other = (
            f"{counts[kind, True]:,} of {counts[kind, True] + counts[kind, False]:,}" for kind in ("base", "other")
        )
        words += f"; {base} replies of base and {other} others reached max_new_tokens ({limit})"
    return words
