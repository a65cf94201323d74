"""Builds the prompt that the model gets for a sample."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import count
from typing import Any, Self

from visual_depth.data.chat_body import reworded
from visual_depth.data.sample import Sample
from visual_depth.errors import InputError
from visual_depth.names import SECTIONS, Form, Wanted
from visual_depth.requests import LETTER_TOKENS, Greedy, Letter, Strategy, Turn

FORMS: dict[str, tuple[Form, ...]] = {
    "caption": ("caption",),
    "short": ("short",),
    "open": ("open",),
    "choice": ("letter", "index_answer"),
    "benchmark": ("benchmark",),
}
INSTRUCTIONS: dict[Form, str] = {
    "caption": "Describe the image in one line.",
    "short": "Answer with a single word or number.",
    "open": "",
    "benchmark": "",
    "letter": "Answer with the letter.",
    "index_answer": "Answer with the option's letter in brackets, followed by its text.",
    # This instruction shows no empty pair of tags, which a small model would copy.
    "chain": (
        "Answer in four parts, and close each with its end tag. After <SUMMARY>, say how you will solve the problem. "
        "After <CAPTION>, describe the image. After <REASONING>, reason step by step. "
        "After <CONCLUSION>, give the letter of the right option."
    ),
}
# Without such a start, a model's next token is seldom a letter at all.
REPLY_STARTS: dict[Form, str] = {"letter": "Answer:"}
AS_ASKED = "{question}"
CONCLUSION_TOKENS = 8
# A local model's limit for a logged request that names none.
UNLIMITED_TOKENS = 512
PAGE_TOKENS = 2048
ASKS_FOR: dict[Wanted, re.Pattern[str]] = {
    "coordinates": re.compile(
        r"\b(?:locate|bounding.box\w*|bbox\w*|coordinates|point (?:to|at)|click)\b|坐标|框出", re.IGNORECASE
    ),
    "transcript": re.compile(
        r"\btranscri[bp]|\bocr\b|\b(?:to|as|into) (?:markdown|latex|html|plain text)\b"
        r"|\b(?:extract|read|copy|output|return|write out) (?:all (?:of )?(?:the )?|the (?:full |whole )?)text\b",
        re.IGNORECASE,
    ),
}
NEW_TOKENS = {"caption": 128, "short": 64, "open": 128, "choice": 32}


@dataclass(frozen=True)
class Wording:
    """A dataset's own prompt, template and system prompt, named as the config's keys are."""

    prompt: str | None = None
    template: str | None = None
    system: str | None = None

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self:
        return cls(*map(settings.get, ("prompt", "template", "system")))

    def text(self, sample: Sample, form: Form) -> str:
        return prompt_for(sample, form, self.prompt, self.template)

    def turn(self, sample: Sample, form: Form, name: str = "") -> Turn:
        """Returns the model's input for a sample. Studies, the training of adapters and exports all use this."""
        text, messages = self.text(sample, form), sample.messages
        is_reworded = bool(messages) and text != sample.question
        if is_reworded:  # Options, or the config's own words, go into the last message.
            *earlier, (role, parts) = messages
            messages = (*earlier, (role, (*(part for part in parts if part is None), text)))
        system = self.system or sample.system
        request = sample.request and reworded(sample.request, system, text if is_reworded else None)
        return Turn(sample.images, text, REPLY_STARTS.get(form, ""), system, (), name, messages, request)


@lru_cache(16)  # Each setting asks the same.
def asks_for(prompt: str) -> Wanted | None:
    """Returns the kind of reply that a prompt's words ask for, if it is one that has a metric of its own."""
    return next((kind for kind, words in ASKS_FOR.items() if words.search(prompt)), None)


def likeliest(sample: Sample, form: Form, max_new_tokens: int) -> Strategy:
    longest = sample.longest_reply(max_new_tokens)
    return Letter(sample.letters, max(LETTER_TOKENS, longest)) if form == "letter" else Greedy(longest)


def forms_of(sample: Sample, task: str) -> tuple[Form, ...]:
    """Returns the forms in which a sample is asked. In a choice task, one without options gets the short form."""
    return FORMS["short" if task == "choice" and not sample.choices else task]


