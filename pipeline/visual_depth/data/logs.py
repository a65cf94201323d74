"""Reads rows that hold a request as it was sent to a server. It is kept whole, so that it can be sent again."""

import re
from collections.abc import Collection
from contextlib import suppress
from copy import deepcopy
from typing import Any, NamedTuple

from visual_depth.data import cells, chat_body, chats, log_dialects
from visual_depth.data.chat_body import Body
from visual_depth.data.prompts import marked_images
from visual_depth.data.rows import IMAGE_COLUMNS, SourceRow, parse_json, with_numbers
from visual_depth.errors import InputError

WRAPPERS = ("body", "request", "request_body", "params")
RESPONSES = ("response", "response_body", "completion", "output", "reply")
# Beside a chat, any of these shows that a model wrote its reply.
REQUEST_KEYS = ("model", "temperature", *chat_body.LIMITS, *log_dialects.RENAMED, "generationconfig")
# Where a request's fields stand among a log's own columns, only these are taken for fields, so nothing else is sent.
FIELDS = re.compile(
    r"model|temperature|seed|n|(top|min|typical)_[pk]|stop(_\w+)?|(max|min)_\w*tokens|\w+_penalty|logit_bias"
    r"|(top_)?logprobs|response_format|tools|tool_?(choice|config)|parallel_tool_calls|functions|function_call"
    r"|reasoning(_effort)?|verbosity|think(ing)?|enable_thinking|guided_\w+|structured_outputs|grammar|json_schema"
    r"|\w+_kwargs|chat_template|add_\w+_(prompt|tokens)|continue_final_message|skip_special_tokens|ignore_eos"
    r"|bad_words|safety_?settings|prediction|provider|service_tier|web_search_options|stream(_options)?|keep_alive"
)
# The keys that lead to the reply, in the responses of the usual APIs.
REPLY_KEYS = ("body", "choices", "candidates", "output", "message", "content", "parts", "text", "response")
REPLY_COLUMN = "logged_reply"
DATA_URL_START = re.compile(r"data:[^,]{0,100},")


class Logged(NamedTuple):
    """A logged request, without the images themselves."""

    body: Body
    is_translated: bool
    """Whether it was logged in another API than OpenAI's for chats."""

    def placing(self, images: int) -> Body:
        """Returns the body with a part for each image. If its chat has none, they open its last question."""
        if (places := len(chat_body.image_parts(self.body))) not in (0, images):
            raise InputError(f"its chat has places for {places} images, and the row has {images}")
        if places == images:
            return self.body
        body = deepcopy(self.body)
        last = _last_question(body)
        last["content"] = [*(chat_body.image_part() for _ in range(images)), *chat_body.parts_of(last)]
        return body


def unfolded(row: SourceRow, dropped: Collection[str] = ()) -> SourceRow | None:
    """Returns the row with its request's last question and images, and the request under `chats.LOGGED`.

    It returns None if the row holds no request. The `dropped` fields are left out of the request.
    """
    wrapped = _request_in(row)
    if row.keys() & {"question", "query", "caption", "captions"} or not (chat := _chat_key(wrapped or row, row)):
        return None
    responses = [name for name in RESPONSES if row.get(name)]
    is_log = bool(wrapped) or (chat not in chats.CHAT_COLUMNS[:2] and any(map(row.get, REQUEST_KEYS)))
    is_log |= chat == "contents" or any(cells.object_in(row[name]) for name in responses)
    if not (is_log or _is_request(row, chat)):
        return None
    request = wrapped or _fields_among(row, chat, is_log)
    if chat != "prompt":
        request = request | {chat: cells.items(request[chat])}
    body = with_numbers(log_dialects.as_chat_body(with_numbers(request), chat, marks=chats.names_images(row)))
    is_translated = chat != "messages" or any(name in request for name in (*log_dialects.GROUPS[:4], "system"))
    messages, reply = body["messages"], ""
    if not any(message["role"] == "user" for message in messages):
        raise InputError(f"`{chat}` has no turn of the user's")
    while not wrapped and messages[-1]["role"] == "assistant":  # In a request of its own, that is the reply's start.
        reply = chat_body.text_of(messages.pop()).strip()
    images = _taken_out(body, dropped)
    _check_limit(body)

    taken = {*([] if wrapped else request), *WRAPPERS, *RESPONSES * is_log, *(["images"] if images else [])}
    found = {name: cell for name, cell in row.items() if name not in taken} | ({"image": images} if images else {})
    found |= {"question": chat_body.text_of(_last_question(body)).strip(), chats.LOGGED: Logged(body, is_translated)}
    if not row.get("id") and (name := cells.first_filled(row, "custom_id", "key")):
        found["id"] = name
    if is_log:
        return found | {REPLY_COLUMN: reply or next((_reply_in(row[name]) for name in responses), "")}
    return {"answer": [reply]} | found if reply else found


