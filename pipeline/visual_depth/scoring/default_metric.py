"""Chooses the metric that suits a dataset, from its truths or else from base's replies."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from visual_depth.data.tasks import LONG_ANSWER_WORDS, word_count
from visual_depth.names import MAIN_METRIC
from visual_depth.scoring.coordinates import coordinates_in
from visual_depth.scoring.fields import count_of, fields_of
from visual_depth.scoring.regions import holds_regions, without_coordinates

# The choice rests on so many references, and what half of them are decides it.
REFERENCES_READ = 500
# Beside its coordinates, a region may have a label and a confidence.
FIELDS_OF_A_REGION = 2
# In a page of figures, this share of the words holds a digit.
WORDS_WITH_DIGITS = 0.05


class Reference(NamedTuple):
    """A truth or a reply of base's, with the kind of reply that its prompt asks for."""

    text: str
    asks_for: str | None = None


def default_metric(references: Sequence[Reference], are_truths: bool, task: str, format: str | None) -> tuple[str, str]:
    """Returns the metric that the references call for, and a clause that says why."""
    which, read = "the truths" if are_truths else "base's replies", references[:REFERENCES_READ]
    if task == "choice":
        return MAIN_METRIC[task], "the questions have options"
    if task == "benchmark" or (format == "chartqa" and task == "short" and are_truths):
        return "relaxed_accuracy" if task == "short" else MAIN_METRIC[task], "that is the benchmark's own"

    def are_mostly(holds: Callable[[Reference], bool]) -> bool:
        return bool(read) and 2 * sum(map(holds, read)) >= len(read)

    if are_mostly(_is_regions):
        return "box_iou", f"{which} are boxes or points"
    if are_mostly(lambda each: fields_of(each.text) is not None):
        return "json_fields", f"{which} are JSON"
    if are_mostly(_is_a_transcript):
        return "edit_similarity", f"{which} are transcripts, in which each character counts"
    if task != "short":
        return MAIN_METRIC[task], f"{which} are prose"
    if not are_truths and are_mostly(_is_long):
        return "edit_similarity", f"{which} are too long to match whole"
    return "answer_match" if are_truths else MAIN_METRIC[task], f"{which} are short answers"


def _is_regions(reference: Reference) -> bool:
    if not holds_regions(text := reference.text, reference.asks_for == "coordinates"):
        return False
    return count_of(fields_of(without_coordinates(text)) or []) <= FIELDS_OF_A_REGION * len(coordinates_in(text))


def _is_long(reference: Reference) -> bool:
    return word_count(reference.text) >= LONG_ANSWER_WORDS


def _is_a_transcript(reference: Reference) -> bool:
    words = re.sub(r"(?m)^\W*\d+[.)] ", "", reference.text).split()  # A list's numbers are no figures.
    has_figures = sum(any(map(str.isdigit, word)) for word in words) >= WORDS_WITH_DIGITS * len(words)
    return _is_long(reference) and (reference.asks_for == "transcript" or ("\n" in reference.text and has_figures))
