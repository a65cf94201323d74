"""Reading what a model wrote, and the scores that VQAv2, DocVQA and POPE made standard for short answers."""

import math
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from string import ascii_uppercase

import regex
from rapidfuzz.distance import Levenshtein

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
# With fewer people's answers, even the one that all of them gave would not score 1.
VQA_FEWEST_ANSWERS = 4
ANLS_THRESHOLD = 0.5
# A reply with more spare words than a unit and an article need is a sentence.
SPARE_WORDS = 2
TOLERATED_SENTENCES = 0.2
YES_OR_NO = r"(?i)^\W*(?:answer\W+)?(yes|no)\b"

_MARKS = ';/[]"{}()=+\\_-><@`,?!'
_NUMBERS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_DIGITS = {word: str(number) for number, word in enumerate(_NUMBERS)} | {"none": "0"}
_STEMS = {
    "n't": "ai are ca could did does do had has have is might must need ought sha should was were wo would",
    "'s": "he how that there what when where who why",
    "'re": "there they what why you",
    "'ve": "could might must not should they we what where who would you",
    "'ll": "how it they what who why you",
    "'d": "he how it there they where who you",
    "'clock": "o",
    "'am": "ma",
    "'all": "y",
}
_CONTRACTIONS = {(stem + end).replace("'", ""): stem + end for end, stems in _STEMS.items() for stem in stems.split()}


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


@lru_cache(2**16)
def vqa_normalised(answer: str) -> str:
    text = given = " ".join(answer.split())
    has_thousands = re.search(r"\d,\d", given)
    for mark in _MARKS:
        text = text.replace(mark, "" if has_thousands or f"{mark} " in given or f" {mark}" in given else " ")
    words = (_DIGITS.get(word, word) for word in re.sub(r"\.(?!\d)", "", text).lower().split())
    return " ".join(_CONTRACTIONS.get(word, word) for word in words if word not in ("a", "an", "the"))


def vqa_accuracy(text: str, answers: Sequence[str]) -> float:
    """Each answer is left out in turn, and three matches among the others give full marks."""
    agree = [vqa_normalised(answer) == vqa_normalised(text) for answer in answers]
    return sum(min(1, (sum(agree) - left_out) / 3) for left_out in agree) / len(answers)


def anls(text: str, answers: Sequence[str]) -> float:
    """One less the edit distance to the nearest answer, as a share of the longer text; 0 below a half."""
    given, *accepted = (" ".join(each.lower().split()) for each in (text, *answers))
    similarity = max(Levenshtein.normalized_similarity(given, answer) for answer in accepted)
    return similarity if similarity >= ANLS_THRESHOLD else 0.0


def yes_or_no(text: str) -> str | None:
    """Which of the two words a reply starts with."""
    return match[1].lower() if (match := re.match(YES_OR_NO, text)) else None


def sentence_warnings(answered: Sequence[tuple[str, Sequence[str]]]) -> Iterator[str]:
    """`answered` holds base's replies, each with its truths."""
    sentences = sum(
        len(text.split()) > max(len(truth.split()) for truth in truths) + SPARE_WORDS for text, truths in answered
    )
    if sentences > TOLERATED_SENTENCES * len(answered):
        yield (
            f"base answers {sentences:,} of {len(answered):,} short questions in a sentence, which does not match the "
            "truth even if it is right; give the dataset a `template` that gets short replies"
        )
