"""Finding built-in methods and the user's own by name, storing a setting as JSON, and expanding a config's entry."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import MISSING, fields, replace
from itertools import product
from typing import Any, NamedTuple, TypeGuard

from visual_depth.config import plugins
from visual_depth.errors import InputError, nearest
from visual_depth.methods.baselines import Downscale, Dpi, KeepRandom, Pool, Resolution
from visual_depth.methods.by_attention import FastV, PyramidDrop, SparseVLM, VisionZip
from visual_depth.methods.by_diversity import SCOPE, CDPruner, Dart, DivPrune
from visual_depth.methods.cascade import Cascade
from visual_depth.methods.cuts import Cut
from visual_depth.methods.in_tower import PixelPrune, ToMe
from visual_depth.methods.method import Method
from visual_depth.methods.on_server import Options, Served
from visual_depth.methods.shortv import ShortV
from visual_depth.methods.suits import steps_of
from visual_depth.methods.then import Then
from visual_depth.methods.variants import Model, Precision

_IN_THE_DECODER = (
    Cut,
    KeepRandom,
    FastV,
    Pool,
    DivPrune,
    Dart,
    PyramidDrop,
    ShortV,
    VisionZip,
    SparseVLM,
    CDPruner,
    SCOPE,
)
_FOR_KNOWN_FAMILIES = (*_IN_THE_DECODER, Resolution, PixelPrune, ToMe, Then, Cascade)
BUILT_IN: dict[str, type[Method]] = {
    method.__name__: method for method in (*_FOR_KNOWN_FAMILIES, Downscale, Dpi, Options, Served, Precision, Model)
}
# `auto` tries these on a model whose family is known, beside the precisions that suit the hardware. There `Resolution`
# does better what `Downscale` does.
FOR_KNOWN_FAMILIES = tuple(method.__name__ for method in _FOR_KNOWN_FAMILIES)
# A built-in whose replies change gets a new one, so that stored replies do not serve it.
VERSIONS: dict[type[Method], str] = {KeepRandom: "2"}


def built_in(name: str) -> type[Method]:
    """Returns the built-in method of this name, in upper or lower case like the config's other names."""
    known = {key.lower(): method for key, method in BUILT_IN.items()}
    if name.lower() not in known:
        meant = known[nearest(name.lower(), known)].__name__
        raise InputError(f"unknown method '{name}'; the nearest built-in one is '{meant}'")
    return known[name.lower()]


def as_entry(setting: Method, name: Callable[[type[Method]], str] = lambda method: method.__name__) -> dict[str, Any]:
    """Returns a setting as an entry such as `{"use": "FastV", "share": 0.5, "layer": 2}`, which JSON keeps exactly."""

    def plain(value: Any) -> Any:
        if isinstance(value, Method):
            return as_entry(value, name)
        return [plain(each) for each in value] if isinstance(value, tuple) else value

    return {"use": name(type(setting))} | {field.name: plain(getattr(setting, field.name)) for field in fields(setting)}


def from_entry(entry: Mapping[str, Any], find: Callable[[str], type[Method]] = built_in) -> Method:
    """Rebuilds a setting from what `as_entry` gave. Parameters that have defaults may be left out."""

    def frozen(value: Any) -> Any:
        if isinstance(value, Mapping):
            return from_entry(value, find)
        return tuple(map(frozen, value)) if isinstance(value, list) else value

    if "use" not in entry:
        raise InputError(f"{dict(entry)} names no method: add `use`")
    method = find(entry["use"])
    given = {key: value if _is_verbatim(method, key) else frozen(value) for key, value in entry.items() if key != "use"}
    check_parameters(method, given)
    if missing := [key for key in required_parameters(method) if key not in given]:
        raise InputError(f"{entry['use']} needs {' and '.join(missing)}")
    return method(**given)


def _is_verbatim(method: type[Method], key: str) -> bool:
    return any(field.name == key and field.metadata.get("verbatim") for field in fields(method))


def check_parameters(method: type[Method], given: Iterable[str]) -> None:
    known = [field.name for field in fields(method)]
    for key in given:
        if key not in known:
            raise InputError(f"{method.__name__} has no parameter '{key}'; it has {', '.join(known) or 'none'}")


def required_parameters(method: type[Method]) -> list[str]:
    return [field.name for field in fields(method) if field.default is field.default_factory is MISSING]


def adapter_name(setting: Method) -> str:
    """Returns the name of the folder of a setting's adapter. A label may hold any character, so it is hashed."""
    if type(setting) is Cut:
        return f"cut-{setting.layer}"
    return f"{type(setting).__name__.lower()}-{hashlib.sha256(setting.label.encode()).hexdigest()[:8]}"


class _Origin(NamedTuple):
    use: str
    source_hash: str


_origins: dict[type[Method], _Origin] = {}


