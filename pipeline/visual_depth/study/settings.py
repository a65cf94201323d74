"""The settings that the config's `methods` come to for one model on one dataset, and how a job records them."""

import json
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Self

import pyarrow.parquet as pq

from visual_depth.config.sections import AUTO, DISTIL, Section
from visual_depth.core.ask import Setting
from visual_depth.errors import InputError
from visual_depth.methods.method import Method, why_unsuited
from visual_depth.methods.registry import BUILT_IN, adapter_name, as_entry, find, from_entry, sources_of, use_of
from visual_depth.methods.shortv import ranked_layers
from visual_depth.methods.sweeps import settings_of
from visual_depth.names import BASE
from visual_depth.study.sources import StudyDataset, StudyModel

NO_TRAINING = "{} needs training samples, and the dataset has none; set `train_limit`"


class StoredSetting(Section):
    """A setting as JSON holds it."""

    label: str
    entry: dict[str, Any]
    """What `from_entry` rebuilds it from."""
    sources: dict[str, str]
    """The hash of the user's code behind each of its classes."""
    calibrated: bool
    """Whether it waits for the layers to be ranked."""
    adapter: str | None = None
    """The name of its adapter's folder."""

    @classmethod
    def of(cls, setting: Setting) -> Self:
        method = setting.method
        return cls(
            label=setting.label,
            entry=as_entry(method, use_of),
            sources=sources_of(method),
            calibrated=method.needs_layer_order,
            adapter=adapter_name(method) if setting.adapted else None,
        )

    def rebuilt(self, layer_order: Sequence[int]) -> Setting:
        method = _loaded(json.dumps(self.entry), json.dumps(self.sources, sort_keys=True))
        return Setting(method.with_layer_order(layer_order) if self.calibrated else method, bool(self.adapter))


@cache
def _loaded(entry: str, sources: str) -> Method:
    method = from_entry(json.loads(entry), find)
    if sources_of(method) != json.loads(sources):
        raise InputError(f"the code of {method.label} was edited after this run began: run again")
    return method


def layer_order(shards: Sequence[Path]) -> tuple[int, ...]:
    """What the calibration's shards found. Empty if there are no shards."""
    tables = [pq.read_table(path, columns=["target", "first_token_kl"]).drop_null() for path in shards]
    return ranked_layers(tuple(row.values()) for table in tables for row in table.to_pylist()) if shards else ()


class LeftOut(NamedTuple):
    entry: int
    """Its place in `methods`."""
    name: str
    reason: str


class Tried(NamedTuple):
    settings: list[StoredSetting]
    left_out: list[LeftOut]


def settings_to_try(entries: Sequence[Mapping[str, Any]], model: StudyModel, dataset: StudyDataset) -> Tried:
    chosen: dict[tuple[Method, bool], StoredSetting] = {}
    left_out = []
    for index, entry in enumerate(entries):
        try:
            for method, adapted in _asked_for(entry, model.layers):
                if reason := _why_not(method, adapted, model, dataset):
                    left_out.append(LeftOut(index, type(method).__name__ + "+adapter" * adapted, reason))
                else:
                    chosen.setdefault((method, adapted), StoredSetting.of(Setting(method, adapted)))
            _check_labels(list(chosen.values()))
        except InputError as error:
            raise InputError(f"methods[{index}], for model '{model.entry.name}': {error}") from error
    return Tried(list(chosen.values()), list(dict.fromkeys(left_out)))


def _asked_for(entry: Mapping[str, Any], layers: int) -> Iterator[tuple[Method, bool]]:
    """Each setting, and whether it has an adapter. A distilled one also runs without."""
    own = {key: value for key, value in entry.items() if key != DISTIL}
    for each in [{"use": name} for name in BUILT_IN] if own["use"] == AUTO else [own]:
        for method in settings_of(each, layers):
            yield from ((method, adapted) for adapted in {False, entry.get(DISTIL, False)})


def _why_not(method: Method, adapted: bool, model: StudyModel, dataset: StudyDataset) -> str | None:
    if reason := why_unsuited(method.with_layer_order(range(1, model.layers + 1)), model.family, model.layers):
        return reason
    if (adapted or method.needs_layer_order) and not dataset.survey.training:
        return NO_TRAINING.format("an adapter" if adapted else "ranking the layers")
    return None


def _check_labels(settings: Sequence[StoredSetting]) -> None:
    """Tables tell settings apart by their labels alone, and draw one curve for each class's name."""
    entries: dict[str, object] = {BASE: "the unchanged model"}
    uses: dict[str, str] = {}
    for setting in settings:
        if (other := entries.setdefault(setting.label, setting.entry)) != setting.entry:
            raise InputError(f"{setting.entry} and {other} would both be called {setting.label}")
        use = setting.entry["use"]
        if (other := uses.setdefault(use.rpartition(":")[2], use)) != use:
            raise InputError(f"'{use}' and '{other}' have one name: rename a class")
