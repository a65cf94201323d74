"""Parses each row of a user's table into a record with its images, and notes how the table was interpreted."""

import json
import re
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from sys import intern

from visual_depth.config.entries import Dataset
from visual_depth.data import cells, chat_body, chats
from visual_depth.data.columns import ADDED, Columns, image_columns
from visual_depth.data.image_refs import ImageRef, find_image, image_file
from visual_depth.data.logs import REPLY_COLUMN, Logged
from visual_depth.data.options import checked_options, without_letters
from visual_depth.data.origins import local_path
from visual_depth.data.pages import VIDEO_NAME
from visual_depth.data.prompts import marked_images, with_marks_numbered, without_placeholders
from visual_depth.data.records import Record, TableRow
from visual_depth.data.rows import Table, column_name
from visual_depth.errors import InputError, nearest
from visual_depth.names import Role

# {image_id}, or {image_id:012} for a number that is padded with zeros.
FIELD = re.compile(r"\{([^{}:]+)(?::0?(\d{1,2})d?)?\}")
TRAINING_SPLIT = re.compile(r"train(?:ing|set|val)?(?![a-z]).*", re.DOTALL)
VIDEO_COLUMN = re.compile(r"videos?(?:_?(?:path|file|name|url)s?)?")
# A request is split here, so that rows share one copy of each message and list of tools that they have in common.
BEFORE_A_MESSAGE = re.compile(r'(?=\{"role": )')
LETTER = re.compile(r"[^\W\d_]")
# What pandas writes for an empty cell.
NAN = "nan"
AS_TRUTH = "so the guarantee is measured against that model, and not against the truth"
AS_NO_TRUTH = "and no truth: the guarantee is measured against base's own reply"


class TableImages:
    def __init__(self, table: Table, columns: Columns, dataset: Dataset) -> None:
        self._table = table
        self._stated = columns["image"] if "image" in dataset.columns else None
        self._taken = {name for role, names in columns.used.items() if role != "image" for name in names}
        self._by_index: dict[str, tuple[ImageRef, ...]] | None = None
        self.fields = [column_name(name) for name, _ in FIELD.findall(dataset.images or "")]
        """The columns that the config's pattern is filled from."""
        self._pattern = dataset.images if self.fields else None
        self._folder = _folder(dataset.images) if dataset.images and not self.fields else None
        for name in self.fields:
            if columns.headers and name not in columns.headers:
                meant = nearest(name, columns.headers)
                raise InputError(f"images: {table.name} has no column '{name}'; the nearest is '{meant}'")

    def of(self, row: TableRow) -> tuple[ImageRef, ...]:
        if not self._pattern:
            columns = self._stated or image_columns([name for name in row.cells if name not in self._taken])
            return row.images(*columns, named=lambda name: self._named(row, name))

        def filled(field: re.Match[str]) -> str:
            return cells.text(row.required(column_name(field[1]))).zfill(int(field[2] or 0))

        return (image_file(Path.cwd(), FIELD.sub(filled, self._pattern)),)

    def _named(self, row: TableRow, name: str) -> tuple[ImageRef, ...]:
        folder = self._folder or row.folder
        if image := find_image(folder, name):
            return (image,)
        if "index" in row.cells and (shared := self._embedded_at(name)):
            return shared
        try:
            return tuple(image_file(folder, part.strip()) for part in re.split(r"[;|\n]", name) if part.strip())
        except InputError as error:
            if self._folder or "://" in name or VIDEO_NAME.search(name):
                raise
            raise InputError(f"{error}; `images:` in the config names another folder") from None

    def _embedded_at(self, index: str) -> tuple[ImageRef, ...]:
        """Returns the images of the row with this `index`, which is how VLMEvalKit refers to a repeated image."""
        if self._by_index is None:
            self._by_index = {}
            for number, fields in self._table.rows():
                if isinstance(fields, dict):
                    row = TableRow(self._table, number, number, fields)
                    with suppress(InputError):  # reported when that row's turn comes
                        self._by_index[row.text("index")] = row.images("image", named=lambda _: ())
        return self._by_index.get(index, ())


