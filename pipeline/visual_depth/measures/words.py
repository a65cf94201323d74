"""Splitting text into words. In a script without spaces, each character is one."""

import regex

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
