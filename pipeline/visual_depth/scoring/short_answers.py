"""Scores short answers by our own two matches, and by the metrics that VQAv2, DocVQA and POPE made standard."""

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import dropwhile

import regex
from num2words import num2words
from rapidfuzz.distance import Levenshtein

from visual_depth.scoring.answers import normalised, spaced
from visual_depth.scoring.values import DATE, Order, amount_of, dates_of, same_value

# With fewer people's answers, even the one that all of them gave would not score 1.
VQA_FEWEST_ANSWERS = 4
ANLS_THRESHOLD = 0.5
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
# What leads up to a stated answer. "The answer is based on" states none.
_ANSWER_IS = re.compile(
    r"^.*\banswer is\b:?(?!\s*(?:based|derived|taken|found|shown|given|visible|clear)\b)(?=\s*[^\s.])",
    re.IGNORECASE | re.DOTALL,
)
# A reply that only lists numbers, or three things or more.
_LIST = re.compile(r"[\d.]+(?:[,;\s]+[\d.]+)+|(?:[^\s,]+(?: [^\s,]+)?, ){2,}(?:and )?[^\s,]+(?: [^\s,]+)?")
_CURRENCY = re.compile(r"\b[a-z]{2,3}(?=\d+\.\d)")
_ZEROS = re.compile(r"(?<=\d)\.0+$|(?<=\.\d)0+$|(?<=\.\d[1-9])0+$")
_CORRECTIONS = {"but", "however", "actually", "instead"}
_TOKEN = r"(?<![\w.])-?\d+(?:\.\d+)?(?!\w)|[\p{L}\p{M}\p{N}]+(?:'t)?|[^\s*`\"]"
_DENIALS = {"not", "no", "isn't", "aren't", "wasn't", "never", "neither", "nor", "than", "不", "没", "沒"}
_JOINTS = {"or", "and", "/", "或"}
_NUMBER_JOINTS = {*_JOINTS, "to", "-", ":"}
_SPELT = {num2words(number).replace("-", " "): str(number) for number in range(100, -1, -1)}
_SPELT_NUMBER = re.compile(rf"\b(?:{'|'.join(_SPELT).replace(' ', '[ -]')})\b")


@lru_cache(2**16)
def plain_answer(answer: str) -> str:
    """Normalises what never changes an answer: case, emphasis, quotes, a last full stop and spelt-out numbers."""
    text = normalised(answer)
    if wrapped := re.fullmatch(r"""(\*+|["'`])(.+?)\1|\u201c(.+)\u201d""", text):
        text = normalised(wrapped[2] or wrapped[3])
    return _SPELT_NUMBER.sub(lambda number: _SPELT[number[0].replace("-", " ")], text)


def answer_match(text: str, truth: str, order: Order | None = None) -> bool:
    """Says whether the reply is the truth, or a sentence that gives it: not denied, compared, or one of several."""
    if plain_answer(text) == plain_answer(truth) or same_value(text, truth, order):
        return True
    text = _ANSWER_IS.sub("", text)
    if dates_of(truth):
        return bool(dates := [each[0] for each in DATE.finditer(text)]) and all(
            same_value(each, truth, order) for each in dates
        )
    if (amount := amount_of(truth)) and amount_of(text):
        return same_value(text, truth)
    said, wanted = (re.sub(r"(?<=\d),(?=\d{3}\b)", "", plain_answer(each)) for each in (text, truth))
    if wanted in ("yes", "no"):
        return yes_or_no(said) == wanted
    if amount:
        said, wanted = _CURRENCY.sub(r"\g<0> ", said), format(amount.number, "f")
    tokens, own = ([_ZEROS.sub("", token) for token in regex.findall(_TOKEN, spaced(each))] for each in (said, wanted))
    return tokens == own or (
        not _LIST.fullmatch(said)
        and any(
            tokens[start : start + len(own)] == own and _is_asserted(tokens[:start], tokens[start + len(own) :], own)
            for start in range(len(tokens) if own else 0)
        )
    )


def _is_asserted(before: list[str], after: list[str], answer: list[str]) -> bool:
    before = [token for token in before[-6:] if token not in ("a", "an", "the")]
    if answer in (["a"], ["i"]) and after[:1] not in ([], ["."]):  # An article or a pronoun.
        return False
    if _DENIALS.intersection(before[-2:]) or after[:2] in (["is", "not"], ["are", "not"]):
        return False
    joints = _JOINTS
    if answer[0][-1].isdigit():
        joints, corrected = _NUMBER_JOINTS, dropwhile(lambda token: token not in _CORRECTIONS, after)
        around = "".join(
            "n" if token[-1].isdigit() else token[0] if token == "," else " "
            for token in [*before[-4:], "0", *after[:4]]
        )
        if "n,n,n" in around or any(token[-1].isdigit() and token != answer[0] for token in corrected):
            return False
    # "3 or 4" hedges, while "3, which is" and "in 2019, 3" do not.
    sides = (before[:-3:-1], after[:2])
    return not any(
        len(side) == 2 and side[0] in joints and side[1][-1].isdigit() == answer[0][-1].isdigit() for side in sides
    )


@lru_cache(2**16)
def vqa_normalised(answer: str) -> str:
    text = given = " ".join(answer.split())
    has_thousands = re.search(r"\d,\d", given)
    for mark in _MARKS:
        text = text.replace(mark, "" if has_thousands or f"{mark} " in given or f" {mark}" in given else " ")
    words = (_DIGITS.get(word, word) for word in re.sub(r"\.(?!\d)", "", text).lower().split())
    return " ".join(_CONTRACTIONS.get(word, word) for word in words if word not in ("a", "an", "the"))


def vqa_accuracy(text: str, answers: Sequence[str]) -> float:
    """Returns VQA accuracy: each answer is left out in turn, and three matches among the others give full marks."""
    agree = [vqa_normalised(answer) == vqa_normalised(text) for answer in answers]
    return sum(min(1, (sum(agree) - left_out) / 3) for left_out in agree) / len(answers)


def anls(text: str, answers: Sequence[str]) -> float:
    """Returns ANLS: one minus the normalised edit distance to the nearest answer, or 0 if that is below a half."""
    given, *accepted = (" ".join(each.lower().split()) for each in (text, *answers))
    similarity = max(Levenshtein.normalized_similarity(given, answer) for answer in accepted)
    return similarity if similarity >= ANLS_THRESHOLD else 0.0


def edit_similarity(text: str, references: Sequence[str]) -> float:
    """Returns one minus the normalised edit distance to the nearest reference. Only the kind of spacing is free."""
    return max(Levenshtein.normalized_similarity(" ".join(text.split()), " ".join(each.split())) for each in references)


def yes_or_no(text: str) -> str | None:
    """Returns "yes" or "no" if the reply starts with that word, and otherwise None."""
    return match[1].lower() if (match := re.match(YES_OR_NO, text)) else None
