"""Finds the role of each of a table's columns, from the config or else from the headers."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import chain, islice, takewhile
from string import ascii_lowercase

from visual_depth.config.entries import Dataset
from visual_depth.data import cells, chats
from visual_depth.data.chats import LOGGED
from visual_depth.data.label_layouts import LABELS
from visual_depth.data.rows import HEADER_SEARCH_LINES, IMAGE_COLUMNS, Table, column_name
from visual_depth.errors import InputError, nearest
from visual_depth.names import Role

# The keys that the layouts add to a row for their own use.
ADDED = (*chats.ADDED, LABELS)
HEADERS: dict[Role, tuple[str, ...]] = {
    "id": ("id", "index"),
    "hint": ("hint", "context"),
    "question": ("question", "query"),
    "choices": ("choices", "options"),
    "answer": ("answer", "answers", "label"),
    "caption": ("caption", "captions"),
    "split": ("split",),
    "subset": ("subset", "category", "sub_task", "subtask"),
}
# These count only where a table has none of the headers above.
OTHER_QUESTIONS = ("question_text", "questions", "prompt", "instruction", "problem")
OTHER_ANSWERS = ("correct_answer", "right_answer", "correct_option", "ground_truth", "groundtruth", "gt_answer", "gt")
# Beside a `question`, these are as often some model's replies as the truth.
REPLIES = ("output", "response", "completion", "target")
# These may be the truth, a worked solution, or a model's reply.
AMBIGUOUS_ANSWERS = (*REPLIES, "responses", "reply", "solution", "chosen")
OTHER_CAPTIONS = r"caption_?\d+|sentences"
IMAGE_NAME = re.compile(r"(?i)\.(?:jpe?g|jfif|png|webp|avif|heic|gif|bmp|(?:tiff?|pdf)(?:#\d+)?)$")
NUMBERED_IMAGE = re.compile(r"image(?:s|_?(\d+))?")


@dataclass(frozen=True)
class Columns:
    headers: list[str]
    roles: dict[Role, tuple[str, ...]]
    """The headers of each role. Of several for a text, the first filled one counts, unless the role is in `joined`."""
    joined: frozenset[Role]
    options: tuple[tuple[str, ...], ...]
    """The headers of each option, where options have a column each."""

    def __getitem__(self, role: Role) -> tuple[str, ...]:
        return self.roles.get(role, ())

    @property
    def used(self) -> dict[Role, list[str]]:
        roles = dict(self.roles)
        roles["choices"] += tuple(name for names in self.options for name in names)
        return {role: list(names) for role, names in roles.items() if names}

    @property
    def options_are_numbered(self) -> bool:
        return bool(self.options) and self.options[0][0][-1].isdigit()


def find_columns(table: Table, dataset: Dataset) -> Columns:
    headers = _headers(table, are_ragged=bool(dataset.fields))
    stated = {role: _stated(table, role, names or (), headers) for role, names in dataset.columns.items() if headers}
    free = [name for name in headers if not any(name in names for names in stated.values())]
    roles = {"image": image_columns(free), **{role: _present(names, free) for role, names in HEADERS.items()}} | stated
    joined = {role for role, names in stated.items() if len(names) > 1}

    def fall_back(role: Role, names: Sequence[str]) -> None:
        if names and not roles[role] and role not in stated:
            roles[role] = tuple(names)
            joined.add(role)

    if LABELS in headers and not roles["answer"] and "answer" not in stated:
        fall_back("answer", _label_column(table, free, roles))
    if roles["question"] or not roles["caption"] or _present(OTHER_QUESTIONS, free):
        fall_back("answer", _present(OTHER_ANSWERS, free)[:1])
    if "question" not in free and not roles["caption"]:
        fall_back("answer", _present(REPLIES, free)[:1] if roles["question"] or _present(OTHER_QUESTIONS, free) else ())
    # Beside a caption and a class `label`, a `prompt` is likelier what the picture was made from.
    if set(roles["answer"]) - {"label"} or not roles["caption"]:
        question = _present(OTHER_QUESTIONS, free)[:1]
        fall_back("question", question + _present(["input"], free) if question == ("instruction",) else question)
    fall_back("caption", [name for name in free if re.fullmatch(OTHER_CAPTIONS, name)])
    if "text" in free and not roles["question"] and not roles["caption"] and (role := _text_role(table, roles, free)):
        fall_back(role, ["text"])

    options = () if "choices" in stated else _option_columns(free)
    if "choices" in joined:
        options, roles["choices"] = tuple((name,) for name in roles["choices"]), ()
    columns = Columns(headers, roles, frozenset(joined), options)
    if headers:
        _check(table, columns, dataset)
    return columns


def possible_headers(role: Role, dataset: Dataset) -> tuple[str, ...]:
    """Returns the headers that a role could have, before the table's own are known."""
    if role in dataset.columns:
        return tuple(map(column_name, dataset.columns[role] or ()))
    others = {"question": OTHER_QUESTIONS, "answer": OTHER_ANSWERS + AMBIGUOUS_ANSWERS}
    return HEADERS.get(role, ()) + others.get(role, ())


def image_columns(names: Iterable[str]) -> tuple[str, ...]:
    """Returns the image columns: `image`, `image_1`, `image_2` and so on, or without those, one such as `path`."""
    numbers = {name: match[1] for name in names if (match := NUMBERED_IMAGE.fullmatch(name))}
    others = [name for name in names if re.fullmatch(IMAGE_COLUMNS, name)]
    return tuple(sorted(numbers, key=lambda name: int(numbers[name] or 0)) or others[:1])


