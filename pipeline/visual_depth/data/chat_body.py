"""Reads and edits the body of an OpenAI chat request, which is the form that every logged request is kept in.

A sample holds it as JSON, with only the start of each image's data URL. The images themselves are kept apart.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from visual_depth.errors import InputError
from visual_depth.requests import Messages

Body = dict[str, Any]
LIMITS = ("max_completion_tokens", "max_tokens")
SYSTEM_ROLES = ("system", "developer")
SAMPLING = ("temperature", "top_p", "top_k", "min_p", "typical_p", "seed", "n")
# These change how a request is routed, billed or reported, and not its reply.
BOOKKEEPING = (
    *("model", "messages", "user", "metadata", "store", "service_tier", "safety_identifier", "provider", "priority"),
    *("logprobs", "top_logprobs", "prompt_cache_key", "cache_prompt", "cache_salt", "request_id", "num_ctx"),
    *("tool_choice", "parallel_tool_calls"),  # They do nothing without `tools`.
)
# With these values, as with an empty one, a field does nothing.
NEUTRAL: Body = {"response_format": {"type": "text"}, "repetition_penalty": 1, "repeat_penalty": 1, "detail": "auto"}


def image_part(start: str = "", **fields: Any) -> Body:
    """Returns the part of a message that stands for an image, whose data URL has this `start`."""
    return {"type": "image_url", "image_url": {"url": start, **fields}}


def is_image(part: Mapping[str, Any]) -> bool:
    return part["type"] == "image_url"


def parts_of(message: Mapping[str, Any]) -> list[Body]:
    content = message.get("content")
    return content if isinstance(content, list) else [{"type": "text", "text": content or ""}]


def image_parts(body: Mapping[str, Any]) -> list[Body]:
    return [part for message in body["messages"] for part in parts_of(message) if is_image(part)]


def image_fields(part: Mapping[str, Any]) -> Body:
    """Returns an image's `url` and the fields beside it. Some servers take the URL alone."""
    return {"url": image} if isinstance(image := part["image_url"], str) else image


def text_of(message: Mapping[str, Any]) -> str:
    return "\n".join(part["text"] for part in parts_of(message) if not is_image(part) and part["text"])


def system_of(body: Mapping[str, Any]) -> str:
    first = body["messages"][0]
    return text_of(first) if first["role"] in SYSTEM_ROLES else ""


def chat_of(body: Mapping[str, Any]) -> Messages:
    """Returns the messages after the system prompt, as a local model is given them."""
    messages = body["messages"][body["messages"][0]["role"] in SYSTEM_ROLES :]
    return tuple(
        (
            "system" if message["role"] in SYSTEM_ROLES else message["role"],
            tuple(None if is_image(part) else part["text"] for part in parts_of(message) if part.get("text") != ""),
        )
        for message in messages
    )


def messages_of(chat: Messages) -> list[Body]:
    """Returns a chat as the messages of a body."""

    def content(parts: Sequence[str | None]) -> object:
        if None not in parts:
            return "\n".join(filter(None, parts))
        return [image_part() if part is None else {"type": "text", "text": part} for part in parts if part != ""]

    return [{"role": role, "content": content(parts)} for role, parts in chat]


def limit_of(body: Mapping[str, Any]) -> int | None:
    return next((body[name] for name in LIMITS if body.get(name, 0) > 0), None)  # For llama.cpp, -1 is none.


def limited(body: Body, most: int | None) -> Body:
    """Returns the body with a limit of at most so many tokens, under the name that it uses."""
    if not most or (limit_of(body) or most + 1) <= most:
        return body
    return body | {next((name for name in LIMITS if name in body), LIMITS[-1]): most}


def reworded(request: str, system: str | None, text: str | None) -> str:
    """Returns a request with this system prompt, and with any `text` in place of its last question's."""
    body = json.loads(request)
    messages = body["messages"]
    if text is not None:
        last = next(message for message in reversed(messages) if message["role"] == "user")
        images = list(filter(is_image, parts_of(last)))
        last["content"] = [*images, {"type": "text", "text": text}] if images else text
    if (system or "") != system_of(body):
        first = messages.pop(0) if messages[0]["role"] in SYSTEM_ROLES else {"role": "system"}
        messages[:0] = [first | {"content": system}] * bool(system)
    return json.dumps(body, ensure_ascii=False)


def check_suits_a_local_model(request: str, name: str) -> None:
    """Refuses a request with a field that would change a server's reply, and that a local model cannot honour."""
    body = json.loads(request)
    fields = [*body.items(), *(item for part in image_parts(body) for item in image_fields(part).items())]
    # False does something only where it turns off what a model does by default.
    acting = (
        key for key, value in fields if (value or (value is False and "think" in key)) and value != NEUTRAL.get(key)
    )
    if named := [key for key in dict.fromkeys(acting) if key not in (*BOOKKEEPING, *SAMPLING, *LIMITS, "url")]:
        raise InputError(
            f"{name} has `{'`, `'.join(named)}`, which a local model cannot honour. Study it on its server, or give "
            f"the dataset `drop_fields: [{', '.join(named)}]` to study the requests without that"
        )
    roles = [message["role"] for message in body["messages"]]
    if roles[-1] != "user" or {"tool", "function"} & {*roles} or any("tool_calls" in each for each in body["messages"]):
        raise InputError(f"{name} has `tool_calls` or the start of a reply, which only a server can be given")
