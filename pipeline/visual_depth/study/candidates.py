"""From the entries of `methods` to the settings that a model is tried with on a dataset."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from visual_depth.config.files import Config
from visual_depth.config.sections import AUTO, DISTIL
from visual_depth.core.ask import Candidate
from visual_depth.errors import InputError
from visual_depth.families.checkpoint import read_config
from visual_depth.methods.method import Method
from visual_depth.methods.registry import FOR_KNOWN_FAMILIES, settings_of
from visual_depth.methods.suits import ANY_DEPTH, changes_weights, single_passes, why_unsuited
from visual_depth.methods.variants import why_no_variant
from visual_depth.names import BASE
from visual_depth.study.precisions import suitable_precisions
from visual_depth.study.settings import StoredSetting

if TYPE_CHECKING:
    from visual_depth.study.study import StudyDataset, StudyModel

NO_TRAINING = "{} needs training samples, and the dataset has none; set `train_limit`"
COSTLY_RANKING = "ranking the layers takes longer than most searches; name it in `methods` to race it"


class LeftOut(NamedTuple):
    entry: int
    """The place of its entry in the config's `methods`."""
    name: str
    reason: str


class Tried(NamedTuple):
    settings: list[StoredSetting]
    left_out: list[LeftOut]


def settings_to_try(config: Config, model: "StudyModel", dataset: "StudyDataset") -> Tried:
    """Returns the settings of the config that suit this model and dataset, and why each other is left out."""
    chosen: dict[tuple[Method, bool], StoredSetting] = {}
    left_out = []
    for index, entry in enumerate(config.methods or ()):
        try:
            for method, adapted in asked_for(entry, model, dataset.survey.has_pdfs):
                is_unasked = entry["use"] == AUTO and method.needs_layer_order and not config.auto_ranks_layers
                if reason := COSTLY_RANKING if is_unasked else _why_not(method, adapted, model, dataset):
                    left_out.append(LeftOut(index, type(method).__name__ + "+adapter" * adapted, reason))
                else:
                    chosen.setdefault((method, adapted), StoredSetting.of(Candidate(method, adapted)))
            _check_labels(list(chosen.values()))
        except InputError as error:
            raise InputError(f"methods[{index}], for model '{model.entry.name}': {error}") from error
    return Tried(list(chosen.values()), list(dict.fromkeys(left_out)))


def asked_for(entry: Mapping[str, Any], model: "StudyModel", has_pdfs: bool = False) -> Iterator[tuple[Method, bool]]:
    """Yields each setting, and whether it has an adapter. A distilled one also runs without."""
    own = {key: value for key, value in entry.items() if key != DISTIL}
    # Where the engine runs a model, Resolution does better what shrinking the file does.
    entries = [{"use": "Dpi"}] * (has_pdfs and not model.layers) + _automatic(model) if own["use"] == AUTO else [own]
    if list(own) == ["use"] and str(own["use"]).lower() == "precision":
        entries = suitable_precisions(model.entry) or entries
    for each in entries:
        for method in settings_of(each, model.layers or ANY_DEPTH):
            # A cascade's own settings answer in any case, and it is judged against their mix.
            yield from ((part, False) for part in (method.passes or ())[:2] if isinstance(part, Method))
            yield from ((method, adapted) for adapted in {False, entry.get(DISTIL, False)})


def _automatic(model: "StudyModel") -> list[dict[str, Any]]:
    if model.layers:
        return [{"use": name} for name in FOR_KNOWN_FAMILIES] + suitable_precisions(model.entry)
    cascades = {"use": "Cascade", "first": {"use": "Downscale", "longest_edge": [768, 384]}, "threshold": [0.9, 0.8]}
    return [{"use": "Downscale"}, {"use": "Options" if model.entry.endpoint else "Resolution"}, cascades]


def why_model_cannot_run(method: Method, model: "StudyModel") -> str | None:
    """Returns the reason why a model cannot run a setting on any dataset, or None if it can."""
    if any(each.needs_layer_order and each.model_variant().model for each in single_passes(method)):
        return "the layers are ranked on base, and not on another model; give the setting an `order`"
    ranked = method.with_layer_order(range(1, (model.layers or ANY_DEPTH) + 1))
    variants = filter(None, (each.model_variant() for each in single_passes(method)))
    reasons = (why_no_variant(variant, model.load_options) for variant in variants)
    return why_unsuited(ranked, model.family, model.layers) or next(filter(None, reasons), None)


def _why_not(method: Method, adapted: bool, model: "StudyModel", dataset: "StudyDataset") -> str | None:
    if reason := why_model_cannot_run(method, model) or (adapted and model.family.why_no_decoder_steps):
        return str(reason)
    _check_tower_depth(method, model)
    if adapted and changes_weights(method):
        return "an adapter is trained on base's own weights, so another precision or model cannot be distilled"
    if adapted and method.passes:
        return "a cascade cannot be distilled, since two settings answer"
    if (adapted or method.needs_layer_order) and not dataset.survey.training:
        return NO_TRAINING.format("an adapter" if adapted else "ranking the layers")
    return None


def _check_tower_depth(method: Method, model: "StudyModel") -> None:
    if not method.tower_steps():
        return
    other = method.model_variant().model
    tower = (read_config(other.source, other.pinned.get("revision")) if other else model.config).get(
        "vision_config", {}
    )
    layers = tower.get("depth") or tower.get("num_hidden_layers") or math.inf
    if any(step.after > layers for step in method.tower_steps()):
        raise InputError(f"{method.label} is outside this model's tower, which has {layers} layers")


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
