"""What is known of a study before any job runs: its models, its datasets, and their cuts and settings."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from visual_depth import data
from visual_depth.config.entries import Dataset, Model
from visual_depth.config.files import Config
from visual_depth.config.sections import AUTO, resolve_cuts
from visual_depth.core.savings import check_aim
from visual_depth.data.prompts import Wording
from visual_depth.data.records import Survey
from visual_depth.data.sources import local_tables, survey
from visual_depth.errors import InputError
from visual_depth.families.checkpoint import check_holds_weights, count_parameters, local_folder, read_config
from visual_depth.families.family import Family, OnServer
from visual_depth.families.registry import LLAMA_DEFAULTS, check_loadable, check_quantization, family_of, text_config
from visual_depth.files import atomic, cache_folder, digest_of, fingerprint, stamp
from visual_depth.methods.method import Call
from visual_depth.methods.on_server import base_call, calls_for
from visual_depth.methods.suits import changes_weights, single_passes
from visual_depth.methods.variants import LoadOptions
from visual_depth.names import Split
from visual_depth.store.identity import weights_fingerprint
from visual_depth.study.candidates import Tried, asked_for, settings_to_try, why_model_cannot_run
from visual_depth.study.precisions import expected_device

# A guess on the safe side, for the layers, the two embeddings and the tower.
WEIGHTS_PER_SQUARED_WIDTH, WEIGHTS_PER_WIDTH, TOWER_BILLIONS = 19, 300_000, 0.5
LARGE_BYTES = 10_000_000


@dataclass(frozen=True)
class StudyModel:
    entry: Model
    methods: Sequence[Mapping[str, Any]] = ()
    """The config's entries of `methods`, if the model takes part in that stage."""

    @property
    def load_options(self) -> LoadOptions:
        """How its jobs will load it, as far as that is known before they run."""
        stated = self.entry.model_dump(include=set(LoadOptions._fields))
        return LoadOptions(**stated)._replace(device=expected_device(self.entry))

    @cached_property
    def siblings(self) -> list["StudyModel"]:
        """The further models that its jobs load, for the settings that run on other weights."""
        asked = (method for entry in self.methods for method, _ in asked_for(entry, self) if changes_weights(method))
        passes = (each for method in asked if not why_model_cannot_run(method, self) for each in single_passes(method))
        found = []
        for variant in filter(None, dict.fromkeys(each.model_variant().to_load for each in passes)):
            own = self.load_options.under(variant)._asdict()
            sizes = dict.fromkeys(("layers", "width", "billions") if variant.model else ())
            changes = {key: own[key] for key in ("source", "revision", "dtype", "processor", "quantization")}
            found.append(StudyModel(self.entry.model_copy(update=changes | sizes)))
        return found

    @property
    def other_models(self) -> list["StudyModel"]:
        """The `siblings` that need a download or a processor of their own."""
        own = {"source", "revision", "processor"}
        return [
            each for each in self.siblings if each.entry.model_dump(include=own) != self.entry.model_dump(include=own)
        ]

    @cached_property
    def config(self) -> Mapping[str, Any]:
        """The checkpoint's own config, which may have to be downloaded."""
        config = read_config(self.entry.source, self.entry.revision)
        family_of(config, self.entry.source)
        check_quantization(config, self.entry.quantization, self.entry.source)
        return config

    @property
    def family(self) -> Family:
        return OnServer() if self.entry.endpoint else family_of(self.config, self.entry.source)

    @property
    def why_no_insides(self) -> str | None:
        """Why the paper's stages cannot run on it. A stated depth says that they can, and spares a download."""
        return None if self.entry.layers else self.family.why_no_decoder_steps

    @property
    def folder(self) -> Path | None:
        return None if self.entry.endpoint else local_folder(self.entry.source)

    @property
    def _decoder(self) -> Mapping[str, Any]:
        return {**LLAMA_DEFAULTS, **text_config(self.config)}

    @property
    def layers(self) -> int:
        """The number of the decoder's layers, or 0 if they are out of reach."""
        return self.entry.layers or (0 if self.family.why_no_token_steps else self._decoder["num_hidden_layers"])

    @property
    def width(self) -> int:
        if self.entry.width or self.entry.layers or self.entry.endpoint:
            return self.entry.width or 128 * self.layers  # The usual proportion, if only the depth is stated.
        return self._decoder["hidden_size"]

    @cached_property
    def billions(self) -> float:
        """The billions of parameters, counted from the weights, or guessed for a plan that may not fetch them."""
        if self.entry.billions or self.entry.endpoint:
            return self.entry.billions or 0
        if count := count_parameters(self.entry.source, self.entry.revision, ask_the_hub=not self.entry.layers):
            return count / 1e9
        decoder = {} if self.entry.layers else self._decoder
        experts = decoder.get("num_experts") or decoder.get("num_local_experts") or 0
        in_experts = 3 * self.width * experts * decoder.get("moe_intermediate_size", 0)
        in_layers = (WEIGHTS_PER_SQUARED_WIDTH * self.width**2 + in_experts) * self.layers
        return TOWER_BILLIONS + (in_layers + WEIGHTS_PER_WIDTH * self.width) / 1e9

    @cached_property
    def fingerprint(self) -> str | None:
        return None if self.entry.endpoint else weights_fingerprint(self.entry.source)

    def check_against_checkpoint(self) -> None:
        if self.entry.endpoint:
            return
        check_loadable(self.config, self.entry.source)
        if self.entry.layers and self.family.why_no_decoder_steps:
            raise InputError(f"model '{self.entry.name}' cannot state `layers`: {self.family.why_no_decoder_steps}")
        if self.layers and (actual := self._decoder["num_hidden_layers"]) != self.layers:
            raise InputError(f"model '{self.entry.name}' states {self.layers} layers, but has {actual}")
        try:
            check_holds_weights(self.entry.source)
        except InputError as error:
            raise InputError(f"model '{self.entry.name}': {error}") from None


