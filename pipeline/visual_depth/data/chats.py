"""Turns rows that hold a chat, as LLaVA, ShareGPT and OpenAI write them, into rows with a question and an answer."""

import re
from collections.abc import Sequence
from typing import Any

from visual_depth.data import cells
from visual_depth.data.prompts import marked_images
from visual_depth.data.rows import IMAGE_COLUMNS, SourceRow
from visual_depth.errors import InputError

CHAT_COLUMNS = ("conversations", "conversation", "messages")
ROLES = {"human": "user", "user": "user", "gpt": "assistant", "assistant": "assistant", "model": "assistant"}
ROLES |= {"system": "system", "developer": "system"}
# No header is read as these, since a header's spaces become underscores. SHOWN ends a slice of the row's images.
ADDED = SYSTEM, EXCHANGES, SHOWN, LOGGED = "chat system", "chat exchanges", "chat images", "chat request"
MARK = "<|image|>"
QWEN_IMAGE = re.compile(r"(?:Picture \d+: ?)?<img>([^<>]+)</img>")
VIDEO = "it holds a video, and only images are read; leave such rows out, or give their frames as images"
TEXT_PARTS, IMAGE_PARTS = ("text", "input_text", "output_text"), ("image", "image_url", "input_image")


def unfolded(row: SourceRow, questions: Sequence[str], answers: Sequence[str]) -> SourceRow:
    """Returns the row with any chat in it turned into a question and an answer.

    `questions` and `answers` are the headers that may have those roles.
    """
    column = next((name for name in CHAT_COLUMNS if row.get(name)), None)
    if column and not row.keys() & {"question", "query", "caption", "captions"}:
        turns = cells.items(row[column])
        if turns and all(isinstance(turn, dict) for turn in turns):
            return _first_exchange(row, column, turns)
    if isinstance(reward := row.get("reward_model"), dict):  # as verl keeps the truth
        row = {"ground_truth": reward.get("ground_truth")} | row
    row = row | {name: content_of(turns)[0] for name in answers if (turns := turns_in(row.get(name)))}
    if column := next((name for name in questions if row.get(name)), None):
        history, turns = _history(row.get("history")), turns_in(row[column])
        if turns or history is not None or (QWEN_IMAGE.search(str(row[column])) and not names_images(row)):
            turns = (history or []) + (turns or [{"role": "user", "content": row[column]}])
            rest = {name: cell for name, cell in row.items() if name != "history" or history is None}
            return _last_question(rest, column, turns, answered=bool(cells.first_filled(row, *answers)))
    return row


def _first_exchange(row: SourceRow, column: str, turns: list[SourceRow]) -> SourceRow:
    """Returns a row for a chat's first question and answer, since later questions may depend on earlier turns."""
    roles = roles_of(column, turns)
    start = roles.index("user")
    end = roles.index("assistant", start) if "assistant" in roles[start:] else len(turns)
    question, images = content_of(_of("user", turns[start:end]), tags=not names_images(row))
    found = _with_chat(row, turns, images) | {"question": question, EXCHANGES: 1 + roles[end:].count("user")}
    del found[column]
    if end < len(turns):
        found["answer"] = [content_of([turns[end]])[0]]
    if not images and (later := _of("user", turns[end:])):  # Their images follow those of the first turn.
        found[SHOWN] = marked_images(question) or -marked_images(content_of(later)[0]) or None
    return found


def _last_question(row: SourceRow, column: str, turns: list[SourceRow], answered: bool) -> SourceRow:
    """Returns a row for the last question, with the earlier turns quoted in front of it.

    A row's truth and options belong to its last question.
    """
    roles = roles_of(column, turns)
    end = len(roles) - roles[::-1].index("user")
    said = [(role_of(turn), *content_of([turn], tags=not names_images(row))) for turn in turns[:end]]
    quoted = "assistant" in roles[:end]
    question = "\n".join(f"{role.title()}: " * quoted + text for role, text, _ in said if role != "system")
    found = _with_chat(row, turns, [image for *_, images in said for image in images])
    if not answered and (replies := _of("assistant", turns[end:])):
        found["answer"] = [content_of(replies[:1])[0]]
    return found | {column: question, EXCHANGES: 1}


