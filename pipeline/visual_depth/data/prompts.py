"""How a sample is put to the model."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from visual_depth.data.sample import Sample
from visual_depth.names import SECTIONS, Form
from visual_depth.requests import Greedy, Letter, Strategy, Turn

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
    # It shows no empty pair of tags, which a small model would copy.
    "chain": (
        "Answer in four parts, and close each with its end tag. After <SUMMARY>, say how you will solve the problem. "
        "After <CAPTION>, describe the image. After <REASONING>, reason step by step. "
        "After <CONCLUSION>, give the letter of the right option."
    ),
}
# Without such a start, a model's next token is seldom a letter at all.
REPLY_STARTS: dict[Form, str] = {"letter": "Answer:"}
CONCLUSION_TOKENS = 8
NEW_TOKENS = {"caption": 32, "short": 16, "open": 128, "choice": 32}


@dataclass(frozen=True)
class Wording:
    """A dataset's own words for the model, as the keys of the config name them."""

    prompt: str | None = None
    template: str | None = None
    system: str | None = None

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self:
        return cls(*map(settings.get, ("prompt", "template", "system")))

    def text(self, sample: Sample, form: Form) -> str:
        return prompt_for(sample, form, self.prompt, self.template)

    def turn(self, sample: Sample, form: Form, name: str = "") -> Turn:
        """For the study, the training of adapters and an export alike."""
        return Turn(sample.images, self.text(sample, form), REPLY_STARTS.get(form, ""), self.system, name=name)


def likeliest(sample: Sample, form: Form, max_new_tokens: int) -> Strategy:
    return Letter(sample.letters) if form == "letter" else Greedy(max_new_tokens)


def forms_of(sample: Sample, task: str) -> tuple[Form, ...]:
    """Among questions with options, one that has none is asked for a short answer."""
    return FORMS["short" if task == "choice" and not sample.choices else task]


def prompt_for(sample: Sample, form: Form, own_prompt: str | None, template: str | None = None) -> str:
    """`own_prompt` replaces the instruction, except in a choice form, whose instruction scoring relies on.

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
    """Each section's forced opening, its closing tag and its token budget."""
    *prose, conclusion = (name.upper() for name in SECTIONS)
    return [
        *((f" <{tag}>", f"</{tag}>", section_tokens) for tag in prose),
        (f" <{conclusion}> {REPLY_STARTS['letter']}", f"</{conclusion}>", CONCLUSION_TOKENS),
    ]


def written_form(task: str, sample: Sample | None = None) -> Form:
    """The task's form in which the model writes its reply out: the one to train on and to sample."""
    return (forms_of(sample, task) if sample else FORMS[task])[-1]


_MARK = r"<\|?image(?:[ _]?(\d+))?\|?>"
_AT_AN_END = re.compile(rf"\A(?:{_MARK}\s*)+|(?:{_MARK}\s*){{1,64}}\Z")
_ANYWHERE = re.compile(rf"{_MARK}([ \n]?)")


def without_placeholders(text: str, images: int) -> str:
    """The model sees the images before the text. Where a sentence needs a numbered one, it reads "image 2"."""
    if not images or "<" not in text:
        return text
    if images == 1:
        text = _AT_AN_END.sub("", text)
    return _ANYWHERE.sub(lambda mark: f"image {mark[1]}{mark[2]}" if mark[1] else _gap(mark), text).strip()


def _gap(mark: re.Match[str]) -> str:
    """Keeps the words on either side apart, by one space or line break."""
    before = mark.string[mark.start() - 1 : mark.start()]
    return "" if before.isspace() else mark[2] or " "
