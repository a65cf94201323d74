"""Studies whose true cut is known. Run this file for their rates in docs/statistics.md."""

from dataclasses import replace

import numpy as np
import polars as pl

from visual_depth.core.savings import Goal, Savings
from visual_depth.core.schedules.grid import Ladder
from visual_depth.core.score import SAID, quality_of
from visual_depth.names import OUR_RUNTIME
from visual_depth.stats.noninferiority import AlphaShare, QualityTarget, Totals, is_confirmed
from visual_depth.stats.summaries import Subsets

TARGET = QualityTarget(retain=0.95, confidence=0.95)
# Each cut's true share of base's quality. The cut before the true one is just under the bar.
TRUE_CUT = 4
RISING = np.array([0.3, 0.6, 0.85, 0.949, 0.98, 0.99, 1, 1])
# The hardest case for the guarantee: any confirmation breaks it.
JUST_UNDER = np.full(8, 0.949)
AS_BASE = {"control": pl.lit("base"), "exact_match": 1.0}


def totals_of(kept, base, heaviest=1, samples=None):
    """For each column."""
    samples = samples or len(base)
    return [Totals(column, base, heaviest, samples, samples) for column in kept.T]


def assessed(totals):
    cuts = [Savings(str(cut), "Cut", "Cut", OUR_RUNTIME, -cut, 0, 0, 0) for cut in range(len(totals))]
    return Ladder(Goal(TARGET)).test(cuts, {str(cut): each for cut, each in enumerate(totals)})


def confirmed_from(totals):
    """Among cuts, which are one series. An index one past the end is no cut."""
    return sum(not each.passes for each in assessed(totals))


def agreement(rng, n, shares):
    """Matches with base. One that holds at a cut holds at deeper ones, so failures are often unseen."""
    return totals_of((rng.random((n, 1)) < shares).astype(float), np.ones(n))


def accuracy(rng, n, shares):
    """Base gets 70% right. A cut fixes 1% of answers, and spoils enough others to keep its share."""
    base, luck = rng.random((n, 1)) < 0.7, rng.random((n, 1))
    kept = np.where(base, luck < shares - 0.01 / 0.7, luck < 0.01 / 0.3)
    return totals_of(kept.astype(float), base[:, 0].astype(float))


def similarity(rng, n, shares):
    """Continuous scores around 0.6, with noise at each cut and rare collapses to 0."""
    base = rng.uniform(0.4, 0.8, n)
    kept = base[:, None] * rng.uniform(0.85, 1.15, (n, len(shares))) * (rng.random((n, 1)) < shares)
    return totals_of(kept, base)


def shared_images(rng, n, shares):
    """One to four questions an image, which fail together."""
    questions = rng.integers(1, 5, round(n / 2.5)).astype(float)
    kept = (rng.random((len(questions), 1)) < shares) * questions[:, None]
    return totals_of(kept, questions, questions.max(), int(questions.sum()))


KINDS = (agreement, accuracy, similarity, shared_images)


def confirmed_cuts(kind, n, shares, trials):
    """An index per trial; len(shares) if nothing was confirmed."""
    rng = np.random.default_rng(n)
    studies = (kind(rng, n, shares) for _ in range(trials))
    return np.array([confirmed_from(each) for each in studies if each[0].base.any()])


def first(totals, images):
    return replace(totals, kept=totals.kept[:images], base=totals.base[:images], samples=images, weight=images)


def confirmed_while_growing(kind, trials):
    """How often a bad cut is ever confirmed, with a look after every 10 images up to 2,000."""
    rng = np.random.default_rng(0)
    studies = (kind(rng, 2000, JUST_UNDER[:1])[0] for _ in range(trials))
    looks = range(60, 2001, 10)
    return np.mean([any(is_confirmed(first(each, n), [AlphaShare(1)], TARGET) for n in looks) for each in studies])


