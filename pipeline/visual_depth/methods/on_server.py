"""The settings that change a server's request: its fields, or where it goes."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from visual_depth.config.entries import Model
from visual_depth.config.files import checked
from visual_depth.config.servers import Prices, checked_body, checked_endpoint, checked_variable
from visual_depth.errors import InputError
from visual_depth.methods.method import Call, Method

# Marks a parameter whose mapping is data. In any other, a config's mapping names a method.
VERBATIM = {"verbatim": True}


class Fields(dict[str, Any]):
    """A JSON object that can be a method's parameter: it is hashable, and its keys are in order."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(json.dumps(self))

    @classmethod
    def of(cls, given: object, name: str) -> "Fields":
        try:
            if isinstance(given, Mapping):
                return cls(json.loads(json.dumps(dict(given), sort_keys=True, allow_nan=False)))
        except (TypeError, ValueError):
            pass
        raise InputError(f"{name} is a mapping that JSON can hold, not {given!r}")


@dataclass(frozen=True)
class Options(Method):
    """A server's request gets the fields of `body`, and each of its images the `detail`."""

    body: Mapping[str, Any] | None = field(default=None, metadata=VERBATIM)
    detail: str | None = None

    def __post_init__(self) -> None:
        if not (self.body or self.detail):
            raise InputError("Options needs a `body` or a `detail`")
        if self.body is not None:
            object.__setattr__(self, "body", checked_body(Fields.of(self.body, "the `body` of Options")))

    @classmethod
    def settings(cls, layers: int) -> list[Method]:
        return [cls(detail="low")]

    @property
    def label(self) -> str:
        return f"Options({', '.join(f'{key}={value!r}' for key, value in self._fields.items())})"

    @property
    def _fields(self) -> dict[str, Any]:
        return {**(self.body or {}), **({"detail": self.detail} if self.detail else {})}

    def call_steps(self) -> list[Callable[[Call], Call]]:
        return [self._with_fields]

    def _with_fields(self, call: Call) -> Call:
        return call._replace(body=merged(call.body, self._fields))


def merged(fields: Mapping[str, Any], more: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `fields` with `more` laid over them. Where both have a mapping, the keys that `more` lacks stay."""
    both = (key for key in more if isinstance(more[key], Mapping) and isinstance(fields.get(key), Mapping))
    return {**fields, **more, **{key: merged(fields[key], more[key]) for key in both}}


@dataclass(frozen=True)
class Served(Method):
    """The request goes to another `endpoint`, to another model as `source`, or to both.

    Base's key goes only to base's endpoint, and its `prices` hold only for base. An export repeats `launch`.
    """

    endpoint: str | None = None
    source: str | None = None
    api_key_env: str | None = field(default=None, repr=False)
    prices: Mapping[str, float] | None = field(default=None, repr=False, metadata=VERBATIM)
    launch: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if not (self.endpoint or self.source):
            raise InputError("Served needs an `endpoint` or a `source`")
        vars(self).update(
            endpoint=self.endpoint and checked_endpoint(self.endpoint),
            source=self.source and str(self.source),
            api_key_env=self.api_key_env and checked_variable(self.api_key_env),
            prices=self.prices and Fields(checked(Prices, self.prices, "the `prices` of Served").stated),
        )

    @property
    def label(self) -> str:
        place = self.endpoint and "".join(urlsplit(self.endpoint)[1:3]).removesuffix("/v1")
        return f"Served({' at '.join(filter(None, (self.source, place)))})"

    def call_steps(self) -> list[Callable[[Call], Call]]:
        return [self._sent_elsewhere]

    def _sent_elsewhere(self, call: Call) -> Call:
        endpoint = self.endpoint or call.endpoint
        variable = self.api_key_env or (call.api_key_env if endpoint == call.endpoint else None)
        return Call(endpoint, self.source or call.source, variable, self.prices, call.body)


def base_call(entry: Model) -> Call:
    assert entry.endpoint
    prices = entry.prices.stated if entry.prices else None
    return Call(entry.endpoint, entry.source, entry.api_key_env, prices, entry.body)


def call_for(method: Method, base: Call) -> Call:
    for step in method.call_steps():
        base = step(base)
    return base


def calls_for(method: Method, base: Call) -> list[Call]:
    """Returns the server's call for each pass of a setting."""
    return [call_for(each or Method(), base) for each in (method.passes[:2] if method.passes else [method])]
