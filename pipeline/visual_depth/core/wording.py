"""A verdict in words. Every sentence about one is made here, from typed data, and no code reads the sentences."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from visual_depth.core.latency import LEAST_LATENCY_SAVED
from visual_depth.core.savings import Savings, of_unknown_cost
from visual_depth.core.schedules.schedule import Assessment, Status
from visual_depth.core.validity import Check
from visual_depth.core.verdict import Answer, Outcome, Reason, Verdict, may_save
from visual_depth.names import ANY_ENGINE, BASE, INTERPOLATED, NOT_TIMED, OUR_RUNTIME, TIMED_AIMS
from visual_depth.requests import Failure
from visual_depth.stats.noninferiority import FEWEST_TO_FORECAST
from visual_depth.store.parquet import Row
from visual_depth.store.schemas import TIME_SAVED

HEADLINES = {
    Outcome.KEEP_BASE: "Change nothing.",
    Outcome.WITHHELD: "No answer.",
    Outcome.UNDECIDED: "Too little evidence to tell.",
}
BUSY = "other work kept the machine too busy to time every setting; run again when it is idle"
SPENT = {
    "latency": "time",
    "throughput": "time under load",
    "flops": "time",
    "tokens": "prompt tokens",
    "money": "money",
}
NO_SETTING = {ANY_ENGINE: "No setting for any engine", OUR_RUNTIME: "No setting for visual-depth's runtime"}
# Each is a clause that ends in its fix.
FAILED_CHECKS = {
    Check.BASE_FAILS: (
        "base could not answer {count:,} of {samples:,} samples, so the rest may not stand for your data; remove the "
        "cause, and if that is on the server, give the model a new `revision`"
    ),
    Check.NO_IMAGES: "no sample has an image; check the column that names them",
    Check.BASE_SCORES_NOTHING: "base scores 0 on {metric}, so there is no quality to keep; see its replies",
    Check.IMAGE_IS_NEEDLESS: (
        "with no image the model keeps {kept:.0%} of base's quality, so by this metric the task does not need the "
        "image; use questions or a `recommendation.metric` that do"
    ),
    Check.REPLIES_ARE_CUT_OFF: (
        "{count:,} of base's {replies:,} replies were cut off at {tokens} tokens, any thinking included; raise "
        "`max_new_tokens`"
    ),
    Check.ANSWERS_ARE_SENTENCES: (
        "base answers {count:,} of {replies:,} questions in a sentence, which {metric} counts as wrong; use the metric "
        "`answer_match`, or a `template` that gets short replies"
    ),
    Check.LETTERS_ARE_UNLIKELY: (
        "base puts only {mass:.0%} of its probability on the options' letters; give the dataset a `template` that gets "
        "a letter, or `task: short`"
    ),
    Check.EMBEDDER_CANNOT_READ: "{warning}",
}
DIFFERENCES = {
    "data": "other data",
    "bar": "another bar",
    "metric": "another metric",
    "methods": "another list of methods",
    "seed": "another seed",
}
MOST_NAMED = 8
ONLY_TRAINED_CUTS = "Or add a deeper cut to recovery.cuts: this row knows only the trained ones."


def note(outcome: Outcome, explanation: str) -> str:
    """Returns an answer's whole note: its headline, if its outcome has one, and then its explanation."""
    return " ".join(filter(None, [HEADLINES.get(outcome), explanation]))


def explanation(answer: Answer, verdict: Verdict) -> str:
    """Returns why this is the answer, and then what a reader must know about the evidence."""
    return " ".join([*_grounds(answer, verdict), *_remarks(answer, verdict)])


