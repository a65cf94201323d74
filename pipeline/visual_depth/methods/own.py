"""The user's own methods, which a config names as `file.py:Class` or `module:Class`."""

from dataclasses import fields
from typing import Any, NamedTuple, TypeGuard

from visual_depth.errors import InputError
from visual_depth.methods.method import Method
from visual_depth.methods.registry import built_in
from visual_depth.spec import plugins


class _Origin(NamedTuple):
    use: str
    source_hash: str


_origins: dict[type[Method], _Origin] = {}


def find(use: str) -> type[Method]:
    """The class that a config's `use` names. It runs the user's file."""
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
    """The reverse of `find`."""
    if not _is_own(method):
        return built_in(method.__name__).__name__
    if method not in _origins:
        raise InputError(f"{method.__name__} is not defined at the top level of a file that the config names")
    return _origins[method].use


def sources_of(setting: Method) -> dict[str, str]:
    """The hash of the code behind each class in it that `find` loaded, by the class's name."""

    def within(value: Any) -> dict[str, str]:
        if isinstance(value, Method):
            own = {type(value).__name__: _origins[type(value)].source_hash} if type(value) in _origins else {}
            parts = within(tuple(getattr(value, field.name) for field in fields(value)))
            return _joined(own, parts)
        return _joined(*map(within, value)) if isinstance(value, tuple) else {}

    return within(setting) if _origins else {}


def _joined(*parts: dict[str, str]) -> dict[str, str]:
    joined: dict[str, str] = {}
    for name, source_hash in (item for part in parts for item in part.items()):
        if joined.setdefault(name, source_hash) != source_hash:
            raise InputError(f"two files each have a class {name}: rename one")
    return joined


def _is_own(value: object) -> TypeGuard[type[Method]]:
    return isinstance(value, type) and issubclass(value, Method) and not value.__module__.startswith("visual_depth.")
