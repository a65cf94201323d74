"""The validity checks: signs that a passed test would say nothing about the task. Any of them withholds the answer."""

from collections.abc import Iterator, Mapping, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import polars as pl

from visual_depth.core.score import Quality
from visual_depth.names import BASE
from visual_depth.stats.summaries import weighted_mean

# These match a reply as a whole.
WHOLE_REPLY_METRICS = ("exact_match", "relaxed_accuracy", "vqa_accuracy", "anls")
# A reply with more spare words than a unit and an article need is a sentence.
SPARE_WORDS = 2
TOLERATED_SENTENCES = 0.2
LOW_LETTER_MASS = 0.5
# Base may fail on this share of the samples, and on so many in any case, since a search may see few.
TOLERATED_FAILURES, FEW_FAILURES = 0.1, 3


class Check(Enum):
    """The ways in which base or its controls can show that the scores are not to be trusted."""

    BASE_FAILS = auto()
    NO_IMAGES = auto()
    BASE_SCORES_NOTHING = auto()
    IMAGE_IS_NEEDLESS = auto()
    REPLIES_ARE_CUT_OFF = auto()
    ANSWERS_ARE_SENTENCES = auto()
    LETTERS_ARE_UNLIKELY = auto()
    EMBEDDER_CANNOT_READ = auto()


class FailedCheck(NamedTuple):
    """A check that failed, with the figures that its wording needs."""

    check: Check
    facts: Mapping[str, Any]


def failed_checks(quality: Quality, retain: float, embedder_warnings: Sequence[str] = ()) -> list[FailedCheck]:
    """Runs every check. They read base and its controls, and no setting."""
    pictured, failures = quality.bases.filter("has_image"), quality.failures.get(BASE, {})
    samples = len(quality.bases) + len(failures)
    if len(failures) > max(TOLERATED_FAILURES * samples, min(FEW_FAILURES, len(pictured))):
        return [FailedCheck(Check.BASE_FAILS, {"count": len(failures), "samples": samples})]
    if pictured.is_empty():
        return [FailedCheck(Check.NO_IMAGES, {})]
    found = [] if pictured["value"].sum() else [FailedCheck(Check.BASE_SCORES_NOTHING, {"metric": quality.metric})]
    found += [*_needless_image(quality, retain), *_cut_off(quality, retain), *_misread(quality)]
    warnings = embedder_warnings if quality.metric == "semantic_similarity" else ()
    return [*found, *(FailedCheck(Check.EMBEDDER_CANNOT_READ, {"warning": each}) for each in warnings)]


def _needless_image(quality: Quality, retain: float) -> Iterator[FailedCheck]:
    if (kept := quality.of_control("no_image").retained) >= retain:
        yield FailedCheck(Check.IMAGE_IS_NEEDLESS, {"kept": kept})


def _cut_off(quality: Quality, retain: float) -> Iterator[FailedCheck]:
    """Fails if more replies were cut off than the loss that is allowed. A log's own limit is part of its request."""
    written = quality.bases.filter(pl.col("form") != "letter", pl.col("logged_limit").ne_missing(True))
    unfinished = written.filter(pl.col("token_ids").list.len() >= pl.col("new_tokens"))
    if quality.against == "truth":
        unfinished = unfinished.filter(pl.col("value") < 1)
    if len(unfinished) > (1 - retain) * len(quality.bases) + 1e-9:
        facts = {"count": len(unfinished), "replies": len(quality.bases), "tokens": unfinished["new_tokens"].item(0)}
        yield FailedCheck(Check.REPLIES_ARE_CUT_OFF, facts)


def _misread(quality: Quality) -> Iterator[FailedCheck]:
    bases = quality.bases
    if quality.metric in WHOLE_REPLY_METRICS and quality.against == "truth":
        longest = pl.col("truth").list.eval(pl.element().str.count_matches(r"\S+")).list.max()
        sentences = len(bases.filter(pl.col("text").str.count_matches(r"\S+") > longest + SPARE_WORDS))
        if sentences > TOLERATED_SENTENCES * len(bases):
            facts = {"count": sentences, "replies": len(bases), "metric": quality.metric}
            yield FailedCheck(Check.ANSWERS_ARE_SENTENCES, facts)
    if (mass := bases.select(weighted_mean(pl.col("letter_mass"))).item()) is not None and mass < LOW_LETTER_MASS:
        yield FailedCheck(Check.LETTERS_ARE_UNLIKELY, {"mass": mass})
