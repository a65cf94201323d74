"""The built-in methods by name, and any setting as the JSON entry that names it."""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import MISSING, fields
from typing import Any

from visual_depth.errors import InputError, nearest
from visual_depth.methods.cut import Cut
from visual_depth.methods.dart import Dart
from visual_depth.methods.divprune import DivPrune
from visual_depth.methods.fastv import FastV
from visual_depth.methods.keep_random import KeepRandom
from visual_depth.methods.method import Method
from visual_depth.methods.pool import Pool
from visual_depth.methods.pyramid_drop import PyramidDrop
from visual_depth.methods.resolution import Resolution
from visual_depth.methods.shortv import ShortV
from visual_depth.methods.then import Then
from visual_depth.methods.visionzip import VisionZip

BUILT_IN: dict[str, type[Method]] = {
    method.__name__: method
    for method in (Cut, KeepRandom, FastV, Resolution, Pool, DivPrune, Dart, PyramidDrop, ShortV, VisionZip, Then)
}


def built_in(name: str) -> type[Method]:
    """In any case, like the config's other names."""
    known = {key.lower(): method for key, method in BUILT_IN.items()}
    if name.lower() not in known:
        meant = known[nearest(name.lower(), known)].__name__
        raise InputError(f"unknown method '{name}'; the nearest built-in one is '{meant}'")
    return known[name.lower()]


def as_entry(setting: Method, name: Callable[[type[Method]], str] = lambda method: method.__name__) -> dict[str, Any]:
    """Like `{"use": "FastV", "share": 0.5, "layer": 2}`. It equals itself once saved as JSON and read back."""

    def plain(value: Any) -> Any:
        if isinstance(value, Method):
            return as_entry(value, name)
        return [plain(each) for each in value] if isinstance(value, tuple) else value

    return {"use": name(type(setting))} | {field.name: plain(getattr(setting, field.name)) for field in fields(setting)}


def from_entry(entry: Mapping[str, Any], find: Callable[[str], type[Method]] = built_in) -> Method:
    """The reverse of `as_entry`. Parameters that have defaults may be left out."""

    def frozen(value: Any) -> Any:
        if isinstance(value, Mapping):
            return from_entry(value, find)
        return tuple(map(frozen, value)) if isinstance(value, list) else value

    if "use" not in entry:
        raise InputError(f"{dict(entry)} names no method: add `use`")
    method, given = find(entry["use"]), {key: frozen(value) for key, value in entry.items() if key != "use"}
    check_parameters(method, given)
    if missing := [key for key in required_parameters(method) if key not in given]:
        raise InputError(f"{entry['use']} needs {' and '.join(missing)}")
    return method(**given)


def check_parameters(method: type[Method], given: Iterable[str]) -> None:
    known = [field.name for field in fields(method)]
    for key in given:
        if key not in known:
            raise InputError(f"{method.__name__} has no parameter '{key}'; it has {', '.join(known) or 'none'}")


def required_parameters(method: type[Method]) -> list[str]:
    return [field.name for field in fields(method) if field.default is field.default_factory is MISSING]


def adapter_name(setting: Method) -> str:
    """Of the folder of its adapter. A label may hold any character, so it is hashed."""
    if type(setting) is Cut:
        return f"cut-{setting.layer}"
    return f"{type(setting).__name__.lower()}-{hashlib.sha256(setting.label.encode()).hexdigest()[:8]}"