def _with_chat(row: SourceRow, turns: list[SourceRow], images: list[Any]) -> SourceRow:
    """Returns the row with the chat's system prompt and images in place of its own."""
    rest = {name: cell for name, cell in row.items() if name != "system" and not (images and name == "images")}
    system = content_of(_of("system", turns))[0] or cells.text(row.get("system"))
    return rest | {SYSTEM: system} | ({"image": images} if images else {})


def names_images(row: SourceRow) -> bool:
    return any(cell and re.fullmatch(IMAGE_COLUMNS, name) for name, cell in row.items())


def turns_in(cell: Any) -> list[SourceRow]:
    turns = cells.items(cell)
    return turns if all(isinstance(turn, dict) and turn.keys() & {"role", "from"} for turn in turns) else []


def _history(cell: Any) -> list[SourceRow] | None:
    """Returns a history's turns, or None unless it holds turns or ms-swift's pairs of a question and its reply."""
    pairs = cells.items(cell)
    if all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        said = (zip(("user", "assistant"), pair, strict=True) for pair in pairs)
        return [{"role": role, "content": text} for exchange in said for role, text in exchange]
    return turns_in(cell) or None


def roles_of(column: str, turns: list[SourceRow]) -> list[str]:
    if "user" not in (roles := [role_of(turn) for turn in turns]):
        raise InputError(f"`{column}` has no turn of the user's")
    return roles


def _of(role: str, turns: list[SourceRow]) -> list[SourceRow]:
    return [turn for turn in turns if role_of(turn) == role]


def role_of(turn: SourceRow) -> str:
    name = cells.text(cells.first_filled(turn, "role", "from"))
    if name.lower() not in ROLES:
        raise InputError(f"a turn's `role` or `from` is {name!r}, and not one of {', '.join(ROLES)}")
    return ROLES[name.lower()]


def content_of(turns: list[SourceRow], tags: bool = False) -> tuple[str, list[Any]]:
    """Returns the text of these turns, with a mark at each image, and the images that they hold or name."""
    texts, images = [], []
    for text, image in (text_and_image(part) for turn in turns for part in parts_of(turn)):
        images += ([image] if image else []) + (QWEN_IMAGE.findall(text) if tags else [])
        texts += [MARK] * (image is not None) + [QWEN_IMAGE.sub(MARK, text) if tags else text]
    if any(marked_images(text.replace(MARK, "")) for text in texts):  # The text itself says where they stand.
        texts = [text for text in texts if text != MARK]
    return "\n".join(filter(None, texts)), images


def parts_of(turn: SourceRow) -> list[Any]:
    keys = ("content", "value", "text", "parts")
    if not turn.keys() & keys:
        raise InputError(f"a turn has only {', '.join(turn)}; put what it says under `content`")
    content = cells.first_filled(turn, *keys)
    held = [{"type": "image", "image": each} for each in cells.items(turn.get("images")) if each]  # as Ollama has them
    return [*held, *(content if isinstance(content, list) else [content])]


def text_and_image(part: Any) -> tuple[str, Any]:
    """Returns a message part's text and image. The image is None if there is none, and empty if the row lists it."""
    if not isinstance(part, dict):
        return cells.text(part), None
    if "video" in str(part.get("type")) or part.get("video"):
        raise InputError(VIDEO)
    kind, image = part.get("type"), cells.first_filled(part, "image_url", "image", "url", "path")
    if kind not in (None, *TEXT_PARTS, *IMAGE_PARTS):
        raise InputError(f"a turn holds a part of type {kind!r}; only text and images are read")
    if kind in IMAGE_PARTS:
        source = part.get("source")  # as Anthropic's API takes an image
        held = cells.first_filled(source, "data", "url") if isinstance(source, dict) else source
        image = image or part.get("value") or held or ""
    elif not image and not part.keys() & {"text", "value", "content"}:
        raise InputError(f"a turn holds a part with only {', '.join(part)}; give it a `text` or an `image`")
    text = part.get("text") if kind in IMAGE_PARTS else cells.first_filled(part, "text", "value", "content")
    return cells.text(text), image.get("url", image) if isinstance(image, dict) else image
