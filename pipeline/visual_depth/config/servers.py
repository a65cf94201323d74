"""Validates a served model's address and key, the prices of its tokens, and the budget for it."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, NonNegativeFloat, PositiveFloat, PositiveInt

from visual_depth.config.sections import Section
from visual_depth.errors import InputError
from visual_depth.files import cache_folder, digest_of

OUR_FIELDS = ("model", "messages", "stream", "n", "max_completion_tokens")
# The budget of a model that has prices and names none, in their currency.
DEFAULT_MONEY = 5


def checked_endpoint(given: str) -> str:
    """Validates and normalises a server's address. Errors never repeat it, since a mistaken one may hold a key."""
    address = urlsplit(str(given).strip())
    if address.scheme not in ("http", "https") or not address.hostname:
        raise InputError("an endpoint starts with http:// or https://, as in http://127.0.0.1:8080/v1")
    if address.username or address.password or address.query or address.fragment:
        raise InputError(
            "an endpoint holds no password and nothing after a ?; name the key's variable in `api_key_env`"
        )
    return address._replace(path=address.path.rstrip("/").removesuffix("/chat/completions")).geturl()


def checked_variable(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_]\w{0,39}", name := str(name).strip().removeprefix("$"), re.ASCII):
        raise InputError("`api_key_env` is the name of an environment variable, such as MY_KEY, and not the key itself")
    return name


def checked_body(body: Mapping[str, Any]) -> Mapping[str, Any]:
    for name in (name for name in OUR_FIELDS if name in body):
        raise InputError(f"`body` cannot set `{name}`, which the study decides")
    if body.get("max_tokens") is not None:
        raise InputError("`body` cannot set `max_tokens`: give the dataset a `max_new_tokens`")
    if not isinstance(body.get("image_url", {}), Mapping) or "url" in body.get("image_url", {}):
        raise InputError("`image_url` in a `body` holds fields for each image, such as {detail: low}, and no `url`")
    return body


def key_in(variable: str | None) -> str | None:
    if not variable:
        return None
    if not (key := os.environ.get(variable, "").strip()):
        raise InputError(f"the environment variable {variable}, which `api_key_env` names, is not set")
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"the key in {variable} has characters that a request cannot carry")
    return key


def allow_key(variable: str | None, endpoint: str) -> None:
    """Notes that this user sends the key in `variable` to `endpoint`, so that their exports may do so too."""
    if variable:
        with suppress(OSError):  # With a read-only home, an export asks for the user's word each time.
            _permission(variable, endpoint).parent.mkdir(parents=True, exist_ok=True)
            _permission(variable, endpoint).touch()


def is_key_allowed(variable: str, endpoint: str) -> bool:
    return _permission(variable, endpoint).exists()


def _permission(variable: str, endpoint: str) -> Path:
    return cache_folder() / "keys" / digest_of([variable, endpoint])


Endpoint = Annotated[str, AfterValidator(checked_endpoint)]
Variable = Annotated[str, AfterValidator(checked_variable)]
# YAML reads 2e6 as text.
Count = Annotated[PositiveInt, BeforeValidator(lambda given: float(given) if isinstance(given, str) else given)]
Body = Annotated[dict[str, Any], AfterValidator(checked_body)]


class Prices(Section):
    input: NonNegativeFloat
    output: NonNegativeFloat
    cached_input: NonNegativeFloat | None = None

    @property
    def stated(self) -> dict[str, float]:
        return self.model_dump(exclude_none=True)

    def of(self, prompt_tokens: float, output_tokens: float, cached_tokens: float = 0) -> float:
        """Returns the price of a reply, of whose `prompt_tokens` some were cached."""
        discount = 0 if self.cached_input is None else self.input - self.cached_input
        return (prompt_tokens * self.input - cached_tokens * discount + output_tokens * self.output) / 1e6


class Budget(Section):
    requests: Count | None = None
    tokens: Count | None = None
    money: PositiveFloat | None = None
