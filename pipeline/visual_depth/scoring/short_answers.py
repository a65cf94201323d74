"""The scores that VQAv2, DocVQA and POPE made standard for short answers, and when to doubt any such score."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache

from num2words import num2words
from rapidfuzz.distance import Levenshtein

from visual_depth.scoring.answers import final_answer, normalised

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
_SPELT = {num2words(number).replace("-", " "): str(number) for number in range(100, -1, -1)}
_SPELT_NUMBER = re.compile(rf"\b(?:{'|'.join(_SPELT).replace(' ', '[ -]')})\b")


@lru_cache(2**16)
def plain_answer(answer: str) -> str:
    """Without what never makes another answer: case, emphasis, quotes, a last full stop, a number's being spelt out."""
    text = normalised(answer)
    if wrapped := re.fullmatch(r"""(\*+|["'`])(.+?)\1|\u201c(.+)\u201d""", text):
        text = normalised(wrapped[2] or wrapped[3])
    return _SPELT_NUMBER.sub(lambda number: _SPELT[number[0].replace("-", " ")], text)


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
        len((final_answer(text) or text).split()) > max(len(truth.split()) for truth in truths) + SPARE_WORDS
        for text, truths in answered
    )
    if sentences > TOLERATED_SENTENCES * len(answered):
        yield (
            f"base answers {sentences:,} of {len(answered):,} short questions in a sentence, which does not match the "
            "truth even if it is right; give the dataset a `template` that gets short replies"
        )
