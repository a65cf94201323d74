"""How a server runs a setting: the request of each of its passes, and the line that starts the server."""

import inspect
import json
import shlex
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from visual_depth.backends.server.uploads import JPEG_QUALITY, formats_read_by
from visual_depth.backends.server.wire import LOG_PROBABILITIES, own_fields, split_fields
from visual_depth.errors import InputError
from visual_depth.methods.baselines import shrinking_of
from visual_depth.methods.cascade import Cascade
from visual_depth.methods.method import Call, Method
from visual_depth.methods.on_server import Served, call_for
from visual_depth.methods.registry import from_entry, methods_in
from visual_depth.requests import LETTER_TOKENS


@dataclass(frozen=True)
class Pass:
    endpoint: str
    api_key_env: str | None
    shrinking: list[tuple[Callable[..., Any], int]]
    fields: dict[str, Any]
    image_fields: dict[str, Any]
    software: str
    is_elsewhere: bool
    launch: str | None
    is_launch_given: bool

    @property
    def formats(self) -> tuple[str, ...]:
        return formats_read_by(self.software)

    @property
    def example(self) -> str:
        image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,...", **self.image_fields}}
        messages = [{"role": "user", "content": [image, {"type": "text", "text": "PROMPT"}]}]
        lines = (
            f"{json.dumps(key)}: {json.dumps(each)}" for key, each in (self.fields | {"messages": messages}).items()
        )
        return "{" + ",\n ".join(lines) + "}"


@dataclass(frozen=True)
class OnServer:
    passes: list[Pass]
    cascade: Cascade | None
    quality = JPEG_QUALITY

    @property
    def functions(self) -> list[str]:
        """The source of the functions that shrink its images."""
        return sorted({inspect.getsource(function) for each in self.passes for function, _ in each.shrinking})


def on_server(record: Mapping[str, Any], is_log: bool) -> OnServer | None:
    """Returns the setting's request, or None if it is the user's own, since an export runs none of their code."""
    try:
        setting = from_entry(record["method"])
    except InputError:
        return None
    cascade = next((each for each in methods_in(setting) if isinstance(each, Cascade)), None)
    return OnServer(list(_passes(setting, record, is_log)), cascade)


def _passes(setting: Method, record: Mapping[str, Any], is_log: bool) -> Iterator[Pass]:
    base, asking = (
        Call(record["endpoint"], record["source"], record["api_key_env"], body=record["body"]),
        record["asking"],
    )
    own = own_fields(max(asking["max_new_tokens"], LETTER_TOKENS * (asking["task"] == "choice")))
    if is_log:  # The rest is each request's own.
        own = LOG_PROBABILITIES if setting.passes else {}
    for method in (each or Method() for each in (setting.passes[:2] if setting.passes else [setting])):
        server = record["servers"][(call := call_for(method, base)).server]
        fields, image_fields = split_fields(own, call, server.get("refuses", ()))
        software, image_fields = (
            server["software"],
            {key: each for key, each in image_fields.items() if each is not None},
        )
        given = next((each.launch for each in methods_in(method) if isinstance(each, Served) and each.launch), None)
        launch = given
        if software.startswith("vLLM") and (limits := fields.get("mm_processor_kwargs")):
            launch = given or shlex.join(["vllm", "serve", call.source, "--mm-processor-kwargs", json.dumps(limits)])
        yield Pass(
            call.endpoint,
            call.api_key_env,
            shrinking_of(method),
            fields,
            image_fields,
            software,
            call.server != base.server,
            launch,
            bool(given),
        )