def _folder(given: str) -> Path:
    try:
        folder = local_path(given)
    except InputError as error:
        raise InputError(f"images: {error}; as for `source`, a relative path starts at the working folder") from None
    if not folder.is_dir():
        raise InputError(f"images: {folder} is not a folder")
    return folder


class TableParser:
    def __init__(self, columns: Columns, images: TableImages, dataset: Dataset) -> None:
        self.training_ids: set[str] = set()
        self.notes: Counter[str] = Counter()
        """Each interpretation that the headers do not show, with the number of rows that it applied to."""
        self.used = {role: list(names) for role, names in columns.used.items()} | (
            {"image": images.fields} if images.fields else {}
        )
        known = {*ADDED, *(name for names in self.used.values() for name in names)}
        self.ignored = [name for name in columns.headers if name not in known]
        self.ignored_texts: dict[str, str] = {}
        """The ignored columns that hold words, each with an example."""
        self.further_captions: dict[str, list[str]] = {}
        self._ids: dict[str, int] = {}
        self._columns = columns
        self._images = images
        self._captioned: dict[tuple, str] | None = {} if dataset.task in (None, "caption") else None
        self._max_new_tokens = dataset.max_new_tokens

    def record(self, row: TableRow) -> Record | None:
        """Returns a row's record, or None if the row is empty or only adds captions to an earlier one.

        Where there are options, `answers` is still as the file gives it.
        """
        if all(cell is None or cell == "" for cell in row.cells.values()):
            return None
        self._note_the_rest(row)
        images = self._images.of(row)[: row.cells.get(chats.SHOWN)]
        if (hint := self._text(row, "hint")) == NAN:
            hint = ""
            self.notes["the hint `nan` is read as empty"] += 1
        answers, captions = self._texts(row, "answer"), self._texts(row, "caption")
        texts = [hint, self._text(row, "question"), *self._choices(row, answers)]
        logged: Logged | None = row.cells.get(chats.LOGGED)
        has_video = any(cell and VIDEO_COLUMN.fullmatch(name) for name, cell in row.cells.items())
        if (has_video and not images) or ("<video>" in texts[1] and (has_video or not logged)):
            raise InputError(chats.VIDEO)
        if not images and not logged and marked_images(texts[1]):
            raise InputError("it has a place for an image, but the row names none; list them as `images`")
        marked = 0 if logged else len(images)  # A request's text stays as it was sent.
        hint, asked, *options = with_marks_numbered(texts, marked)
        question = "\n".join(filter(None, (without_placeholders(text, marked) for text in (hint, asked))))
        if not (images or question or logged):
            raise InputError("it has neither an image nor a question")
        # An option that is nothing but a mark must still name its image.
        several = max(len(images), 2) if images else 0
        choices = tuple(without_placeholders(option, several) or option for option in options)
        if choices and len(answers) > 1:
            raise InputError(f"a question with options takes one answer, not {len(answers)}")
        subset, training = self._text(row, "subset"), self._is_training(row)

        if self._captioned is not None and not (question or logged) and not choices and (captions or answers):
            if first := self._captioned.get(key := (images, training, subset)):
                self.further_captions.setdefault(first, []).extend(captions or answers)
                self.notes["a caption joins those of an earlier row on its image"] += 1
                return None
            name = self._captioned[key] = self._new_id(row)
        else:
            name = self._new_id(row)
        if training:
            self.training_ids.add(name)
        record = Record(name, row.where, images, question, choices, answers, captions, subset)
        if not logged:
            return replace(record, system=row.cells.get(chats.SYSTEM) or None)
        body = chat_body.limited(logged.placing(len(images)), self._max_new_tokens)
        chat = tuple((role, tuple(part and intern(part) for part in parts)) for role, parts in chat_body.chat_of(body))
        return replace(
            record,
            question=intern(question),
            system=intern(chat_body.system_of(body)) or None,
            messages=chat,
            max_new_tokens=chat_body.limit_of(logged.body),
            request=tuple(map(intern, BEFORE_A_MESSAGE.split(json.dumps(body, ensure_ascii=False, default=str)))),
            logged_reply=row.text(REPLY_COLUMN),
        )

    def _new_id(self, row: TableRow) -> str:
        """Returns a unique id. Many files name a row after its image, so repeats are numbered: 7, 7#2, 7#3."""
        name = given = self._text(row, "id") or f"row-{row.position}"
        while name in self._ids:
            self._ids[given] += 1
            name = f"{given}#{self._ids[given]}"
        self._ids[name] = 1
        return name

    def _note_the_rest(self, row: TableRow) -> None:
        for name in self.ignored:
            cell = row.cells.get(name)
            if (
                name not in self.ignored_texts
                and isinstance(cell, str | list | dict)
                and LETTER.search(str(cell)[:200])
            ):
                self.ignored_texts[name] = str(cell)[:200]
        if logged := row.cells.get(chats.LOGGED):
            self._note_a_request(row, logged)
        if exchanges := row.cells.get(chats.EXCHANGES):
            self.notes["the question and the answer are a chat's turns"] += 1
            if exchanges > 1:
                self.notes["the chat goes on, and only its first exchange is asked"] += 1

    def _note_a_request(self, row: TableRow, logged: Logged) -> None:
        self.notes["a request is sent as it was logged, with all its turns and fields"] += 1
        for name in sorted(logged.body.keys() - {"messages", "model"}) if logged.is_translated else ():
            self.notes[f"a request is translated into OpenAI's chat API, with the field `{name}`"] += 1
        if row.text(REPLY_COLUMN):
            is_truth = REPLY_COLUMN in self._columns["answer"]
            self.notes[f"a logged reply is a model's, {AS_TRUTH if is_truth else AS_NO_TRUTH}"] += 1
        elif isinstance(row.cells.get("answer"), list) and "answer" in self._columns["answer"]:
            self.notes["a chat's last reply is its truth; if a model wrote it, say `columns: {answer: null}`"] += 1

    def _text(self, row: TableRow, role: Role) -> str:
        if role in self._columns.joined:
            return "\n".join(filter(None, map(row.text, self._columns[role])))
        return row.text(*self._columns[role])

    def _texts(self, row: TableRow, role: Role) -> tuple[str, ...]:
        if role in self._columns.joined:
            return tuple(text for name in self._columns[role] for text in cells.texts(row.cells.get(name)))
        return cells.texts(cells.first_filled(row.cells, *self._columns[role]))

    def _is_training(self, row: TableRow) -> bool:
        split = self._text(row, "split").lower()
        if (training := bool(TRAINING_SPLIT.fullmatch(split))) and split not in ("train", "training"):
            self.notes[f"the split {split!r} is for training"] += 1
        return training

    def _choices(self, row: TableRow, answers: tuple[str, ...]) -> tuple[str, ...]:
        cell, gaps = cells.first_filled(row.cells, *self._columns["choices"]), True
        if isinstance(cell, dict):  # {"A": "cat", "B": "dog"}
            cell = [cell[letter] for letter in sorted(cell)]
        if cell is None:
            options = [row.text(*names) for names in self._columns.options]
        else:
            options = [cells.text(item) for item in cells.items(cell)]
            if isinstance(cell, str) and len(options) == 1:
                separator = next((mark for mark in "|\n;" if mark in cell.strip()), "|")
                # Two separators in a row are likelier a typo than a gap.
                options, gaps = [option.strip() for option in options[0].split(separator)], False
        filled = sum(map(bool, options))
        while options and (not options[-1] or (options[-1] == NAN and NAN not in answers)):
            options.pop()
        if sum(map(bool, options)) < filled:
            self.notes["a last option `nan` is read as empty"] += 1
        return checked_options(without_letters(options), gaps=gaps) if options else ()
