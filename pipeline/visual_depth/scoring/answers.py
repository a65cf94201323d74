"""Reading what a model wrote."""

import math
import re
from string import ascii_uppercase

import regex

TAG = re.compile(r"</?\s*[A-Za-z][\w ]*>")
_LEAD_IN = r"(?i:(?:the )?(?:correct |right )?(?:answer|option)(?: is)?\s*:?\s*)?"
# A letter counts only in brackets, before punctuation or alone: "A dog" and "Based on" name no option.
_OPTION = re.compile(
    rf"[\s*]*{_LEAD_IN}[\s*]*(?:[(\[]([A-Z])[)\]][.:]?|([A-Z])\**(?:[.:),]|\s*\n|\s*$))(.*)", re.DOTALL
)
# After "the answer is", a word may follow the letter too, unless that could be an article or a pronoun.
_STATED = re.compile(
    r"(?i:\b(?:answer|(?:correct|right|best) (?:option|choice))\b[\s*]{0,4}(?:is\b[\s*]{0,4}:?|:)"
    r"[\s*]{0,4}(?:option |choice )?)"
    r"(?:[(\[]([A-Z])[)\]]|(?![AI] (?!because|since|as\b|which\b)\w)([A-Z])(?![\w'-]|\.\w))"
    r"(?!,? (?:or|and) [(\[]?[A-Z]\b|/)\**[.:),]?"
)
RELAXED_TOLERANCE = 0.05
LOOP_WORDS = 12


def normalised(text: str) -> str:
    return " ".join(text.casefold().split()).rstrip(".,;:!?。 ")


def parse_option(text: str, options: int) -> tuple[str, str] | None:
    """The letter that `text` starts with, or else the last that it states as its answer, and the normalised rest."""
    if match := _OPTION.match(text):
        letter, rest = match[1] or match[2], match[3]
    elif stated := list(_STATED.finditer(text)):
        letter, rest = stated[-1][1] or stated[-1][2], text[stated[-1].end() :]
    else:
        return None
    return (letter, normalised(rest)) if letter in ascii_uppercase[:options] else None


def relaxed_match(text: str, truth: str) -> bool:
    """ChartQA's rule: a number may be 5% off, and anything else must match."""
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
    """Empty, or a loop: long, with under half of its three-word runs distinct."""
    words = re.findall(r"\w+|\S", text.casefold())
    runs = list(zip(words, words[1:], words[2:], strict=False))
    return not words or (len(words) >= LOOP_WORDS and len(set(runs)) < len(runs) / 2)


def before_any_tag(text: str) -> str:
    return TAG.split(text, maxsplit=1)[0].strip()


def section_of(chain: str, name: str) -> str:
    """What follows the section's opening tag in a freely written chain; empty if there is no such tag."""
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
    """Near to COCO's tokenizer, which keeps "well-lit" and "2.5" whole, and parts "dog's" and "isn't" in two."""
    parted = regex.sub(r"(?:n't|'(?:s|re|ve|ll|d|m))\b", r" \g<0>", spaced(text.lower()))
    return regex.findall(rf"n't\b|'(?:s|re|ve|ll|d|m)\b|{_WORD}(?:(?:[-/]|(?<=\d)[.,:](?=\d)){_WORD})*", parted)
