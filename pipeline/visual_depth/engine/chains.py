"""Staged generation: tags are forced between sections, and the row goes on from its own keys and values."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from visual_depth.engine.strategies import Greedy, Writer


@dataclass(frozen=True)
class Section:
    opening: list[int]
    closing: list[int]
    budget: int


@dataclass(frozen=True)
class Staged(Greedy):
    sections: Sequence[Section]
    wrote_a_tag: Callable[[list[int]], bool]

    def write(self, end_tokens: Sequence[int]) -> Writer:
        parts, closing = [], list[int]()
        token = yield -1
        for section in self.sections:
            for forced in closing + section.opening:
                token = yield forced
            written, closing = list[int](), section.closing
            while token not in end_tokens and len(written) < section.budget:
                written.append(token)
                token = yield token
                if self.wrote_a_tag(written):  # Whichever tag it was, it stands in for the closing one.
                    closing = []
                    break
            parts.append(written)
        return parts


def staged(tokenizer: Any, sections: Sequence[tuple[str, str, int]], tag: re.Pattern[str]) -> Staged:
    """From each section's opening text, closing text and token budget. Any `tag` ends a section."""
    encode = partial(tokenizer.encode, add_special_tokens=False)
    encoded = [Section(encode(opening), encode(closing), budget) for opening, closing, budget in sections]
    steps = sum(len(section.opening) + section.budget + len(section.closing) for section in encoded)
    return Staged(steps + 1, encoded, lambda written: bool(tag.search(tokenizer.decode(written))))
