"""A study's model: pinned once, loaded once by each process, checked against stock, with its image features on disk."""

import gc
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, cast

import numpy as np
from pydantic import Field

from visual_depth.backends.backend import Backend
from visual_depth.config.entries import Model
from visual_depth.config.sections import Section
from visual_depth.core.ask import PromptFormat
from visual_depth.data.prompts import Wording
from visual_depth.data.sample import Sample
from visual_depth.data.stored_samples import StoredSamples
from visual_depth.errors import InputError
from visual_depth.families.checkpoint import locate, read_config
from visual_depth.files import atomic, cache_folder, digest_of
from visual_depth.machine import hardware
from visual_depth.methods.method import Call
from visual_depth.names import Split, Task
from visual_depth.store import parquet
from visual_depth.store.identity import Identity, model_key, pinned
from visual_depth.store.parquet import Row
from visual_depth.study import layout
from visual_depth.study.job import Cores, Job, package_versions
from visual_depth.study.study import Pair, Study

if TYPE_CHECKING:
    from torch import Tensor

    from visual_depth.backends.engine.vlm import VLM
    from visual_depth.backends.server.server import Server
    from visual_depth.backends.stock.whole import StockModel

PROCESSING_PACKAGES = ("transformers", "tokenizers", "torchvision", "pillow")
_held: dict[str, "VLM | StockModel"] = {}
_served: dict[tuple[Path, str], Identity] = {}


class Pin(Job):
    """Downloads a model and pins the revision that every later job loads, or notes what its servers serve."""

    rule = "model"
    fingerprinted = "the weights"

    model: str
    source: str
    revision: str | None = None
    layers: int
    fingerprint: str | None = None
    calls: list[Call] = []  # noqa: RUF012
    """The calls to a served model's own server, and to those that its settings ask."""
    served: Model | None = Field(default=None, exclude=True)

    @classmethod
    def plan(cls, study: Study, model: str) -> dict[str, Any]:
        own = study.models[model]
        origin = own.entry.model_dump(include={"source", "revision"})
        served = {"served": own.entry, "calls": study.calls(model)} if own.entry.endpoint else {}
        return {"model": model, **origin, "layers": own.layers, "fingerprint": own.fingerprint, **served}

    def run(self) -> None:
        if self.served:
            weights = self.served_today()
            family = weights["software"]
        else:
            weights = pinned(self.source, self.revision)
            folder = locate(self.source, weights["revision"], weights.get("base_revision")).weights
            family = read_config(str(folder), None)["model_type"]
        row = {"model": self.model, **weights, "family": family, "layers": self.layers}
        self.write(self.output(), "model", [[row]], models={self.model: weights})

    def served_today(self) -> Identity:
        """Returns what the servers serve now. They are asked once for each run."""
        if (key := (self.root.resolve(), self.model_dump_json())) not in _served:
            assert self.served
            server = _server(self.served, self.root)
            server.identify(self.calls)
            _served[key] = server.identity
        return _served[key]

    def stale_reason(self, provenance: Mapping[str, Any]) -> str | None:
        with suppress(InputError):  # Results stand while their server is down. A job that needs it says so.
            if self.served and self.served_today() != provenance["models"][self.model]:
                return "an endpoint serves another model than it did"
        return None


def _server(entry: Model, root: Path, known: Mapping[str, Any] = {}) -> "Server":
    from visual_depth.backends.server.server import Server  # Its client takes a second to import.

    return Server(entry, root / layout.SPENT.format(model=entry.name), known)


class OnPair(Job):
    """A job on one model's results for one dataset."""

    cores: ClassVar[Cores] = "a share"

    model: str
    dataset: str
    task: Task
    seed: int

    @classmethod
    def on(cls, study: Study, pair: Pair) -> dict[str, Any]:
        return {**pair._asdict(), "task": study.datasets[pair.dataset].survey.task, "seed": study.config.seed}

    @property
    def columns(self) -> dict[str, str]:
        return {"model": self.model, "dataset": self.dataset, "task": self.task}


class Loading(Section):
    dtype: str
    device: str
    processor: dict[str, Any]
    quantization: str | None = None


