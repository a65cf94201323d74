"""Marks such as <image>, which stand for a picture's place in a text."""

import re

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
