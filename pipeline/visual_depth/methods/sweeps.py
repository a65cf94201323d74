"""From an entry of the config's `methods` to the settings that it stands for."""

import json
from collections.abc import Mapping
from dataclasses import replace
from itertools import product
from typing import Any

from visual_depth.errors import InputError
from visual_depth.methods.method import Method, steps_of
from visual_depth.methods.registry import as_entry, check_parameters, find, from_entry, required_parameters, use_of


def settings_of(entry: Mapping[str, Any], layers: int) -> list[Method]:
    """Every combination of its lists. With no parameters, or without a required one, the method's own range."""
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
    """A list is swept, unless it is flat and the parameter's default is a tuple, as ShortV's `order` is."""
    is_swept = isinstance(value, list)
    if is_swept and isinstance(getattr(method, key, None), tuple):
        is_swept = any(isinstance(each, list) for each in value)
    if is_swept and not value:
        raise InputError(f"{method.__name__}: the list for '{key}' is empty")
    return [choice for each in (value if is_swept else [value]) for choice in _values(each, layers)]


def _values(value: Any, layers: int) -> list[Any]:
    if isinstance(value, Mapping):
        return _swept(value, layers)
    return list(product(*(_values(each, layers) for each in value))) if isinstance(value, list) else [value]


def _check_storable(setting: Method) -> None:
    """Jobs rebuild a setting from its JSON."""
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