class OnModel(OnPair):
    """A job that may load the model."""

    stage: ClassVar[str]
    """The stage under which a plan lists the job."""
    split: ClassVar[Split] = "evaluation"

    loading: Loading
    prompt: str | None = None
    template: str | None = None
    system: str | None = None
    folder: str | None = Field(default=None, exclude=True)
    """Where a local model is today."""
    served: Model | None = Field(default=None, exclude=True)
    budget_mb: int = Field(default=0, exclude=True)
    has_gpu: bool = Field(default=False, exclude=True)

    @classmethod
    def on(cls, study: Study, pair: Pair, **inputs: Sequence[str]) -> dict[str, Any]:
        entry = study.models[pair.model].entry
        card = layout.path(layout.MODEL, model=pair.model)
        samples = layout.path(layout.SAMPLES, dataset=pair.dataset, split=cls.split)
        return super().on(study, pair) | {
            **vars(study.datasets[pair.dataset].wording),
            "loading": entry.model_dump(include=set(Loading.model_fields)),
            "folder": (folder := study.models[pair.model].folder) and str(folder.resolve()),
            "served": entry if entry.endpoint else None,
            "inputs": {"models": [card], "samples": [samples], **inputs},
        }

    @property
    def prompt_format(self) -> PromptFormat:
        return PromptFormat(self.dataset, self.task, Wording(self.prompt, self.template, self.system))

    @property
    def drawn_samples(self) -> StoredSamples:
        return StoredSamples(self.input("samples"))

    @property
    def weights(self) -> Identity:
        """The identity of the model's weights, as they were pinned."""
        return parquet.read_footer(self.input("models")).provenance["models"][self.model]

    def stale_reason(self, provenance: Mapping[str, Any]) -> str | None:
        (ran_as,), then, now = provenance["models"].values(), provenance["packages"], package_versions()
        if "unused_weights" in ran_as:
            return "it was made with only part of the checkpoint"
        upgraded = [name for name in PROCESSING_PACKAGES if name in then and then[name] != now.get(name)]
        if upgraded and "endpoint" not in ran_as and ran_as.get("inputs", "unknown") != self._inputs_today():
            return f"with today's {upgraded[0]}, the model may be given other pixels or tokens"
        return super().stale_reason(provenance)

    def _inputs_today(self) -> str:
        """Returns `Chat.fingerprint`. That takes torch, so it is cached for as long as the packages stay."""
        key = digest_of([model_key({**self.weights, **self.loading.model_dump()}), package_versions()])
        if (memo := cache_folder() / f"inputs-{key}").exists():
            return memo.read_text()
        from visual_depth.backends.engine.chat import load_chat

        found = load_chat(self.source, self.weights["revision"], self.loading.processor).fingerprint
        with suppress(OSError), atomic(memo) as draft:  # A read-only home only costs time.
            draft.write_text(found)
        return found

    def needs_model(self) -> bool:
        """Says whether the job must load its model, which it need not if all its requests are stored."""
        return True

    def backend(self, first: Sample) -> Backend:
        if self.served:
            return self.server(self.weights["servers"])
        if self.has_gpu:
            _check_torch_can_use_it()
        weights = self.weights
        origin = {key: weights.get(key) for key in ("revision", "base_revision")} | {"source": self.source}
        vlm = _held_model(weights, **origin, memory_gb=self.budget_mb / 1024, **self.loading.model_dump())
        vlm.identity = {**weights, **vlm.loaded_as, **vlm.fingerprints}
        shared, vlm.on_progress = _SharedByJobs(self, vlm), lambda done: None
        vlm.keep_features_in(shared.vision_features)
        shared.self_check(first, vlm)
        vlm.hooks.on_load = partial(shared.self_check, first)
        return vlm

    def server(self, known: Mapping[str, Any] = {}) -> "Server":
        assert self.served
        return _server(self.served, self.root, known)

    def load(self, first: Sample) -> "VLM":
        """Loads the model of a stage that takes only those which the engine runs."""
        return cast("VLM", self.backend(first))

    @property
    def source(self) -> str:
        return self.folder or self.weights["source"]

    def made_by(self, identity: Identity) -> dict[str, Any]:
        """Returns what its outputs' provenance says of the model."""
        return {
            "models": {self.model: identity},
            "engine_version": parquet.CACHE_VERSIONS["replies"],
            "machine": hardware(),
        }


def _check_torch_can_use_it() -> None:
    import torch

    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:
        raise InputError(
            f"this job was given a GPU, and torch {torch.__version__} cannot use it: {error}. Install the build of "
            "torch for the CUDA version that `nvidia-smi` prints, or a newer driver, or give the model `device: cpu`"
        ) from None


def _held_model(weights: Identity, **loading: Any) -> "VLM | StockModel":
    """Loads a model, or returns the one that this process has kept from its last job."""
    from visual_depth.backends.loading import load_model

    key = json.dumps([weights, loading], sort_keys=True)
    if key not in _held:
        drop_model()
        _held[key] = load_model(**loading)
    return _held[key]


def drop_model() -> None:
    if _held:
        _held.clear()
        gc.collect()


class _SharedByJobs:
    """What every job would compute alike that runs this model with these packages."""

    def __init__(self, job: OnModel, vlm: "VLM | StockModel") -> None:
        self._job, self._provenance = job, job.provenance(**job.made_by(vlm.identity))
        packages = self._provenance["packages"]
        self._made_with = [{**job.weights, **vlm.loaded_as}, packages["torch"], packages["transformers"]]

    def vision_features(self, key: str, compute: Callable[[], "Tensor"]) -> "Tensor":
        import torch

        levels = self._cached("vision", key, lambda: [parquet.as_row(level) for level in compute()])
        return torch.from_numpy(np.stack([parquet.as_array(level) for level in levels]))

    def self_check(self, sample: Sample, model: "VLM | StockModel") -> None:
        """Checks base or a sibling against stock, once for each dataset, which brings image shapes of its own."""
        from visual_depth.backends.checking import largest_difference

        name = other.source if (other := model.variant.model) else self._job.model

        def checked() -> list[Row]:
            found, allowed = largest_difference(model, self._job.prompt_format.plain_turn(sample), f"model '{name}'")
            return [{"sample": sample.id, "difference": found, "tolerance": allowed}]

        self._cached("self_check", self._job.dataset + repr(model.variant) * bool(model.variant), checked)

    def _cached(self, kind: str, key: str, compute: Callable[[], list[Row]]) -> list[Row]:
        name = digest_of([*self._made_with, parquet.CACHE_VERSIONS[kind], key])
        path = self._job.root / "cache" / kind / self._job.model / f"{name}.parquet"
        with suppress(InputError):  # Absent or damaged, it is made again.
            parquet.verified(path)
            return next(parquet.row_groups(path)).to_pylist()
        rows = compute()
        parquet.write(path, kind, [rows], self._provenance | parquet.of_cache(kind))
        return rows