def prompt_for(sample: Sample, form: Form, own_prompt: str | None, template: str | None = None) -> str:
    """Returns the text of a sample's prompt in this form.

    `own_prompt` replaces the instruction, except in a choice form, whose instruction scoring relies on.
    `template` replaces the whole prompt, except a chain's, which must ask for its sections.
    """
    label = "({}) {}" if form == "index_answer" and not template else "{}. {}"
    options = "\n".join(map(label.format, sample.letters, filter(None, sample.choices)))
    if template and form != "chain":
        fields = {"{question}": sample.question, "{options}": options}
        return re.sub(r"\{question\}|\{options\}", lambda field: fields[field[0]], template).strip()
    if options:
        lines = [sample.question, "Choices:", options, own_prompt or "", INSTRUCTIONS[form]]
    else:
        lines = [sample.question, own_prompt or INSTRUCTIONS[form]]
    return "\n".join(filter(None, lines))


def chain_sections(section_tokens: int) -> list[tuple[str, str, int]]:
    """Returns the forced opening, the closing tag and the token budget of each section of a reasoning chain."""
    *prose, conclusion = (name.upper() for name in SECTIONS)
    return [
        *((f" <{tag}>", f"</{tag}>", section_tokens) for tag in prose),
        (f" <{conclusion}> {REPLY_STARTS['letter']}", f"</{conclusion}>", CONCLUSION_TOKENS),
    ]


def written_form(task: str, sample: Sample | None = None) -> Form:
    """Returns the task's form in which the model writes its reply out: the one to train on and to sample."""
    return (forms_of(sample, task) if sample else FORMS[task])[-1]


IMAGE_MARK = re.compile(r"<\|?image(?:[ _]?(\d{1,3}))?\|?>")
_RUN_OF_MARKS = re.compile(rf"(?P<marks>{IMAGE_MARK.pattern}(?:\s*{IMAGE_MARK.pattern})*)(?P<space>[ \n]?)")
_NEEDS_A_NOUN = re.compile(r"\b(?:in|of|on|at|from|to|with|about|as|than|between|does|describe) \Z", re.IGNORECASE)


def marked_images(text: str) -> int:
    """Returns how many images a text needs for each of its <image> marks to have one. Some files number them from 0."""
    marks = IMAGE_MARK.findall(text)
    numbers = [int(mark) for mark in marks if mark]
    return max(marks.count(""), max(numbers, default=0) + (0 in numbers))


def with_marks_numbered(texts: list[str], images: int) -> list[str]:
    """Numbers the bare <image> marks in order, through all of a sample's texts. A lone one stands for all images."""
    bare = sum(IMAGE_MARK.findall(text).count("") for text in texts)
    if not images or bare < 2:
        return texts
    if bare != images:
        raise InputError(
            f"its text has {bare} marks <image> for {images} image{'s' * (images > 1)}; "
            "give each mark an image, or number the marks, as in <image 1>"
        )
    numbers = count(1)
    return [IMAGE_MARK.sub(lambda mark: mark[0] if mark[1] else f"<image {next(numbers)}>", text) for text in texts]


def without_placeholders(text: str, images: int) -> str:
    """Removes the <image> marks that only place an image, and writes the others out as "image 2".

    The model always sees the images before the text.
    """
    if not images or not IMAGE_MARK.search(text):
        return text
    if IMAGE_MARK.findall(text).count("") == images:
        (text,) = with_marks_numbered([text], images)
    return _RUN_OF_MARKS.sub(lambda run: _in_words(run, images), text).strip()


def _in_words(run: re.Match[str], images: int) -> str:
    numbers, before, after = IMAGE_MARK.findall(run["marks"]), run.string[: run.start()], run.string[run.end() :]
    in_order = numbers in ([str(first + n) for n in range(images)] for first in (0, 1))
    only_places = not any(numbers) or (in_order and (images > 1 or not before or not after))
    if only_places and not _NEEDS_A_NOUN.search(before[-20:]):
        return "" if before[-1:].isspace() else run["space"] or " "
    words = ", ".join(f"image {number}" if number else "the image" + "s" * (images > 1) for number in numbers)
    return " " * before[-1:].isalnum() + words + (run["space"] or " " * after[:1].isalnum())
