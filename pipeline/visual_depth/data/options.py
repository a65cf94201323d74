"""Parses the options of a multiple-choice question, and finds which of them an answer names."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from string import ascii_uppercase as LETTERS
from typing import get_args

from visual_depth.errors import InputError, quoted
from visual_depth.names import AnswerStyle

# Also with the full-width letters and marks of Chinese and Japanese.
LETTERED = re.compile(
    r"[(\[\uff08\u3010]?([A-Za-z\uff21-\uff3a])(?:(?:[)\]\uff09\u3011](?:[.:](?!\S))?"
    r"|[.:\uff0e\uff1a\u3001\u3002])\s*(.*))?",
    re.DOTALL,
)
INDEX = re.compile(r"(\d{1,2})(?:\.0)?", re.ASCII)
YES_AND_NO = {"yes": ("1", "1.0", "true"), "no": ("0", "0.0", "false")}


def checked_options(options: Sequence[str], *, gaps: bool = False) -> tuple[str, ...]:
    if not 2 <= (count := sum(map(bool, options)) if gaps else len(options)) <= len(options) <= len(LETTERS):
        raise InputError(
            f"a question takes 2 to {len(LETTERS)} options, not {count}; "
            'write them as ["cat", "dog"], as cat | dog, or in columns A, B, ...'
        )
    if not gaps and not all(options):
        raise InputError(f"option {LETTERS[options.index('')]} is empty")
    return tuple(options)


def without_letters(options: Sequence[str]) -> list[str]:
    """Turns ["(A) cat", "(B) dog"] into ["cat", "dog"], since the prompt adds the letters itself."""
    matches = [LETTERED.fullmatch(option) for option in options]
    bare = [
        match[2]
        for letter, match in zip(LETTERS, matches, strict=False)
        if match and match[2] and _letter(match) == letter
    ]
    return bare if len(bare) == len(options) else list(options)


def named_options(answer: str, options: Sequence[str], style: AnswerStyle) -> tuple[str, ...]:
    """Returns the letters of the options that `answer` names in this style. A text names every option that has it."""
    if style == "texts":
        return tuple(_having_text(answer, options))
    shown = [letter for letter, option in zip(LETTERS, options, strict=False) if option]
    if style == "letters":
        match = LETTERED.fullmatch(answer)
        fitting = _having_text(match[2], options) if match and match[2] else shown
        return tuple(letter for letter in fitting if match and letter == _letter(match))
    match = INDEX.fullmatch(answer)
    return tuple(letter for letter in shown if match and LETTERS.index(letter) + int(style[-1]) == int(match[1]))


def is_hidden(answer: str, options: Sequence[str]) -> bool:
    return not answer or (answer.casefold() == "hidden" and not _having_text(answer, options))


def answer_letter(answer: str, options: Sequence[str], style: AnswerStyle | None) -> tuple[str, ...]:
    """Returns the letters of the right options. With no `style`, it accepts "B", "b", "(B)", "(B) dog" or "dog"."""
    if is_hidden(answer, options):
        return ()
    by_letter, by_text = (named_options(answer, options, each) for each in (style or "letters", style or "texts"))
    if by_letter and by_text and by_letter[0] not in by_text:
        raise InputError(
            f"the answer {quoted(answer)} could mean option {' or '.join(sorted((by_letter[0], by_text[0])))}; write "
            f"({by_letter[0]}) if it is a letter, or say `answers_are: letters` or `answers_are: texts` in the config"
        )
    if not by_letter and not by_text:
        cause = f"is neither a letter from A to {LETTERS[len(options) - 1]} nor an option's text"
        if style:
            cause = f"names none of the {len(options)} options, the answers being {style}"
        elif INDEX.fullmatch(answer):
            cause += "; for indexes, say `answers_are: indexes_from_0` or `indexes_from_1` in the config"
        raise InputError(f"the answer {quoted(answer)} {cause}")
    return by_text or by_letter


def style_of(answered: Iterable[tuple[str, Sequence[str]]], *, numbered: bool) -> AnswerStyle | None:
    """Returns the one style in which all of a file's answers name an option. None means that each row is read alone."""
    rows = [(answer, options) for answer, options in answered if not is_hidden(answer, options)]
    truths = {style: [named_options(*row, style) for row in rows] for style in get_args(AnswerStyle)}
    fitting = [style for style, named in truths.items() if all(named)]
    if "texts" in fitting and not numbered:
        # Among options that count things, the answers 1 to 4 are their texts, unless the headers number them.
        fitting = [style for style in fitting if style != "indexes_from_1"]
    if not fitting or "letters" in fitting:
        return "letters" if fitting == ["letters"] else None
    for rival in fitting[1:]:
        for (answer, options), one, other in zip(rows, truths[fitting[0]], truths[rival], strict=True):
            if not set(one) & set(other):
                raise InputError(
                    f"the answers are ambiguous: among {quoted(' | '.join(options))}, {quoted(answer)} is option "
                    f"{one[0]} with `answers_are: {fitting[0]}` and option {other[0]} with `answers_are: {rival}`; "
                    "add the right line to the config"
                )
    return fitting[0]


def _letter(lettered: re.Match[str]) -> str:
    return unicodedata.normalize("NFKC", lettered[1]).upper()


def _having_text(text: str, options: Sequence[str]) -> list[str]:
    lettered = list(zip(LETTERS, options, strict=False))
    exact = [letter for letter, option in lettered if option == text]
    words = text.casefold().split()
    return exact or [letter for letter, option in lettered if option.casefold().split() == words]
