"""Reads a user's table of images and questions, in any of the field's usual layouts."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from visual_depth.config.entries import Dataset
from visual_depth.data import tasks
from visual_depth.data.columns import Columns, columns_line, find_columns
from visual_depth.data.fields import with_fields
from visual_depth.data.options import YES_AND_NO, answer_letter, style_of
from visual_depth.data.records import Listing, Part, Reading, Record, good_records
from visual_depth.data.rows import open_table
from visual_depth.data.table_parser import TableImages, TableParser
from visual_depth.data.unfolding import unfolded
from visual_depth.errors import Faults, InputError, quoted

ASKS_WHETHER = re.compile(r"^(?:is|are|was|were|do|does|did|has|have|can)\b", re.IGNORECASE | re.MULTILINE)
# A count, or a question that itself says to answer in the file's words.
ASKS_OTHERWISE = re.compile(
    r"\bhow (?:many|much)\b|^(?:what|which|count)\b|多少|几|幾|\b(?:1 .*0|0 .*1|true\b.*false)\b",
    re.IGNORECASE | re.MULTILINE,
)


def read(path: Path, dataset: Dataset) -> Listing:
    if path.is_dir():
        raise InputError(f"{path} is a folder; format 'table' takes a file, and 'folder' a folder of images")
    stated = [header for headers in dataset.columns.values() for header in headers or ()]
    table = unfolded(open_table(path, [*stated, *dataset.fields]), dataset)
    columns = find_columns(table, dataset)
    parser = TableParser(columns, TableImages(table, columns, dataset), dataset)
    with Faults() as faults:
        records = good_records([table], parser.record, faults)
        records = with_fields(records, dataset, faults, parser.ignored)
        _refuse_to_guess(path, records, parser, dataset)
        task = tasks.task_of(dataset, records) if records else "caption"
        records = list(_with_truths(path, records, columns, parser, dataset, faults))
        if not dataset.task and task in ("short", "open"):
            with faults.at(str(path)):
                tasks.check_one_kind_of_answer(records)
        if task != "caption":
            records = _with_yes_and_no(records, dataset.own_question or "")
        for record in records:
            with faults.at(record.where):
                tasks.check_record(record, task, dataset.own_question)
    if path.suffix.lower() == ".xlsx" and records and not any(record.images for record in records):
        raise InputError(f"{path}: no row names an image; pictures in a sheet are not read, so give their paths")

    notes = [f"{note} ({count:,} time{'s' * (count > 1)})" for note, count in parser.notes.items()]
    if dataset.system is not None:
        records = [replace(record, system=None) for record in records]
    if len(systems := {record.system for record in records}) > 1:
        notes.append("the rows' system prompts differ, and each keeps its own")
    system = systems.pop() if len(systems) == 1 else None
    used = parser.used | ({"answer": list(dataset.fields)} if dataset.fields and "answer" in parser.used else {})
    reading = Reading(used, parser.ignored, notes, system, any(record.request for record in records))
    training = Part([record for record in records if (record.group or record.id) in parser.training_ids], [path])
    evaluation = Part([record for record in records if (record.group or record.id) not in parser.training_ids], [path])
    return Listing(evaluation, lambda: training, reading)


def _refuse_to_guess(path: Path, records: list[Record], parser: TableParser, dataset: Dataset) -> None:
    """Raises InputError if no question was found, though an ignored column may hold the questions.

    The task would otherwise become captioning without the user's knowing.
    """
    if (
        not records
        or ("answer" in parser.used and tasks.has_json_truths(records))
        or not (texts := parser.ignored_texts)
        or any(each.question or each.captions or each.messages for each in records)
    ):
        return
    if dataset.task == "caption" or (dataset.own_question and (dataset.task or "choices" in parser.used)):
        return
    if all(example.startswith(("[{", "[[", "{")) for example in texts.values()):
        raise InputError(
            f"{path} has no question, and `{'`, `'.join(texts)}` would go unread, being nested. Give each question a "
            "row with a `question` and an `answer`, or say `task: caption` to have the images described"
        )
    question = max(texts, key=lambda name: ("?" in texts[name], len(texts[name].split())))
    roles = {"question": question}
    if "answer" not in parser.used and (others := [name for name in texts if name != question]):
        roles["answer"] = others[0]
    given: dict[str, str] = {role: names[0] for role, names in dataset.columns.items() if names and len(names) == 1}
    examples = "".join(f"\n  {name}: {quoted(example[:60])}" for name, example in texts.items())
    raise InputError(
        f"{path} has no question, and these columns of text would go unread:{examples}\n"
        f"Say in the config what they hold, for example\n  {columns_line({**given, **roles})}\n"
        f"or, to have the images described, `task: caption` and perhaps `{columns_line({'caption': question})}`. "
        f"If they are a document's fields, give `init` the option `--fields {' '.join(texts)}`"
    )


def _with_truths(
    path: Path, records: list[Record], columns: Columns, parser: TableParser, dataset: Dataset, faults: Faults
) -> Iterator[Record]:
    """Yields the records with their answers turned into option letters, and with the captions of later rows added."""
    style = dataset.answers_are
    with faults.at(str(path)):
        answered = (("".join(record.answers), record.choices) for record in records if record.choices)
        if not style and dataset.task != "caption":
            style = style_of(answered, numbered=columns.options_are_numbered)
        if style and style.startswith("indexes") and not dataset.answers_are:
            parser.notes[f"the answers can only be {style}"] = sum(bool(record.choices) for record in records)
        for record in records:
            with faults.at(record.where):
                if further := tuple(parser.further_captions.get(record.id, ())):
                    record = replace(record, captions=(record.captions or record.answers) + further)
                if record.choices and dataset.task != "caption":
                    answer = "".join(record.answers)
                    # VLMEvalKit's answers are always letters, even where an option's text is a letter too.
                    lettered = {"index", "a"} <= set(columns.headers) and re.fullmatch("[A-Z]", answer)
                    row_style = dataset.answers_are or ("letters" if lettered else style)
                    record = replace(record, answers=answer_letter(answer, record.choices, row_style))
                yield record


def _with_yes_and_no(records: list[Record], prompt: str) -> list[Record]:
    """Also accepts yes and no, which is what a model says, where the truths are all 1 and 0, or true and false."""
    words = {spelling: word for word, spellings in YES_AND_NO.items() for spelling in spellings}
    answered = (record for record in records if record.answers and not record.choices)
    said = {record.id: words.get(" ".join(record.answers).lower()) for record in answered}
    if None in (kinds := set(said.values())):
        return records

    def worded(record: Record) -> Record:
        asked = f"{record.question}\n{prompt}"
        is_binary = len(kinds) == 2 or ASKS_WHETHER.search(asked)
        if (word := said.get(record.id)) and is_binary and not ASKS_OTHERWISE.search(asked):
            return replace(record, answers=(word, *record.answers))
        return record

    return list(map(worded, records))