def _grounds(answer: Answer, verdict: Verdict) -> Iterator[str]:
    goal, best, estimate, nearest = verdict.goal, answer.best, answer.estimate, answer.nearest
    bar, spent = f"{100 * goal.target.retain:g}%", SPENT[goal.minimise]
    is_a_cut, enough = goal.least_saving is None, f"saves at least {LEAST_LATENCY_SAVED:.0%} of the {spent}"
    place = "No cut" if is_a_cut else NO_SETTING[answer.runs_in]
    none = place if is_a_cut else f"{place} that {enough}"
    found = nearest and f"{nearest.label} {time_saved(vars(nearest.savings))} and keeps {nearest.retained:.1%}"
    if nearest and nearest.hardest_subset and not math.isnan(kept := nearest.tested.retained):
        found = f"{found} overall, and in '{nearest.hardest_subset[0]}' {kept:.1%}"
    if best:
        where = " in every subset" * goal.every_subset
        yield f"Confirmed on {best.totals.images:,} images to keep at least {bar}{where}."
        if estimate and estimate is not best:
            yield f"{estimate.label} saves more and may do as well; {_outlook(estimate, verdict)}."
        if answer.no_better_than:
            yield f"It is no better than {answer.no_better_than.label}, which needs only transformers."
    elif answer.reason is Reason.FAILED_CHECKS:
        yield from [_sample_count(verdict)] * (answer.outcome is Outcome.UNDECIDED)
        yield from (_sentence(FAILED_CHECKS[each.check].format(**each.facts)) for each in verdict.failed_checks)
    elif estimate and answer.reason is Reason.NOT_TIMED:
        yield f"{estimate.label} is confirmed to keep at least {bar}, but it has not been timed."
    elif estimate:
        yield f"{none} is confirmed on {verdict.samples:,} samples."
        yield f"{estimate.label} is the best estimate; {_outlook(estimate, verdict)}."
    else:
        yield {
            None: f"{place} was tried.",
            Reason.TOO_FEW_IMAGES: _sample_count(verdict),
            Reason.NONE_SAVES: f"{place} saves even {LEAST_LATENCY_SAVED:.0%} of base's {spent}.",
            Reason.OUTDONE: f"{place} is confirmed. The search does not settle those that save less than its answer.",
            Reason.ALL_FALL_SHORT: f"{none} keeps {bar} of base's quality. At best, {found}.",
            Reason.SAVING_UNCLEAR: f"{found} of base's quality, but the timing cannot show that it {enough}.",
            Reason.MAY_BE_LUCK: f"{found} of base's quality, perhaps by luck: a costlier one of its kind falls short.",
            Reason.NONE_IS_SHOWN: f"{_sample_count(verdict)} At best, {found} of base's quality.",
        }[answer.reason]
    if (named := estimate or nearest) and answer.reason in (
        Reason.NEEDS_MORE_IMAGES,
        Reason.ALL_FALL_SHORT,
        Reason.NONE_IS_SHOWN,
    ):
        yield f"This study can guarantee only that it keeps {math.floor(100 * named.guaranteed_share(goal.target))}%."


def _remarks(answer: Answer, verdict: Verdict) -> Iterator[str]:
    base, coverage = verdict.costs[0], verdict.coverage
    is_answered, needs_a_saving = verdict.lead.is_recommended, verdict.goal.least_saving is not None
    if coverage.ran_out_of_time:
        yield f"Time ran out after {coverage.images:,} of {coverage.total_images:,} images; raise `minutes` to go on."
    if left_out := verdict.failures.get(BASE):
        yield f"Left out, since base could not answer: {_by_cause(left_out)}."
        if Failure.OUT_OF_TOKENS in left_out.values():
            yield "Raise `max_new_tokens`, towards which thinking counts."
    if base.get("prompt_tokens") and base.get("tokens_saved") is None:
        yield "The server counts no tokens for an image, so the settings are judged by their time."
    if verdict.was_busy and not is_answered:
        yield _sentence(BUSY)
    if verdict.earlier:
        yield (
            f"An earlier search on these results used {' and '.join(map(DIFFERENCES.__getitem__, verdict.earlier))}. "
            "The guarantee holds for each search alone, and not for the best of several."
        )
    if verdict.against == BASE:
        yield "There are no truths, so the guarantee is about agreement with base's own replies, right or wrong."
    if needs_a_saving and base.get("vision_ms") and not is_answered and not verdict.failed_checks:
        vision, prefill = (base[part] / base["latency_ms"] for part in ("vision_ms", "first_token_ms"))
        yield (
            f"Of base's {base['latency_ms']:,.0f} ms a reply, the vision tower takes {vision:.0%}, the processor and "
            f"the prefill {prefill:.0%} and decoding {max(0, 1 - vision - prefill):.0%}."
        )


def _by_cause(failures: Mapping[str, str]) -> str:
    samples = defaultdict(list)
    for sample, cause in sorted(failures.items()):
        samples[cause].append(sample)
    return "; ".join(f"{len(own):,} {cause} ({listed(own)})" for cause, own in samples.items())


def _sentence(clause: str) -> str:
    return f"{clause[0].upper()}{clause[1:]}."


def _sample_count(verdict: Verdict) -> str:
    images, fewest = verdict.coverage.images, verdict.fewest_images
    least = f" Even with no reply changed, a confirmation takes {fewest:,} images." * (images < fewest)
    return f"There are {verdict.samples:,} samples on {images:,} images.{least}"


def _outlook(assessment: Assessment, verdict: Verdict) -> str:
    """Returns a clause that says how many samples would confirm a setting."""
    totals = assessment.totals
    if assessment.passes:
        return "it has not been timed"
    if subset := assessment.hardest_subset:
        return f"it needs more images of '{subset[0]}', which has {subset[1].images:,}"
    if needed := assessment.samples_needed(verdict.goal):
        return f"about {needed - totals.samples:,} more samples, {needed:,} in all, would probably confirm it"
    if totals.images < verdict.fewest_images:
        return f"even with no reply changed, it needs {verdict.fewest_images:,} images or more"
    if totals.images < FEWEST_TO_FORECAST:
        return f"it takes {FEWEST_TO_FORECAST} images to tell how many would confirm it"
    return "it is too near the bar to tell how many samples would confirm it"


