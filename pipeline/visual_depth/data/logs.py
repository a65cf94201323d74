"""Reads rows that hold a request as it was sent to a server. It is replayed unchanged, with its turns and limit."""

import re
from contextlib import suppress
from typing import Any, NamedTuple

from visual_depth.data import cells, chats
from visual_depth.data.prompts import IMAGE_MARK, marked_images
from visual_depth.data.rows import IMAGE_COLUMNS, SourceRow, parse_json
from visual_depth.errors import InputError
from visual_depth.requests import Messages

WRAPPERS = ("body", "request", "request_body", "params")
RESPONSES = ("response", "response_body", "completion", "output", "reply")
LIMITS = ("max_completion_tokens", "max_tokens", "max_output_tokens", "max_new_tokens")
# Beside a chat, any of these shows that a model wrote its reply.
REQUEST_KEYS = ("model", "temperature", *LIMITS)
# A server acts on these outside the prompt.
NOT_REPLAYED = ("temperature", "top_p", "stop", "response_format")
# The keys that lead to the reply, in the responses of the usual APIs.
REPLY_KEYS = ("body", "choices", "output", "message", "content", "text")
REPLY_COLUMN = "logged_reply"


class Logged(NamedTuple):
    system: str
    messages: Messages
    max_new_tokens: int | None
    not_replayed: list[str]

    def placing(self, images: int) -> Messages:
        """Returns the messages with a slot for each image. If the chat has no slots, they open its last message."""
        *earlier, (role, parts) = self.messages
        if (places := sum(parts.count(None) for _, parts in self.messages)) not in (0, images):
            raise InputError(f"its chat has places for {places} images, and the row has {images}")
        return (*earlier, (role, (None,) * (images - places) + parts))


def unfolded(row: SourceRow) -> SourceRow | None:
    """Returns the row with its request's last question, and the whole request under `chats.LOGGED`.

    It returns None if the row holds no request.
    """
    request = _request_in(row) or row
    column = next((name for name in (*chats.CHAT_COLUMNS, "input") if chats.turns_in(request.get(name))), None)
    if not column or row.keys() & {"question", "query", "caption", "captions"}:
        return None
    turns, responses = chats.turns_in(request[column]), [name for name in RESPONSES if row.get(name)]
    is_log = request is not row or (column in ("messages", "input") and any(map(row.get, REQUEST_KEYS)))
    is_log |= any(_object(row[name]) for name in responses)
    roles = chats.roles_of(column, turns)
    if not (is_log or _is_request(row, turns, roles)):
        return None
    if request.get("tools") or request.get("functions"):
        raise InputError("the request offers tools, which cannot be replayed; leave such rows out of the file")

    end = len(roles) - roles[::-1].index("user")
    messages, images = _messages(turns[:end], marks=chats.names_images(row))
    system = cells.first_filled(request, "system", "instructions")
    system = messages.pop(0)[1] if roles[0] == "system" else _messages([{"role": "system", "content": system}])[0][0][1]
    logged = Logged(
        _text(system), tuple(messages), _limit(request), [key for key in NOT_REPLAYED if _is_set(request, key)]
    )

    taken = {column, "system", "instructions", *WRAPPERS, *RESPONSES * is_log, *(["images"] if images else [])}
    found = {name: cell for name, cell in row.items() if name not in taken} | ({"image": images} if images else {})
    found |= {"question": _text(messages[-1][1]).strip(), chats.LOGGED: logged}
    found |= {"id": row["custom_id"]} if row.get("custom_id") and not row.get("id") else {}
    reply = chats.content_of(turns[end : end + 1])[0]
    if is_log:
        return found | {REPLY_COLUMN: reply or next((_reply_in(row[name]) for name in responses), "")}
    return {"answer": [reply]} | found if reply else found


def _request_in(row: SourceRow) -> SourceRow | None:
    inner = next(filter(None, (_object(row.get(name)) for name in WRAPPERS)), None)
    return inner and (inner if inner.keys() & {"messages", "input"} else _request_in(inner))


def _object(cell: Any) -> SourceRow:
    """Returns a cell's JSON object, also one that is stored as a string, as in a CSV file. Other cells give {}."""
    if isinstance(cell, str) and cell.lstrip().startswith("{"):
        with suppress(ValueError):
            cell = parse_json(cell)
    return cell if isinstance(cell, dict) else {}


def _is_request(row: SourceRow, turns: list[SourceRow], roles: list[str]) -> bool:
    """Says whether a chat is a request, and not a training file's chat whose first exchange has its image and truth."""
    parts = [part for turn in turns for part in chats.parts_of(turn)]
    if any(isinstance(part, dict) and part.get("image_url") for part in parts):
        return True
    first_reply = roles.index("assistant") if "assistant" in roles else len(roles)
    listed = sum(len(cells.items(cell)) for name, cell in row.items() if cell and re.fullmatch(IMAGE_COLUMNS, name))
    before, after = (marked_images(chats.content_of(some)[0]) for some in (turns[:first_reply], turns[first_reply:]))
    if after and not before and after >= listed:
        return True
    awaits_a_reply = roles[-1] == "user" and (before or after or listed)
    return bool(awaits_a_reply and (not listed or ("assistant" in roles and row.get("answer"))))


def _messages(
    turns: list[SourceRow], marks: bool = False
) -> tuple[list[tuple[str, tuple[str | None, ...]]], list[Any]]:
    """Returns the turns as messages, and the images that they hold.

    With `marks`, an <image> in a text stands for one of the row's.
    """
    messages, images = [], []
    for turn in turns:
        parts: list[str | None] = []
        for part in chats.parts_of(turn):
            text, image = chats.text_and_image(part)
            if image is not None:
                parts.append(None)
                images += [image] if image else []
            written = part.get("text") if isinstance(part, dict) else part  # With the spaces that it was sent with.
            text = written if isinstance(written, str) else text
            first, *others = IMAGE_MARK.split(text)[::2] if marks else [text]
            parts += [piece for piece in (first, *(each for other in others for each in (None, other))) if piece != ""]
        messages.append((chats.role_of(turn), tuple(parts)))
    return messages, images


def _text(parts: tuple[str | None, ...]) -> str:
    return "\n".join(filter(None, parts))


def _limit(request: SourceRow) -> int | None:
    if not (given := cells.text(cells.first_filled(request, *LIMITS))) or given == "-1":  # llama.cpp's word for none.
        return None
    if not re.fullmatch(r"[1-9]\d*(\.0)?", given):
        raise InputError(f"its limit on tokens is {given!r}, and not a whole number above 0")
    return int(float(given))


def _is_set(request: SourceRow, key: str) -> bool:
    return str(request.get(key) or 0) not in ("0", "0.0")


def _reply_in(response: Any) -> str:
    """Returns the reply's text from an API response. A reply that is itself JSON has none of a response's keys."""
    if isinstance(response, list):
        return _reply_in(response[-1]) if response else ""
    inner = cells.first_filled(_object(response), *REPLY_KEYS)
    return _reply_in(inner) if inner else response.strip() if isinstance(response, str) else ""