def _request_in(row: SourceRow) -> SourceRow | None:
    inner = next(filter(None, (cells.object_in(row.get(name)) for name in WRAPPERS)), None)
    if not inner or not inner.keys() & {*log_dialects.CHATS, "prompt"}:
        return inner and _request_in(inner)
    if "messages" in inner and not inner["messages"] and not inner.keys() & {"input", "contents", "prompt"}:
        raise InputError("the logger left the request's messages out; have it record their content")
    return {name if name.lower() not in log_dialects.GROUPS else name.lower(): each for name, each in inner.items()}


def _chat_key(request: SourceRow, row: SourceRow) -> str | None:
    """Returns the key of a request's messages, which is `prompt` for Ollama's requests that have only one."""
    for name in log_dialects.CHATS:
        turns = cells.items(request.get(name))
        if turns and all(
            isinstance(each, dict) and each.keys() & {"role", "from", "parts", "call_id"} for each in turns
        ):
            return name
    is_ollamas = request is not row or "stream" in row or "num_predict" in cells.object_in(row.get("options"))
    return "prompt" if is_ollamas and request.get("model") and isinstance(request.get("prompt"), str) else None


def _fields_among(row: SourceRow, chat: str, is_log: bool) -> SourceRow:
    """Returns the fields of a request that is a row itself. In a file of text cells, they are read as JSON."""

    def is_field(name: str, cell: Any) -> bool:
        if name in (chat, *log_dialects.SYSTEMS) or (name == "images" and chat == "prompt"):
            return True
        if name in log_dialects.GROUPS:  # A question's `options` may be a mapping too, from letters.
            return any(len(key) > 1 for key in cells.object_in(cell))
        is_format = name == "format" and (cell == "json" or bool(cells.object_in(cell)))
        return is_format or bool(FIELDS.fullmatch(name) and (is_log or name != "n"))

    def value(name: str, cell: Any) -> Any:
        if isinstance(row[chat], str) and isinstance(cell, str) and name not in (chat, "model", *log_dialects.SYSTEMS):
            with suppress(ValueError):
                return parse_json(cell.lower() if cell.lower() in ("true", "false") else cell)
        return cell

    return {name: value(name, cell) for name, cell in row.items() if cell != "" and is_field(name, cell)}


def _taken_out(body: Body, dropped: Collection[str]) -> list[Any]:
    """Takes the images and the `dropped` fields out of a body, and returns the images."""
    images = []
    for part in chat_body.image_parts(body):
        fields = {name: each for name, each in chat_body.image_fields(part).items() if name not in dropped}
        images += [url] if (url := fields.get("url")) else []
        start = match[0] if isinstance(url, str) and (match := DATA_URL_START.match(url)) else ""
        part["image_url"] = start if isinstance(part["image_url"], str) else fields | {"url": start}
    for name in (body.keys() - {"messages"}).intersection(dropped):
        del body[name]
    return images


def _check_limit(body: Body) -> None:
    for name in body.keys() & chat_body.LIMITS:
        if not re.fullmatch(r"(-[12]|[1-9]\d*)(\.0)?", given := cells.text(body[name])):
            raise InputError(f"its limit on tokens is {given!r}, and not a whole number above 0")
        body[name] = int(float(given))


def _last_question(body: Body) -> Body:
    return next(message for message in reversed(body["messages"]) if message["role"] == "user")


def _is_request(row: SourceRow, chat: str) -> bool:
    """Says whether a chat is a request, and not a training file's chat whose first exchange has its image and truth."""
    turns = cells.items(row[chat])
    if any(isinstance(part, dict) and part.get("image_url") for turn in turns for part in chats.parts_of(turn)):
        return True
    roles = chats.roles_of(chat, turns)
    first_reply = roles.index("assistant") if "assistant" in roles else len(roles)
    listed = sum(len(cells.items(cell)) for name, cell in row.items() if cell and re.fullmatch(IMAGE_COLUMNS, name))
    before, after = (marked_images(chats.content_of(some)[0]) for some in (turns[:first_reply], turns[first_reply:]))
    if after and not before and after >= listed:
        return True
    awaits_a_reply = roles[-1] == "user" and (before or after or listed)
    return bool(awaits_a_reply and (not listed or ("assistant" in roles and row.get("answer"))))


def _reply_in(response: Any) -> str:
    """Returns the reply's text from an API response. A reply that is itself JSON has none of a response's keys."""
    if isinstance(response, list):
        return _reply_in(response[-1]) if response else ""
    inner = cells.first_filled(cells.object_in(response), *REPLY_KEYS)
    return _reply_in(inner) if inner else response.strip() if isinstance(response, str) else ""