def for_all_tasks(hardest: str, unconfirmed: Sequence[Row], has_a_cut: bool, adapted: bool) -> str:
    """Returns the note of the cut that serves every dataset, from the rows of those that have no confirmed cut."""
    notes = [f"{row['dataset']}: {row['note']}" for row in unconfirmed]
    if not unconfirmed:
        notes = [
            f"The deepest cut is needed by {hardest}.",
            *["No cut was tried that serves every task."] * (not has_a_cut),
        ]
    return " ".join(notes + ["Each dataset uses its own adapter, or none if none was trained."] * adapted)


def other_settings(verdict: Verdict) -> Iterator[str]:
    """Yields why each other setting is not the answer. Those that fared alike share a line."""
    if ignored := [each for each in verdict.assessments if each.savings.ignored]:
        yield (
            f"{_named(ignored)} had no effect: on {min(each.totals.images for each in ignored):,} images or more, the "
            f"prompts had just as many tokens as base's, about {verdict.costs[0]['prompt_tokens']:,.0f}. The setting "
            "was ignored or undone, or the images are that small already."
        )
    for label in sorted(verdict.failures.keys() - {BASE}):
        yield f"{label} lost samples that base answered: {_by_cause(verdict.failures[label])}."
    if verdict.failed_checks:
        return
    named = verdict.lead.best or verdict.lead.estimate
    others = [each for each in verdict.assessments if each is not named and not each.savings.ignored]
    saving = [each for each in others if may_save(each, verdict.goal)]
    # Those that lasted longest in a search come first, since a terminal shows only the first few.
    saving.sort(key=lambda each: (-each.totals.images, -each.savings.latency_saved))
    fared = {Status.FELL_SHORT: "fell short", Status.OUTDONE: "does not beat the answer"}
    for each in (each for each in saving if each.status is not Status.WAITING):
        outcome = "keeps enough too" if each.passes else fared.get(each.status, "is not confirmed")
        kept = "nothing to compare" if math.isnan(each.retained) else f"{each.retained:.0%}"
        saves = time_saved(vars(each.savings))
        yield f"{each.label} {outcome}: it {saves}, and kept {kept} on {each.totals.images:,} images."
    if waiting := [each for each in saving if each.status is Status.WAITING]:
        yield f"These have answered only the images that tell their cost: {_named(waiting)}."
    little = f"Under {LEAST_LATENCY_SAVED:.0%} of the {SPENT[verdict.goal.minimise]}"
    useless = sorted((each for each in others if not may_save(each, verdict.goal)), key=lambda each: each.label)
    is_guess = [verdict.goal.minimise in TIMED_AIMS and each.savings.latency_source == NOT_TIMED for each in useless]
    if measured := [each for each, guessed in zip(useless, is_guess, strict=True) if not guessed]:
        yield f"{little} is saved by {_named(measured)}."
    untimed = [each.label for each, guessed in zip(useless, is_guess, strict=True) if guessed]
    if unknown := [label for label in of_unknown_cost(verdict.costs) if label in untimed]:
        yield f"Only a timing can tell what is saved by {listed(unknown)}, and there is none."
    if expected := [label for label in untimed if label not in unknown]:
        yield f"{little} would be saved by {listed(expected)} (not timed)."
    if verdict.untried:
        yield f"The search did not come to {listed(verdict.untried)}."


def _named(assessments: Sequence[Assessment]) -> str:
    return listed([each.label for each in assessments])


def listed(labels: Sequence[str], between: str = ", ") -> str:
    return between.join(labels[:MOST_NAMED]) + f" and {len(labels) - MOST_NAMED} more" * (len(labels) > MOST_NAMED)


def time_saved(row: Mapping[str, Any]) -> str:
    """Returns the predicate that says what time a setting saves, and whether that figure was timed."""
    (saved, low, high), source = (row[key] for key in TIME_SAVED), row.get("latency_source")
    if source == NOT_TIMED:
        return f"would save about {saved:.0%} of the time (not timed)"
    if source == INTERPOLATED:
        return f"saves about {saved:.0%} of the time (interpolated between the timed cuts)"
    return f"saves {saved:.0%} of the time ({low:.0%} to {high:.0%})"


def speed_up(savings: Savings) -> str:
    """Returns the sentence that says how many times as fast as base a setting is."""
    if savings.ignored:
        return "The setting has no effect here: its prompts have just as many tokens as base's."
    if savings.latency_source == NOT_TIMED:
        return "Its speed is unknown, since the timing was disturbed."
    speed, least, most = (1 / (1 - getattr(savings, key)) for key in TIME_SAVED)
    return f"It is {speed:.2f} times as fast (95% interval {least:.2f} to {most:.2f})."
