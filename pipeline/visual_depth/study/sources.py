"""What is known of a study's models and datasets before any job runs."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from visual_depth import data
from visual_depth.config.entries import Dataset, Model
from visual_depth.data.prompts import Wording
from visual_depth.data.sources import local_tables, survey
from visual_depth.data.survey import Survey
from visual_depth.errors import InputError
from visual_depth.families.checkpoint import checkpoint_files, local_folder, read_config
from visual_depth.families.family import Family
from visual_depth.families.registry import check_quantization, family_of, text_config
from visual_depth.files import atomic, cache_folder, digest_of, fingerprint, stamp
from visual_depth.names import Split
from visual_depth.store.identity import weights_fingerprint

# LLaVA-1.5-7B's config.json leaves its decoder at transformers' defaults.
LLAMA_DEFAULTS = {"num_hidden_layers": 32, "hidden_size": 4096}
# A decoder layer has about this many times width squared in weights.
WEIGHTS_PER_SQUARED_WIDTH = 14
LARGE_BYTES = 10_000_000


@dataclass(frozen=True)
class StudyModel:
    entry: Model

    @cached_property
    def config(self) -> Mapping[str, Any]:
        """The checkpoint's own config, which may have to be downloaded."""
        config = read_config(self.entry.source, self.entry.revision)
        family_of(config, self.entry.source)
        check_quantization(config, self.entry.quantization, self.entry.source)
        return config

    @property
    def family(self) -> Family:
        return family_of(self.config, self.entry.source)

    @property
    def _decoder(self) -> Mapping[str, Any]:
        return {**LLAMA_DEFAULTS, **text_config(self.config)}

    @property
    def layers(self) -> int:
        return self.entry.layers or self._decoder["num_hidden_layers"]

    @property
    def width(self) -> int:
        if self.entry.width or self.entry.layers:
            return self.entry.width or 128 * self.layers  # The usual proportion, if only the depth is stated.
        return self._decoder["hidden_size"]

    @property
    def billions(self) -> float:
        if self.entry.billions:
            return self.entry.billions
        decoder = {} if self.entry.layers else self._decoder
        experts = decoder.get("num_experts") or decoder.get("num_local_experts") or 0
        in_experts = 3 * self.width * experts * decoder.get("moe_intermediate_size", 0)
        return 0.3 + (WEIGHTS_PER_SQUARED_WIDTH * self.width**2 + in_experts) * self.layers / 1e9

    @cached_property
    def fingerprint(self) -> str | None:
        return weights_fingerprint(self.entry.source)

    def check_against_checkpoint(self) -> None:
        if (actual := self._decoder["num_hidden_layers"]) != self.layers:
            raise InputError(f"model '{self.entry.name}' states {self.layers} layers, but has {actual}")
        if local_folder(self.entry.source) and not any(
            file.suffix in (".safetensors", ".bin") for file in checkpoint_files(self.entry.source)
        ):
            raise InputError(f"model '{self.entry.name}': {self.entry.source} holds no weights")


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
        """The system prompt is the config's, or else that of the table's chats."""
        system = self.survey.reading.system if self.entry.system is None else self.entry.system or None
        return Wording(self.entry.prompt, self.entry.template, system)

    @cached_property
    def fingerprints(self) -> dict[Split, str | None]:
        return {
            "evaluation": fingerprint(self.survey.files),
            "training": fingerprint(self.survey.training_files),
        }

    def count(self, stage: str) -> int:
        """How many samples `stage` runs on."""
        limits: Mapping[Any, int] = self.entry.stage_limits
        return min(self.survey.evaluation, limits.get(stage, self.survey.evaluation))


def remembered_survey(dataset: Dataset, seed: int) -> Survey:
    """That of a large table is kept, so that the workflow need not read through its images at each start."""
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