def confirmed_while_questions_are_added(trials):
    """The same where the draw is of questions, up to eight an image that fail together. So images grow too."""
    rng, confirmed = np.random.default_rng(0), []
    for _ in range(trials):
        is_right, image = (
            rng.random(600) < JUST_UNDER[0],
            rng.permutation(np.repeat(range(600), rng.integers(1, 9, 600))),
        )
        drawn = (np.bincount(image[:n], minlength=600) * 1.0 for n in range(100, len(image), 20))
        looks = (Totals(count * is_right, count, count.max(), 0, 0) for count in drawn)
        confirmed.append(any(is_confirmed(each, [AlphaShare(1)], TARGET) for each in looks))
    return np.mean(confirmed)


def confirmed_on_subsets(sizes, shares, n, trials):
    """How often one cut is confirmed, when subsets of these sizes keep these shares and are drawn in turn."""
    rng, confirmed = np.random.default_rng(0), []
    names, keys = [str(index) for index in range(n)], {"model": "m", "dataset": "d", "stage": "truncation"}
    for _ in range(trials):
        subset = np.resize(rng.permutation(len(sizes)), n)
        matches = (rng.random(n) < np.array(shares)[subset]).astype(float)
        scores = pl.LazyFrame({"sample": names, "image": names, "exact_match": matches, **keys}).with_columns(
            cut=1,
            setting=pl.lit("Cut(1)"),
            adapted=False,
            control=pl.lit(None, str),
            exact_match_truth=pl.lit(None, float),
            subsets=pl.lit(None, pl.List(str)),
            **dict.fromkeys((*SAID, "failure", "text", "field_scores"), pl.lit(None, str)),
        )
        subsets = Subsets(
            {"d": dict(zip(names, map(str, subset), strict=True))}, {"d": {str(k): v for k, v in enumerate(sizes)}}
        )
        totals = quality_of(
            subsets.weigh(pl.concat([scores, scores.with_columns(**AS_BASE)])), "exact_match", "d"
        ).totals()
        confirmed.append(confirmed_from(list(totals.values())) == 0)
    return np.mean(confirmed)


def outcomes_of_advice(kind, n, shares, trials):
    """For each study of `n` that names a size for its best estimate: whether growing to that size confirms it."""
    rng, outcomes = np.random.default_rng(n), []
    for _ in range(trials):
        (whole,) = kind(rng, 10_000, shares(rng))
        (cut,) = assessed([first(whole, n)])
        if cut.is_promising and not cut.passes and (size := cut.samples_needed(Goal(TARGET))):
            outcomes.append(is_confirmed(first(whole, size), [AlphaShare(1)], TARGET))
    return outcomes


def anywhere(rng):
    return rng.uniform(0.9, 1, 1)


if __name__ == "__main__":
    for kind in KINDS:
        for n in (100, 300, 1000):
            under, rising = (confirmed_cuts(kind, n, shares, 300) for shares in (JUST_UNDER, RISING))
            rates = (
                under < len(JUST_UNDER),
                rising < TRUE_CUT,
                rising < len(RISING),
                (rising == TRUE_CUT) | (rising == TRUE_CUT + 1),
            )
            print(f"| {kind.__name__} | {n} |", *(f"{rate.mean():.1%} |" for rate in rates), flush=True)
        print(f"{kind.__name__}, growing: {confirmed_while_growing(kind, 500):.1%}")
    print(f"questions added: {confirmed_while_questions_are_added(500):.1%}")
    for sizes, shares in (([9000, 1000], [0.9433, 1]), ([9100] + [100] * 9, [0.9] + [1] * 9)):
        print(f"subsets {sizes}:", *(f"{confirmed_on_subsets(sizes, shares, n, 200):.1%}" for n in (100, 300, 1000)))
    for name, shares in {"90 to 100%": anywhere, "97%": lambda _: np.array([0.97])}.items():
        outcomes = [each for kind in KINDS[:3] for n in (55, 150) for each in outcomes_of_advice(kind, n, shares, 100)]
        print(f"n_needed, {name}: given in {len(outcomes)} of 600, and confirms in {np.mean(outcomes):.1%}")
