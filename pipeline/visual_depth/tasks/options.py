"""The options of a multiple-choice question, and which of them an answer names."""

import re
from collections.abc import Sequence
from string import ascii_uppercase as LETTERS

from visual_depth.errors import InputError
from visual_depth.tasks.faults import quoted

LETTERED = re.compile(r"\(?([A-Za-z])(?:[).:]\s*(.*))?", re.DOTALL)


def checked_options(options: Sequence[str]) -> tuple[str, ...]:
    if not 2 <= len(options) <= len(LETTERS):
        raise InputError(
            f"a question takes 2 to {len(LETTERS)} options, not {len(options)}; "
            'write them as ["cat", "dog"], as cat | dog, or in columns A, B, ...'
        )
    if not all(options):
        raise InputError(f"option {LETTERS[options.index('')]} is empty")
    return tuple(options)


def without_letters(options: Sequence[str]) -> list[str]:
    """["(A) cat", "(B) dog"] as ["cat", "dog"], since the prompt letters them itself."""
    matches = [LETTERED.fullmatch(option) for option in options]
    bare = [
        match[2]
        for letter, match in zip(LETTERS, matches, strict=False)
        if match and match[2] and match[1].upper() == letter
    ]
    return bare if len(bare) == len(options) else list(options)


def answer_letter(answer: str, options: Sequence[str], *, letters_only: bool) -> tuple[str, ...]:
    """The truth, from "B", "b", "(B)", "(B) dog" or, unless `letters_only`, "dog"."""
    by_text = [] if letters_only else _having_text(answer, options)
    by_letter = []
    if match := LETTERED.fullmatch(answer):
        fitting = _having_text(match[2], options) if match[2] else list(LETTERS[: len(options)])
        by_letter = [letter for letter in fitting if letter == match[1].upper()]
    letters = sorted({*by_text, *by_letter})
    if len(letters) > 1:
        raise InputError(
            f"the answer {quoted(answer)} could mean option {' or '.join(letters)}; "
            f"write its letter in brackets, as ({letters[0]})"
        )
    if not letters and answer.casefold() not in ("", "hidden"):
        raise InputError(
            f"the answer {quoted(answer)} is neither a letter from A to {LETTERS[len(options) - 1]} "
            "nor an option's text"
        )
    return tuple(letters)


def _having_text(text: str, options: Sequence[str]) -> list[str]:
    lettered = list(zip(LETTERS, options, strict=False))
    exact = [letter for letter, option in lettered if option == text]
    words = text.casefold().split()
    return exact or [letter for letter, option in lettered if option.casefold().split() == words]
