"""Rows that hold a chat, as LLaVA, ShareGPT and OpenAI write them, as rows with a question and an answer."""

from dataclasses import replace
from typing import Any

from visual_depth.data import cells
from visual_depth.data.rows import Row, Rows, Table
from visual_depth.errors import InputError

CHAT_COLUMNS = ("conversations", "conversation", "messages")
ROLES = {"human": "user", "user": "user", "gpt": "assistant", "assistant": "assistant", "model": "assistant"}
ROLES |= {"system": "system", "developer": "system"}
# No header is read as these, since a header's spaces become underscores.
SYSTEM, EXCHANGES = "chat system", "chat exchanges"


def with_chats_unfolded(table: Table) -> Table:
    def rows() -> Rows:
        for number, row in table.rows():
            try:
                yield number, _unfolded(row) if isinstance(row, dict) else row
            except InputError as error:
                yield number, error

    return replace(table, rows=rows)


def _unfolded(row: Row) -> Row:
    """Only the first exchange, since a later question may lean on what was said before it."""
    column = next((name for name in CHAT_COLUMNS if row.get(name)), None)
    if not column or row.keys() & {"question", "query", "caption", "captions"}:
        return row
    turns = cells.items(row[column])
    if not turns or not all(isinstance(turn, dict) for turn in turns):
        return row
    roles = [_role(turn) for turn in turns]
    if "user" not in roles:
        raise InputError(f"`{column}` has no turn of the user's")
    start = roles.index("user")
    end = roles.index("assistant", start) if "assistant" in roles[start:] else len(turns)
    question, images = _content([turns[index] for index in range(start, end) if roles[index] == "user"])
    system, _ = _content([turn for turn, role in zip(turns, roles, strict=True) if role == "system"])
    unfolded = {name: cell for name, cell in row.items() if name not in (column, "system")}
    unfolded |= {"question": question, SYSTEM: system or cells.text(row.get("system"))}
    unfolded[EXCHANGES] = 1 + roles[end:].count("user")
    if end < len(turns):
        unfolded["answer"] = [_content([turns[end]])[0]]
    if images:
        unfolded.pop("images", None)
        unfolded["image"] = images
    elif shown := row.get("images"):
        # The images of later turns follow those of the first.
        first = question.count("<image>") if unfolded[EXCHANGES] > 1 else 0
        unfolded["images"] = cells.items(shown)[: first or None]
    return unfolded


def _role(turn: Row) -> str:
    name = cells.text(cells.first_filled(turn, "role", "from"))
    if name.lower() not in ROLES:
        raise InputError(f"a turn's `role` or `from` is {name!r}, and not one of {', '.join(ROLES)}")
    return ROLES[name.lower()]


def _content(turns: list[Row]) -> tuple[str, list[Any]]:
    """The text of these turns, and the images that they hold or name."""
    texts, images = [], []
    for turn in turns:
        content = cells.first_filled(turn, "content", "value")
        for part in content if isinstance(content, list) else [content]:
            if not isinstance(part, dict):
                texts.append(cells.text(part))
            elif image := cells.first_filled(part, "image_url", "image", "url", "path"):
                images.append(image.get("url", image) if isinstance(image, dict) else image)
            elif part.get("type") in (None, "text", "input_text", "output_text", "image"):
                texts.append(cells.text(part.get("text")))
            else:
                raise InputError(f"a turn holds a part of type {part['type']!r}; only text and images are read")
    return "\n".join(filter(None, texts)), images