def find(use: str) -> type[Method]:
    """Returns the class that a config's `use` names. For a user's class, it runs the user's file."""
    source, _, name = use.rpartition(":")
    if not source:
        if use.endswith(".py"):
            raise InputError(f"'{use}' names no class: write it as {use}:MyMethod")
        return built_in(use)
    module = plugins.load(source)
    classes, source_hash = (
        {key: each for key, each in vars(module).items() if _is_own(each)},
        plugins.source_hash(module),
    )
    if name not in classes:
        raise InputError(f"'{source}' has no subclass of Method named '{name}'; it has {', '.join(classes) or 'none'}")
    # All of them, since one's range may hold settings of another.
    _origins.update({each: _Origin(f"{source}:{key}", source_hash) for key, each in classes.items()})
    return classes[name]


def use_of(method: type[Method]) -> str:
    """Returns the `use` under which `find` gives this class."""
    if not _is_own(method):
        return built_in(method.__name__).__name__
    if method not in _origins:
        raise InputError(f"{method.__name__} is not defined at the top level of a file that the config names")
    return _origins[method].use


def sources_of(setting: Method) -> dict[str, str]:
    """Returns the version of the code of each class in a setting: a user's hash, or a changed built-in's number."""
    sources: dict[str, str] = {}
    for kind in map(type, methods_in(setting)):
        source = _origins[kind].source_hash if kind in _origins else VERSIONS.get(kind)
        if source and sources.setdefault(kind.__name__, source) != source:
            raise InputError(f"two files each have a class {kind.__name__}: rename one")
    return sources


def methods_in(value: Any) -> Iterator[Method]:
    if isinstance(value, Method):
        yield value
        value = tuple(getattr(value, field.name) for field in fields(value))
    for each in value if isinstance(value, tuple) else ():
        yield from methods_in(each)


def runs_own_code(setting: Method) -> bool:
    return any(_is_own(type(each)) for each in methods_in(setting))


def _is_own(value: object) -> TypeGuard[type[Method]]:
    return isinstance(value, type) and issubclass(value, Method) and not value.__module__.startswith("visual_depth.")


def has_known_code(setting: Method) -> bool:
    """Returns False if the setting holds a class that `find` did not load, whose edits no stored reply could notice."""
    return all(type(each) in _origins or not _is_own(type(each)) for each in methods_in(setting))


def settings_of(entry: Mapping[str, Any], layers: int) -> list[Method]:
    """Returns a setting for every combination of an entry's lists.

    An entry with no parameters, or without a required one, gets the method's own range.
    """
    try:
        settings = list(dict.fromkeys(_swept(entry, layers)))
        for setting in settings:
            steps_of(setting.with_layer_order(range(1, layers + 1)), layers)
            _check_storable(setting)
    except InputError:
        raise
    except Exception as error:  # From the user's code.
        raise InputError(f"{entry['use']} failed with {type(error).__name__}: {error}") from error
    return settings


def _swept(entry: Mapping[str, Any], layers: int) -> list[Method]:
    if "use" not in entry:
        raise InputError(f"{dict(entry)} names no method: add `use`")
    method, given = find(str(entry["use"])), {key: value for key, value in entry.items() if key != "use"}
    if "__dataclass_fields__" not in vars(method) and getattr(method, "__annotations__", None):
        raise InputError(f"{method.__name__} needs the line @dataclass(frozen=True) above it")
    check_parameters(method, given)
    choices = {key: _choices(method, key, value, layers) for key, value in given.items()}
    combinations = [dict(zip(choices, values, strict=True)) for values in product(*choices.values())]
    missing = [key for key in required_parameters(method) if key not in given]
    if given and not missing:
        return [method(**each) for each in combinations]
    if missing and method.settings.__func__ is Method.settings.__func__:  # type: ignore[attr-defined]
        raise InputError(f"{method.__name__} needs {' and '.join(missing)}")
    own_range = list(method.settings(layers))
    if not own_range or not all(isinstance(setting, Method) for setting in own_range):
        raise InputError(f"{method.__name__}.settings must return a list of settings, not {own_range!r}")
    return [replace(setting, **each) for each in combinations for setting in own_range]


def _choices(method: type[Method], key: str, value: Any, layers: int) -> list[Any]:
    """Returns a parameter's values. A list is swept, unless it is flat and the default is a tuple, as ShortV's is."""
    is_swept = isinstance(value, list)
    if is_swept and isinstance(getattr(method, key, None), tuple):
        is_swept = any(isinstance(each, list) for each in value)
    if is_swept and not value:
        raise InputError(f"{method.__name__}: the list for '{key}' is empty")
    swept = value if is_swept else [value]
    return swept if _is_verbatim(method, key) else [choice for each in swept for choice in _values(each, layers)]


def _values(value: Any, layers: int) -> list[Any]:
    if isinstance(value, Mapping):
        return _swept(value, layers)
    return list(product(*(_values(each, layers) for each in value))) if isinstance(value, list) else [value]


def _check_storable(setting: Method) -> None:
    """Refuses a setting that jobs could not rebuild from its JSON."""
    try:
        text = json.dumps(as_entry(setting, use_of), allow_nan=False)
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{setting.label}: parameters are finite numbers, strings, tuples or methods ({error})"
        ) from None
    if from_entry(json.loads(text), find) != setting:
        raise InputError(f"{setting.label} does not equal a second one that is made from the same parameters")