def columns_line(roles: Mapping[str, str | None]) -> str:
    """Returns the config's `columns:` line for these roles and headers."""
    plain = {role: re.fullmatch(r"[^\W\d]\w{3,}", name or "") for role, name in roles.items()}
    pairs = (f"{role}: {name if plain[role] else json.dumps(name, ensure_ascii=False)}" for role, name in roles.items())
    return f"columns: {{{', '.join(pairs)}}}"


def _headers(table: Table, are_ragged: bool) -> list[str]:
    """Returns a table's headers, from all its rows if they are JSON or chats, or are said to be ragged.

    A JSON row may leave out the keys that it does not use, and a chat its image or its reply.
    """
    rows = (row for _, row in table.rows() if isinstance(row, dict))
    first = next(rows, {})
    ragged = are_ragged or first.keys() & {*ADDED} or "json" in table.name.lower().rpartition(".")[2]
    return list(dict.fromkeys(name for row in chain([first], rows if ragged else ()) for name in row if name))


def _present(names: Iterable[str], headers: Sequence[str]) -> tuple[str, ...]:
    return tuple(name for name in names if name in headers)


def _stated(table: Table, role: Role, given: Iterable[str], headers: list[str]) -> tuple[str, ...]:
    for header in given:
        if column_name(header) not in headers:
            meant = nearest(column_name(header), headers)
            raise InputError(f"columns.{role}: {table.name} has no column '{header}'; the nearest is '{meant}'")
    return tuple(map(column_name, given))


def _label_column(table: Table, headers: list[str], roles: Mapping[Role, tuple[str, ...]]) -> list[str]:
    """Returns the one column that a labelling tool has filled, unless it has a role already."""
    filled = {name for _, row in table.rows() if isinstance(row, dict) for name in row.get(LABELS, ()) if row[name]}
    taken = {name for names in roles.values() for name in names}
    labels = [name for name in headers if name in filled - taken and not _showing_images(table, [name])]
    if len(labels) > 1:
        raise InputError(
            f"{table.name} has several labels. To ask for all, add `fields: [{', '.join(labels)}]` to the config, and "
            f"to ask for one, `{columns_line({'answer': labels[0]})}`"
        )
    return labels


def _text_role(table: Table, roles: Mapping[Role, tuple[str, ...]], headers: list[str]) -> Role | None:
    """Returns the role of the column `text`, or None if it is unclear.

    It is the question in POPE's and LLaVA's files, and the caption in an image folder's metadata.
    """
    if "question_id" in headers or set(roles["answer"]) - {"label"}:
        return "question"
    texts = (str(row["text"]) for _, row in table.rows() if isinstance(row, dict) and row.get("text"))
    asks = {bool(re.search(r"[?\uff1f\u061f]|<image>", text)) for text in texts}
    if asks == {True}:
        return "question"
    return None if True in asks or roles["answer"] else "caption"


def _option_columns(headers: list[str]) -> tuple[tuple[str, ...], ...]:
    """Returns the headers of each option, for columns named like A, B or option_a, option_b or option1, option2."""
    stems = ("option_", "choice_", "option", "choice")
    for marks, prefixes in ((ascii_lowercase, ("", *stems)), (range(100), stems), (range(1, 100), stems)):
        spellings = (_present([f"{prefix}{mark}" for prefix in prefixes], headers) for mark in marks)
        if len(options := tuple(takewhile(bool, spellings))) > 1:
            return options
    return ()


def _showing_images(table: Table, headers: list[str]) -> str | None:
    """Returns the first of these columns whose first cells hold an image or what could be an image file's name."""
    for row in islice((row for _, row in table.rows() if isinstance(row, dict)), HEADER_SEARCH_LINES):
        for name in headers:
            with suppress(InputError):
                if any(isinstance(each, bytes) or IMAGE_NAME.search(each) for each in cells.images(row.get(name))):
                    return name
    return None


def _check(table: Table, columns: Columns, dataset: Dataset) -> None:
    if not columns["image"] and "{" not in (dataset.images or ""):
        taken = {*ADDED, *(name for names in columns.used.values() for name in names)}
        free = [name for name in columns.headers if name not in taken]
        if not (meant := _showing_images(table, free)):
            raise InputError(
                f"{table.name} has no `image` column, and no other seems to hold images or their paths"
                f"{' (it has ' + ', '.join(free) + ')' if free else ''}. Add one with the path of each row's image, "
                "or say in `images:` how a path is made, as in `images: photos/{id}.jpg`"
            )
        raise InputError(
            f"{table.name} has no `image` column; the nearest is '{meant}', of {', '.join(free)}. "
            f"Name the right one in the config, as `{columns_line({'image': meant})}`"
        )
    # Other columns are ignored, so a misspelt one would quietly change the task or lose the truth.
    used = columns.used
    unused = [name for name in columns.headers if name.isalpha() and not any(name in each for each in used.values())]
    for role in ("question", "choices", "answer", "caption", "split"):
        alike = [name for name in unused if name[0] == role[0]]
        if role not in used and role not in dataset.columns and (close := get_close_matches(role, alike, 1, 0.8)):
            raise InputError(
                f"{table.name}: the column '{close[0]}' looks like a misspelling of `{role}`. If it is, add "
                f"`{columns_line({role: close[0]})}` to the config, and otherwise `{columns_line({role: None})}`"
            )
    unanswered = "question" in used and "answer" not in used and "answer" not in dataset.columns
    is_a_question_file = dataset.task != "caption" and LOGGED not in columns.headers
    if unanswered and is_a_question_file and (unclear := _present(AMBIGUOUS_ANSWERS, unused)):
        raise InputError(
            f"{table.name}: the column '{unclear[0]}' could be the truth or a model's reply. If it is the truth, add "
            f"`{columns_line({'answer': unclear[0]})}` to the config, and otherwise `{columns_line({'answer': None})}`"
        )
