"""Parses a model's replies."""

import math
import re
from collections.abc import Sequence
from string import ascii_uppercase

import regex

TAG = re.compile(r"</?\s*[A-Za-z][\w ]*>")
# Full-width letters and marks, as Chinese and Japanese write them, and their ASCII.
NARROW = {code + 0xFEE0: code for code in range(0x21, 0x7F)} | str.maketrans("。、【】", ".,[]")
_LEAD_IN = r"(?i:(?:the )?(?:correct |right )?(?:answer|option)(?: is)?\s*:?\s*|选项|選項)?"
# A letter counts only in brackets, before punctuation or alone: "A dog", "Based on" and "e.g." name no option.
_OPTION = re.compile(
    rf"[\s*]*{_LEAD_IN}[\s*]*"
    r"(?:[(\[]([A-Za-z])[)\]][.:]?|([A-Z]|[a-z](?!\.[a-z]|,))\**(?:[.:),]|\s*\n|\s*$))(.*)",
    re.DOTALL,
)
_ANSWER_IS = (
    r"(?i:\b(?:answer|(?:correct|right|best) (?:option|choice))\b[\s*]{0,4}(?:is\b[\s*]{0,4}:?|:)"
    r"[\s*]{0,4}(?:option |choice )?)"
    r"|(?:(?:答案|正确的?选项|正確的?選項)[应應]?[该該]?[是为為:]|(?<!不)(?<!不[能应應])[选選][择擇]?|(?:答え|正解)[は:]|정답[은:])"
    r":?[\s*]{0,4}(?:选项|選項)?"
    r"|\\boxed\{"
)
# After "the answer is", a word may follow a capital too, unless that could be an article or a pronoun.
_STATED = re.compile(
    rf"(?:{_ANSWER_IS})(?:[(\[]([A-Za-z])[)\]]|"
    r"((?![AI] (?!because|since|as\b|which\b)[A-Za-z\d])[A-Z]|[a-z](?=\**(?:[.,)]|\s*$| because| since)))"
    r"(?![A-Za-z\u00c0-\u024f\d_'-]|\.[A-Za-z\d]))"
    r"(?!(?:,? (?:or|and) | ?[或和] ?)[(\[]?(?:[A-Z](?![A-Za-z])|[b-z]\b)|/)\**[.:),]?"
)
_THINKING = re.compile(r"<think(?:ing)?>|◁think▷|\[THINK\]")
# A chat template may open the thought itself, so that only its end is in the reply.
_THOUGHT = re.compile(r".*(?:</think(?:ing)?>|◁/think▷|\[/THINK\])\s*", re.DOTALL)
_MARKED_ANSWER = re.compile(
    r"(?:<answer>|<\|begin_of_box\|>)(?!.*<\|begin_of_box)(.*?)(?:</answer>|<\|end_of_box\|>|\Z)", re.DOTALL
)
# lmms-eval gives this stop to every task that names none, and its own models pass over it.
DEFAULT_STOP = "\n\n"
RELAXED_TOLERANCE = 0.05
LOOP_WORDS = 12


def normalised(text: str) -> str:
    return " ".join(text.translate(NARROW).casefold().split()).rstrip(".,;:!? ")


def final_answer(text: str) -> str | None:
    """Returns a reply's answer without its thinking, or None if the reply ends while thinking."""
    said = text.removeprefix(_thought(text))
    if _THINKING.search(said):
        return None
    return marked[-1].strip() if (marked := _MARKED_ANSWER.findall(said)) else said


def stopped(text: str, until: str | Sequence[str] | None) -> str:
    """Returns the text up to the first of a task's stop strings that is not inside the model's thinking."""
    thought = _thought(text)
    said = text.removeprefix(thought)
    for stop in [until] if isinstance(until, str) else until or ():
        if stop and stop != DEFAULT_STOP:
            said = said.partition(stop)[0]
    return thought + said


def _thought(text: str) -> str:
    return match[0] if (match := _THOUGHT.match(text)) else ""


def parse_option(text: str, options: int) -> tuple[str, str] | None:
    """Returns the chosen option's letter and the normalised text after it, or None if no option is named.

    The letter is the one that `text` starts with, or else the last that it states as its answer.
    """
    text = (final_answer(text) or "").translate(NARROW)
    if match := _OPTION.match(text):
        letter, rest = match[1] or match[2], match[3]
    elif stated := list(_STATED.finditer(text)):
        letter, rest = stated[-1][1] or stated[-1][2], text[stated[-1].end() :]
    else:
        return None
    return (letter.upper(), normalised(rest)) if letter.upper() in ascii_uppercase[:options] else None


def relaxed_match(text: str, truth: str) -> bool:
    """Says whether a reply is right by ChartQA's rule: a number may be 5% off, and anything else must match."""
    given, expected = _number(text), _number(truth)
    if given is None or expected is None:
        return normalised(text) == normalised(truth)
    return abs(given - expected) <= RELAXED_TOLERANCE * abs(expected) * (1 + 1e-9)


def _number(text: str) -> float | None:
    # ChartQA's labels give percentages without the sign.
    digits = re.sub(r"(?<=\d),(?=\d{3}\b)", "", normalised(text)).removeprefix("$").removesuffix("%")
    try:
        number = float(digits)
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def is_degenerate(text: str) -> bool:
    """Says whether a reply is empty or a loop: long, with under half of its three-word runs distinct."""
    words = re.findall(r"\w+|\S", text.casefold())
    runs = list(zip(words, words[1:], words[2:], strict=False))
    return not words or (len(words) >= LOOP_WORDS and len(set(runs)) < len(runs) / 2)


def before_any_tag(text: str) -> str:
    return TAG.split(text, maxsplit=1)[0].strip()


def section_of(chain: str, name: str) -> str:
    """Returns what follows a section's opening tag in a freely written chain, or "" if there is no such tag."""
    _, *rest = re.split(rf"<\s*{name}\s*>", chain, maxsplit=1, flags=re.IGNORECASE)
    return before_any_tag(rest[0]) if rest else ""


_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}\u30fc]\p{M}*"
# Scripts such as Devanagari write vowels as marks.
_WORD = r"[\p{L}\p{N}][\p{L}\p{M}\p{N}]*"


def spaced(text: str) -> str:
    return regex.sub(_UNSPACED, r" \g<0> ", text)


def words(text: str) -> list[str]:
    return regex.findall(_WORD, spaced(text.lower()))


def caption_words(text: str) -> list[str]:
    """Tokenizes much as COCO does, keeping "well-lit" and "2.5" whole, and splitting "dog's" and "isn't" in two."""
    parted = regex.sub(r"(?:n't|'(?:s|re|ve|ll|d|m))\b", r" \g<0>", spaced(text.lower()))
    return regex.findall(rf"n't\b|'(?:s|re|ve|ll|d|m)\b|{_WORD}(?:(?:[-/]|(?<=\d)[.,:](?=\d)){_WORD})*", parted)
