"""Turning a request into the body of a chat completion, and the server's answer into a reply."""

import json
from base64 import b64encode
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from visual_depth.backends.server.uploads import media_type
from visual_depth.data import chat_body
from visual_depth.data.chat_body import Body
from visual_depth.errors import InputError, quoted
from visual_depth.families.flops import Bill, Trace
from visual_depth.methods.method import Call
from visual_depth.methods.on_server import merged
from visual_depth.requests import Failure, Greedy, Letter, Reply, Request
from visual_depth.scoring.answers import parse_option

UNKNOWN_TOKEN = -1
# The fields of our own that a server may refuse, as reasoning models do.
REFUSABLE = ("max_tokens", "temperature", "logprobs")
LOG_PROBABILITIES = {"logprobs": True, "top_logprobs": 1}
CUT_OFF = ("length", "max_tokens", "model_length")
# Any other reason is some server's word for a reply that has ended.
FAILING = {
    **dict.fromkeys(("content_filter", "safety", "recitation", "prohibited_content", "sensitive"), Failure.FILTERED),
    **dict.fromkeys(("error", "abort", "cancelled", "insufficient_system_resource"), Failure.BROKE_OFF),
    "refusal": Failure.REFUSED,
}


class Usage(NamedTuple):
    """The tokens that a server bills for one answer."""

    prompt: int
    output: int
    cached: int = 0
    """How many of the prompt's tokens came from its cache."""


def longest(request: Request) -> int:
    assert isinstance(request.strategy, Greedy | Letter)
    return request.strategy.max_new_tokens


def own_fields(limit: int) -> Body:
    """Returns the fields of a request that no log gives: they ask for the greedy reply."""
    return {"temperature": 0, "max_tokens": limit, **LOG_PROBABILITIES}


def split_fields(fields: Body, call: Call, refused: Collection[str] = ()) -> tuple[Body, Body]:
    """Returns a request's `fields` as a call changes them, and then the fields that it gives each image.

    A field that the call sets to None is left out, and so is one that the server has `refused`.
    """
    changes = dict.fromkeys(refused) | dict(call.body)
    own: Body = merged(fields, changes) | {"model": call.source}
    if "max_tokens" in changes and (limit := fields.get("max_tokens")):  # Reasoning models know it by another name.
        own["max_completion_tokens"] = limit
    if "logprobs" in changes and not own["logprobs"]:
        own["top_logprobs"] = None
    of_images = ({"detail": own.pop("detail")} if "detail" in changes else {}) | own.pop("image_url", {})
    return {name: value for name, value in own.items() if value is not None}, of_images


def body_of(request: Request, call: Call, images: Sequence[bytes], refused: Collection[str] = ()) -> Body:
    """Returns the body to send. A logged request stays whole, but for its model and what the setting changes."""
    turn = request.turn
    if turn.request:
        is_wanted = request.needs_log_probabilities and "logprobs" not in refused
        given, refused = json.loads(turn.request) | (LOG_PROBABILITIES if is_wanted else {}), ()
    else:
        given = own_fields(longest(request)) | {"messages": chat_body.messages_of(turn.chat)}
    body, of_images = split_fields(given, call, refused)
    if not images:
        for message in body["messages"]:
            if any(map(chat_body.is_image, chat_body.parts_of(message))):
                message["content"] = chat_body.text_of(message)
    for part, file in zip(chat_body.image_parts(body), images, strict=True):
        fields = chat_body.image_fields(part) | of_images
        start = fields["url"] if fields["url"] and file in turn.images else f"data:{media_type(file)};base64,"
        fields = {name: each for name, each in fields.items() if each is not None}
        fields["url"] = start + b64encode(file).decode()
        part["image_url"] = fields["url"] if isinstance(part["image_url"], str) and not of_images else fields
    return body


