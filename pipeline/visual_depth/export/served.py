"""How a server runs a setting: the request of each of its passes, and the line that starts the server."""

import inspect
import json
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from visual_depth.backends.server.wire import JPEG_QUALITY, LETTER_TOKENS, split_fields
from visual_depth.errors import InputError
from visual_depth.methods.baselines import FitInto, downscaled
from visual_depth.methods.cascade import Cascade
from visual_depth.methods.method import Call, Method
from visual_depth.methods.on_server import Served, call_for
from visual_depth.methods.registry import from_entry, methods_in


@dataclass(frozen=True)
class Pass:
    endpoint: str
    api_key_env: str | None
    longest_edge: int | None
    fields: dict[str, Any]
    image_fields: dict[str, Any]
    software: str
    is_elsewhere: bool
    launch: str | None
    is_launch_given: bool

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
    function = inspect.getsource(downscaled)
    quality = JPEG_QUALITY


def on_server(record: Mapping[str, Any]) -> OnServer | None:
    """Returns the setting's request, or None if it is the user's own, since an export runs none of their code."""
    try:
        setting = from_entry(record["method"])
    except InputError:
        return None
    cascade = next((each for each in methods_in(setting) if isinstance(each, Cascade)), None)
    return OnServer(list(_passes(setting, record)), cascade)


def _passes(setting: Method, record: Mapping[str, Any]) -> Iterator[Pass]:
    base, asking = (
        Call(record["endpoint"], record["source"], record["api_key_env"], body=record["body"]),
        record["asking"],
    )
    limit = LETTER_TOKENS if asking["task"] == "choice" else asking["max_new_tokens"]
    for method in (each or Method() for each in (setting.passes[:2] if setting.passes else [setting])):
        call = call_for(method, base)
        software, (fields, image_fields) = record["servers"][call.server]["software"], split_fields(call, limit)
        given = next((each.launch for each in methods_in(method) if isinstance(each, Served) and each.launch), None)
        launch = given
        if software.startswith("vLLM") and (limits := fields.get("mm_processor_kwargs")):
            launch = given or shlex.join(["vllm", "serve", call.source, "--mm-processor-kwargs", json.dumps(limits)])
        edge = min((step.longest_edge for step in method.image_steps() if isinstance(step, FitInto)), default=None)
        yield Pass(
            call.endpoint,
            call.api_key_env,
            edge,
            fields,
            image_fields,
            software,
            call.server != base.server,
            launch,
            bool(given),
        )
