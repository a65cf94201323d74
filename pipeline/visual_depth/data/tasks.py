"""Adapts a source's records to the task that a study asks of them."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from statistics import median
from string import ascii_uppercase

from visual_depth.config.entries import Dataset
from visual_depth.data.pages import MAX_IMAGES
from visual_depth.data.prompts import AS_ASKED, NEW_TOKENS, PAGE_TOKENS, UNLIMITED_TOKENS, Wording, asks_for
from visual_depth.data.records import Record
from visual_depth.data.sample import Sample
from visual_depth.errors import InputError
from visual_depth.names import Task

SHORT_ANSWER_WORDS, LONG_ANSWER_WORDS = 3, 8
MOST_OF_ANOTHER_KIND = 0.2
MAX_PROMPT_CHARACTERS = 50_000
JSON_START = re.compile(r'```json|\[?\s*\{\s*"')


def implied_task(records: Sequence[Record | Sample]) -> Task:
    if any(record.doc for record in records):
        return "benchmark"
    if any(record.choices for record in records):
        return "choice"
    if not any(record.question or record.messages for record in records):
        return "caption"
    lengths = _answer_lengths(records)
    return "open" if lengths and median(lengths) >= LONG_ANSWER_WORDS else "short"


def check_one_kind_of_answer(records: Sequence[Record | Sample]) -> None:
    """Raises InputError if many answers are short and many are long.

    No metric suits both: a long answer never matches, and two different numbers are similar.
    """
    lengths = _answer_lengths(records, logged_too=False)
    short, long = (
        sum(0 < each <= SHORT_ANSWER_WORDS for each in lengths),
        sum(each >= LONG_ANSWER_WORDS for each in lengths),
    )
    if min(short, long) > max(1, MOST_OF_ANOTHER_KIND * len(lengths)):
        raise InputError(
            f"{short:,} of its answers are a few words and {long:,} are sentences, which no one metric suits. "
            "Make a dataset of each kind, or say `task: short` to match them all or `task: open` to compare meanings"
        )


def word_count(text: str) -> int:
    """Counts a text's words. In a script without spaces, two letters count as one."""
    return max(len(text.split()), sum(unicodedata.east_asian_width(letter) == "W" for letter in text) // 2)


def _answer_lengths(records: Sequence[Record | Sample], logged_too: bool = True) -> list[int]:
    """Returns the words in each record's shortest answer. Structured text counts as 0, as only a match can score it."""

    def words(text: str) -> int:
        return 0 if text.startswith(("{", "[", "```")) else word_count(text)

    given = (
        each.truth if isinstance(each, Sample) else each.answers or [each.logged_reply] * logged_too for each in records
    )
    return [min(map(words, answers)) for answers in given if any(answers)]


def defaults_for(records: Sequence[Record | Sample], task: str, prompt: str | None = None) -> tuple[int, str | None]:
    """Returns the defaults for `max_new_tokens` and `template`, given any `prompt` that the config has.

    Nothing is added to a logged request, or to a question that wants JSON, coordinates or a transcript.
    """
    is_answered, kinds = task in ("short", "open"), Counter(_wanted(each, prompt or "") for each in records)
    usual = next((kind for kind, count in kinds.items() if task != "choice" and 2 * count > len(records)), None)
    own = PAGE_TOKENS if usual == "transcript" else UNLIMITED_TOKENS if usual and is_answered else NEW_TOKENS[task]
    limits = (each.max_new_tokens or max(own, UNLIMITED_TOKENS * bool(each.messages)) for each in records)
    is_whole = is_answered and any(each.messages or (usual and each.question) for each in records)
    return max(limits, default=own), AS_ASKED if is_whole else None


def _wanted(record: Record | Sample, prompt: str) -> str | None:
    """Returns the kind of reply that takes more room than an answer or a caption, if a record wants one."""
    asked, answers = f"{record.question}\n{prompt}", record.truth if isinstance(record, Sample) else record.answers
    if not answers:
        return "JSON" if re.search(r"\bjson\b", asked, re.IGNORECASE) else asks_for(asked)
    if JSON_START.match(answers[0]):
        return "JSON"
    if (kind := asks_for(asked)) == "coordinates":
        return kind if re.search(r"\d,\s*\d", answers[0]) else None
    return kind if word_count(answers[0]) >= LONG_ANSWER_WORDS else None


def has_json_truths(records: Sequence[Record]) -> bool:
    truths = [record.answers[0] for record in records if record.answers]
    return 2 * sum(bool(JSON_START.match(truth)) for truth in truths) > len(truths)


def task_of(dataset: Dataset, records: Sequence[Record]) -> Task:
    """Returns the task for a source's records. Labels with no question are captions only if nothing says otherwise."""
    if (implied := implied_task(records)) == "caption" and not dataset.task and has_json_truths(records):
        if not dataset.own_question:
            raise InputError(
                "its truths are JSON, and no question asks for them. Give the dataset a `prompt` that does, or have "
                "`init --fields` write one"
            )
        dataset = dataset.model_copy(update={"task": "short"})
    return settled_task(dataset, implied)


def settled_task(dataset: Dataset, implied: Task) -> Task:
    """Returns the config's task, or else the source's own. It raises InputError if the source cannot serve it."""
    if dataset.task == "choice" and implied != "choice":
        raise InputError("task 'choice' needs options (a `choices` column, or A, B, ...); the source has none")
    if dataset.task in ("short", "open") and implied == "caption" and not dataset.own_question:
        raise InputError(f"the source has no questions, so task '{dataset.task}' needs a `prompt` to ask of each image")
    task = dataset.task or implied
    filled = {"{question}": task != "caption" and implied != "caption", "{options}": task == "choice"}
    for field, is_filled in filled.items() if dataset.template else ():
        if is_filled != (field in (dataset.template or "")):
            cause = "lacks {}, so the model would not see it" if is_filled else "has {}, but there is none to fill in"
            raise InputError(f"for task '{task}' on this source, `template` {cause.format(field)}")
    return task


def posed(records: list[Record], task: Task) -> list[Record]:
    """Returns the records with only what the task shows, and with its truth in `answers`.

    The caption task leaves out rows with no image.
    """
    return [_for_task(record, task) for record in records if record.images or task != "caption"]


def _for_task(record: Record, task: Task) -> Record:
    if task == "caption":
        asks = record.question or record.choices
        answers = record.captions or (() if asks else record.answers)
        return Record(
            record.id, record.where, record.images, answers=answers, subset=record.subset, system=record.system
        )
    if task in ("short", "open") and record.choices:
        texts = dict.fromkeys(record.choices[ord(letter) - ord("A")] for letter in record.answers)
        return replace(record, choices=(), answers=tuple(texts))
    if task == "open" and not record.question:
        return replace(record, answers=record.answers or record.captions)
    return record


def check_record(record: Record, task: Task, prompt: str | None) -> None:
    if task == "choice" and not record.choices and re.fullmatch(r"\(?[A-F]\)?", "".join(record.answers)):
        raise InputError("it has no options, though its answer is a letter; `task: short` would ignore all options")
    if task != "caption" and not (record.question or record.messages or prompt):
        raise InputError("the question is empty")


def check_question(task: Task, wording: Wording, question: str, options: Sequence[str]) -> None:
    """Raises InputError for input that the task's prompt would leave out, or that it needs and lacks."""
    if options and task != "choice":
        raise InputError(f"the task '{task}' shows no options")
    if options and (isinstance(options, str) or not 2 <= len(options) <= len(ascii_uppercase)):
        raise InputError(f"options are a list of 2 to {len(ascii_uppercase)} texts")
    has_place = "{question}" in wording.template if wording.template else task != "caption"
    if question and not has_place:
        raise InputError("the study's prompt has no place for a question")
    if not question and has_place and (wording.template or not wording.prompt):
        raise InputError(f"the task '{task}' needs a question")


def check_limits(record: Record, images: int, prompt: str | None) -> None:
    if images > MAX_IMAGES:
        raise InputError(f"it has {images} images, and the limit is {MAX_IMAGES}")
    if (length := sum(map(len, (record.question, *record.choices, prompt or "")))) > MAX_PROMPT_CHARACTERS:
        raise InputError(f"its prompt has {length:,} characters, and the limit is {MAX_PROMPT_CHARACTERS:,}")
