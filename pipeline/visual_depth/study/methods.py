"""The settings that the config's `methods` come to, for one model on one dataset."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from visual_depth.config.sections import AUTO, DISTIL
from visual_depth.errors import InputError
from visual_depth.methods.method import Method, why_unsuited
from visual_depth.methods.registry import BUILT_IN, adapter_name, as_entry, sources_of, use_of
from visual_depth.methods.sweeps import settings_of
from visual_depth.names import BASE
from visual_depth.spec.jobs import Setting
from visual_depth.study.sources import StudyDataset, StudyModel

NO_TRAINING = "{} needs training samples, and the dataset has none; set `train_limit`"


class LeftOut(NamedTuple):
    entry: int
    """Its place in `methods`."""
    name: str
    reason: str


class Candidates(NamedTuple):
    settings: list[Setting]
    left_out: list[LeftOut]


def candidates(entries: Sequence[Mapping[str, Any]], model: StudyModel, dataset: StudyDataset) -> Candidates:
    chosen: dict[tuple[Method, bool], Setting] = {}
    left_out = []
    for index, entry in enumerate(entries):
        try:
            for method, adapted in _asked_for(entry, model.layers):
                if reason := _why_not(method, adapted, model, dataset):
                    left_out.append(LeftOut(index, type(method).__name__ + "+adapter" * adapted, reason))
                else:
                    chosen.setdefault((method, adapted), _setting(method, adapted))
            _check_labels(list(chosen.values()))
        except InputError as error:
            raise InputError(f"methods[{index}], for model '{model.entry.name}': {error}") from error
    return Candidates(list(chosen.values()), list(dict.fromkeys(left_out)))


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


def _setting(method: Method, adapted: bool) -> Setting:
    return Setting(
        label=method.label + "+adapter" * adapted,
        entry=as_entry(method, use_of),
        sources=sources_of(method),
        calibrated=method.needs_layer_order,
        adapter=adapter_name(method) if adapted else None,
    )


def _check_labels(settings: Sequence[Setting]) -> None:
    """Tables tell settings apart by their labels alone, and draw one curve for each class's name."""
    entries: dict[str, object] = {BASE: "the unchanged model"}
    uses: dict[str, str] = {}
    for setting in settings:
        if (other := entries.setdefault(setting.label, setting.entry)) != setting.entry:
            raise InputError(f"{setting.entry} and {other} would both be called {setting.label}")
        use = setting.entry["use"]
        if (other := uses.setdefault(use.rpartition(":")[2], use)) != use:
            raise InputError(f"'{use}' and '{other}' have one name: rename a class")
