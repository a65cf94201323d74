"""What would make a promise empty even if its test passed. Any of these withholds it, for settings and cuts alike."""

from collections.abc import Iterator, Sequence

import polars as pl

from visual_depth.core.score import Quality
from visual_depth.stats.summaries import weighted_mean

# These match a reply as a whole.
WHOLE_REPLY_METRICS = ("exact_match", "relaxed_accuracy", "vqa_accuracy", "anls")
# A reply with more spare words than a unit and an article need is a sentence.
SPARE_WORDS = 2
TOLERATED_SENTENCES = 0.2
LOW_LETTER_MASS = 0.5


def doubts(quality: Quality, retain: float, of_the_embedder: Sequence[str] = ()) -> list[str]:
    """Each is a clause that ends in its mend. They are told from base and its controls, and from no setting."""
    found = [*needless_image(quality, retain), *_cut_off(quality, retain), *_misread(quality)]
    return [*found, *of_the_embedder] if quality.metric == "semantic_similarity" else found


def needless_image(quality: Quality, retain: float) -> Iterator[str]:
    blind = quality.scores.filter(control="no_image")
    value, reference = blind.select(pl.col("value", "reference") * pl.col("weight")).sum().row(0)
    if reference and value / reference >= retain:
        yield (
            f"with no image the model keeps {value / reference:.0%} of base's quality, so by this metric the task "
            "does not need the image; use questions or a `recommendation.metric` that do"
        )


def _cut_off(quality: Quality, retain: float) -> Iterator[str]:
    """More of them than the loss that is allowed could hide it. A log's own limit is part of its request."""
    written = quality.bases.filter(pl.col("form") != "letter", pl.col("logged_limit").ne_missing(True))
    unfinished = written.filter(pl.col("token_ids").list.len() >= pl.col("new_tokens"))
    if quality.against == "truth":
        unfinished = unfinished.filter(pl.col("value") < 1)
    if len(unfinished) > (1 - retain) * len(quality.bases) + 1e-9:
        yield (
            f"{len(unfinished):,} of base's {len(quality.bases):,} replies were cut off at "
            f"{unfinished['new_tokens'].item(0)} tokens, any thinking included; raise `max_new_tokens`"
        )


def _misread(quality: Quality) -> Iterator[str]:
    bases = quality.bases
    if quality.metric in WHOLE_REPLY_METRICS and quality.against == "truth":
        longest = pl.col("truth").list.eval(pl.element().str.count_matches(r"\S+")).list.max()
        sentences = len(bases.filter(pl.col("text").str.count_matches(r"\S+") > longest + SPARE_WORDS))
        if sentences > TOLERATED_SENTENCES * len(bases):
            yield (
                f"base answers {sentences:,} of {len(bases):,} questions in a sentence, which {quality.metric} counts "
                "as wrong; use the metric `answer_match`, or a `template` that gets short replies"
            )
    if (mass := bases.select(weighted_mean(pl.col("letter_mass"))).item()) is not None and mass < LOW_LETTER_MASS:
        yield (
            f"base puts only {mass:.0%} of its probability on the options' letters; "
            "give the dataset a `template` that gets a letter, or `task: short`"
        )
