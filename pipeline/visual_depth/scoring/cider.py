"""Computes CIDEr-D, the form of CIDEr that COCO's server and the papers report. It runs from 0 to 10."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import fmean

from visual_depth.scoring.answers import caption_words

LONGEST_GRAM = 4
LENGTH_SIGMA = 6.0
Gram = tuple[str, ...]


def _grams(tokens: list[str], length: int) -> Counter[Gram]:
    return Counter(tuple(tokens[start : start + length]) for start in range(len(tokens) - length + 1))


class Cider:
    """A CIDEr-D scorer, which weights each n-gram by how rare it is among the evaluated images' references."""

    def __init__(self, references: Iterable[Sequence[str]]) -> None:
        self.images = 0
        self._frequency: Counter[Gram] = Counter()
        for of_image in references:
            self.images += 1
            captions = list(map(caption_words, of_image))
            self._frequency.update(
                {gram for n in range(LONGEST_GRAM) for each in captions for gram in _grams(each, n + 1)}
            )

    def __call__(self, text: str, references: Sequence[str]) -> float:
        given = caption_words(text)
        return 10 * fmean(self._similarity(given, caption_words(reference)) for reference in references)

    def _similarity(self, given: list[str], reference: list[str]) -> float:
        total = 0.0
        for length in range(1, LONGEST_GRAM + 1):
            ours, theirs = self._weights(given, length), self._weights(reference, length)
            # Clipped, so that repeating a rare word gains nothing.
            if shared := sum(
                min(weight, theirs[gram]) * theirs[gram] for gram, weight in ours.items() if gram in theirs
            ):
                total += shared / (math.hypot(*ours.values()) * math.hypot(*theirs.values()))
        return total / LONGEST_GRAM * math.exp(-((len(given) - len(reference)) ** 2) / (2 * LENGTH_SIGMA**2))

    def _weights(self, tokens: list[str], length: int) -> dict[Gram, float]:
        return {
            gram: count * math.log(self.images / max(self._frequency[gram], 1))
            for gram, count in _grams(tokens, length).items()
        }