def usage_of(answer: Mapping[str, Any]) -> Usage:
    """Returns what an answer is billed for. Some servers count a model's thinking only in the total."""
    try:
        usage = answer["usage"]
        prompt, cached = int(usage["prompt_tokens"]), (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        output = max(int(usage.get("completion_tokens") or 0), int(usage.get("total_tokens") or 0) - prompt)
        return Usage(prompt, output, min(prompt, int(cached or usage.get("prompt_cache_hit_tokens") or 0)))
    except (TypeError, KeyError, ValueError, AttributeError):
        with suppress(InputError):
            if _choice_in(answer).failure:  # A filter's answer may have no counts.
                return Usage(0, 0)
        raise InputError(f"its answer has no counts of tokens, so no cost can be told: {quoted(str(answer))}") from None


class _Choice(NamedTuple):
    text: str
    is_cut_off: bool
    failure: Failure | None
    token_ids: list[int]
    log_probabilities: list[float]


def _choice_in(answer: Mapping[str, Any]) -> _Choice:
    try:
        if not answer["choices"]:  # Gemini answers so when it has blocked the prompt.
            return _Choice("", False, Failure.FILTERED, [], [])
        choice = answer["choices"][0]
        reason = str(choice.get("finish_reason")).lower().partition(":")[0]
        message, logged = choice.get("message") or {}, choice.get("logprobs") or {}
        failure, text = Failure.REFUSED if message.get("refusal") else FAILING.get(reason), _text_of(message)
        tokens = logged.get("content") or [{"logprob": each} for each in logged.get("token_logprobs") or ()]
        ids, logs = [each.get("id", UNKNOWN_TOKEN) for each in tokens], [float(each["logprob"]) for each in tokens]
    except (TypeError, LookupError, AttributeError, ValueError):
        raise InputError(f"its answer is no chat completion: {quoted(str(answer))}") from None
    is_cut_off = reason in CUT_OFF
    return _Choice(text, is_cut_off, failure or (Failure.OUT_OF_TOKENS if is_cut_off and not text else None), ids, logs)


def _text_of(message: Mapping[str, Any]) -> str:
    """Returns a message's text without its thinking, or as JSON the tools that it calls."""
    functions = [*(each["function"] for each in message.get("tool_calls") or ()), message.get("function_call")]
    if calls := list(filter(None, functions)):
        named = [{"name": each["name"], "arguments": _parsed(each.get("arguments"))} for each in calls]
        return json.dumps(named, ensure_ascii=False, sort_keys=True)
    if isinstance(content := message.get("content") or "", list):
        content = "".join(part["text"] for part in content if part.get("type") in ("text", "output_text"))
    return content.strip()


def _parsed(arguments: Any) -> Any:
    with suppress(TypeError, ValueError):
        return json.loads(arguments)
    return arguments


def reply_of(answer: Mapping[str, Any], request: Request, bill: Bill) -> Reply:
    choice = _choice_in(answer)
    if choice.failure:
        return failed(choice.failure, bill)
    # A reply that was cut off is known by its length.
    count = longest(request) if choice.is_cut_off else min(max(bill.output_tokens - 1, 1), longest(request) - 1)
    ids = [*choice.token_ids, *[UNKNOWN_TOKEN] * count][:count]
    # Where they were not asked for, a cascade may still get them.
    was_asked = request.needs_log_probabilities or not request.turn.request
    logs = choice.log_probabilities if choice.log_probabilities or was_asked else None
    reply = Reply([ids], [choice.text], None, None, Trace([], [], bill=bill), log_probabilities=logs)
    if isinstance(request.strategy, Letter):
        letter, _ = parse_option(choice.text, 26) or ("?", "")
        is_option = letter in request.strategy.letters
        return replace(reply, texts=[letter if is_option else choice.text], letter_mass=float(is_option))
    return reply


def failed(failure: Failure, bill: Bill) -> Reply:
    return Reply([[]], [""], None, None, Trace([], [], bill=bill), log_probabilities=[], failure=failure.value)