@dataclass(frozen=True)
class StudyDataset:
    entry: Dataset
    seed: int

    @cached_property
    def survey(self) -> Survey:
        return remembered_survey(self.entry, self.seed)

    @property
    def max_new_tokens(self) -> int:
        return self.entry.max_new_tokens or self.survey.max_new_tokens

    @property
    def wording(self) -> Wording:
        """The config's, or else the source's own."""
        system = self.survey.reading.system if self.entry.system is None else self.entry.system or None
        return Wording(self.entry.prompt, self.entry.template or self.survey.template, system)

    @cached_property
    def fingerprints(self) -> dict[Split, str | None]:
        return {"evaluation": fingerprint(self.survey.files), "training": fingerprint(self.survey.training_files)}

    def count(self, stage: str) -> int:
        """Returns how many samples `stage` runs on."""
        limits: Mapping[Any, int] = self.entry.stage_limits
        return min(self.survey.evaluation, limits.get(stage, self.survey.evaluation))


def remembered_survey(dataset: Dataset, seed: int) -> Survey:
    """Surveys a dataset. A large table's survey is cached, so its images are not read at each start."""
    tables = local_tables(dataset)
    if sum(table.stat().st_size for table in tables) < LARGE_BYTES:
        return survey(dataset, seed)
    # Other readers may understand the same table otherwise.
    readers = sorted(Path(data.__file__).parent.rglob("*.py"))
    key = digest_of([dataset.model_dump(), seed, *map(stamp, (*tables, *readers))])
    memo, stored = cache_folder() / f"survey-{key}.json", TypeAdapter(Survey)
    with suppress(OSError, ValueError):
        return stored.validate_json(memo.read_bytes())
    found = survey(dataset, seed)
    if found.self_contained:
        with suppress(OSError), atomic(memo) as draft:  # A read-only home only costs time.
            draft.write_bytes(stored.dump_json(found))
    return found


def _methods_for(model: Model, config: Config) -> Sequence[Mapping[str, Any]]:
    takes_part = config.compares(model.name) and (model.stages is None or "methods" in model.stages)
    return config.methods or () if takes_part else ()


class Pair(NamedTuple):
    model: str
    dataset: str


class Study:
    """Asks its sources as late as it can: every cluster job parses the Snakefile again, for one pair."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.models = {entry.name: StudyModel(entry, _methods_for(entry, config)) for entry in config.models}
        self.datasets = {entry.name: StudyDataset(entry, config.seed) for entry in config.datasets}
        self._methods: dict[Pair, Tried] = {}

    def is_chosen(self, pair: Pair, stage: str) -> bool:
        chosen = (self.models[pair.model].entry.stages, self.datasets[pair.dataset].entry.stages)
        if stage == "methods" and not self.config.compares(*pair):
            return False
        return all(stages is None or stage in stages for stages in chosen)

    def calls(self, model: str) -> list[Call]:
        """Returns the call to base's server, and one for each other server that its settings ask."""
        base = base_call(self.models[model].entry)
        pairs = (pair for pair in self.pairs if pair.model == model and self.is_chosen(pair, "methods"))
        methods = (each.rebuilt(()).method for pair in pairs for each in self.methods(pair).settings)
        found = [base, *(call._replace(body=base.body) for method in methods for call in calls_for(method, base))]
        return [call for index, call in enumerate(found) if call not in found[:index]]

    @property
    def pairs(self) -> list[Pair]:
        return [Pair(model, dataset) for model in self.models for dataset in self.datasets]

    def methods(self, pair: Pair) -> Tried:
        if pair not in self._methods:
            self._methods[pair] = settings_to_try(self.config, self.models[pair.model], self.datasets[pair.dataset])
        return self._methods[pair]

    def check_methods(self) -> None:
        """Refuses a method that the config names and that can run nowhere. One of `auto` is only left out."""
        left_out = [self.methods(pair).left_out for pair in self.pairs if self.is_chosen(pair, "methods")]
        for index, name, reason in left_out[0] if left_out else ():
            is_named = self.config.methods and self.config.methods[index]["use"] != AUTO
            if is_named and all(any(each[:2] == (index, name) for each in own) for own in left_out):
                raise InputError(f"methods[{index}]: {name} suits no model and dataset of this study: {reason}")
        for name in {pair.model for pair in self.pairs if self.config.methods and self.is_chosen(pair, "methods")}:
            calls = self.calls(name) if self.models[name].entry.endpoint else []
            check_aim(self.config.recommendation.minimise, [call.prices for call in calls])

    def cuts(self, model: str, section: str) -> list[int]:
        try:
            return resolve_cuts(getattr(self.config, section).cuts, self.models[model].layers)
        except InputError as error:
            raise InputError(f"{section}.cuts, for model '{model}': {error}") from None
