"""Studies whose true cut is known. Run this file for their rates in docs/statistics.md."""

from types import SimpleNamespace

import numpy as np
import polars as pl

from visual_depth.core.decide import Candidate, Decision
from visual_depth.core.score import SAID, quality_of
from visual_depth.names import OUR_RUNTIME
from visual_depth.stats.promise import Promise, Totals, samples_needed, shares_kept
from visual_depth.stats.summaries import Subsets

PROMISE = Promise(retain=0.95, confidence=0.95)
# Each cut's true share of base's quality. The cut before the true one is just under the bar.
TRUE_CUT = 4
RISING = np.array([0.3, 0.6, 0.85, 0.949, 0.98, 0.99, 1, 1])
# The hardest case for the promise: any confirmation breaks it.
JUST_UNDER = np.full(8, 0.949)
GROWING = (100, 200, 400, 800, 1600)


def assess(totals, promise, seed):
    """The decision among cuts, which are one series. Its `confirmed_from` is an index; one past the end is no cut."""
    cuts = [Candidate(str(cut), "Cut", "Cut", OUR_RUNTIME, -cut, 0, 0, 0) for cut in range(totals.kept.shape[1])]
    found = Decision(cuts, totals, promise, seed).assessed
    unconfirmed, unpromising = (sum(not getattr(each, name) for each in found) for name in ("confirmed", "promising"))
    return SimpleNamespace(low=[each.low for each in found], confirmed_from=unconfirmed, estimated_from=unpromising)


def agreement(rng, n, shares):
    """Matches with base. One that holds at a cut holds at deeper ones, so failures are often unseen."""
    return Totals((rng.random((n, 1)) < shares).astype(float), np.ones(n), 1, n)


def accuracy(rng, n, shares):
    """Base gets 70% right. A cut mends 1% of answers, and spoils enough others to keep its share."""
    base, luck = rng.random((n, 1)) < 0.7, rng.random((n, 1))
    kept = np.where(base, luck < shares - 0.01 / 0.7, luck < 0.01 / 0.3)
    return Totals(kept.astype(float), base[:, 0].astype(float), 1, n)


def similarity(rng, n, shares):
    """Continuous scores around 0.6, with noise at each cut and rare collapses to 0."""
    base = rng.uniform(0.4, 0.8, n)
    kept = base[:, None] * rng.uniform(0.85, 1.15, (n, len(shares))) * (rng.random((n, 1)) < shares)
    return Totals(kept, base, 1, n)


def shared_images(rng, n, shares):
    """One to four questions an image, which fail together."""
    questions = rng.integers(1, 5, round(n / 2.5)).astype(float)
    kept = agreement(rng, len(questions), shares).kept * questions[:, None]
    return Totals(kept, questions, questions.max(), int(questions.sum()))


KINDS = (agreement, accuracy, similarity, shared_images)


def confirmed_cuts(kind, n, shares, trials):
    """An index per trial; len(shares) if nothing was confirmed."""
    rng = np.random.default_rng(n)
    studies = (kind(rng, n, shares) for _ in range(trials))
    return np.array([assess(s, PROMISE, seed=0).confirmed_from for s in studies if s.base.any()])


def confirmed_while_growing(looks, trials):
    """How often a bad cut is confirmed at any of five sizes, each study extending the one before."""
    rng, promise = np.random.default_rng(0), Promise(0.95, 0.95, looks)
    kept = agreement(rng, GROWING[-1] * trials, JUST_UNDER[:1]).kept.reshape(-1, trials)
    # A column is a study of its own, so only each column's bound is read.
    lows = [shares_kept(Totals(kept[:n], np.ones(n), 1, n), promise, seed=n)[1] for n in GROWING]
    return np.mean(np.max(lows, axis=0) >= promise.retain)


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
            **dict.fromkeys(SAID, pl.lit(None, str)),
        )
        subsets = Subsets(
            {"d": dict(zip(names, map(str, subset), strict=True))}, {"d": {str(k): v for k, v in enumerate(sizes)}}
        )
        _, totals = quality_of(subsets.weigh(scores), "exact_match", "d").totals()
        confirmed.append(assess(totals, PROMISE, seed=0).confirmed_from == 0)
    return np.mean(confirmed)


def outcomes_of_advice(kind, n, shares, trials):
    """For each study of `n` whose best estimate is unconfirmed: whether a fresh study confirms that cut.

    The fresh study has the size that the first asks for; the outcome is None if it names none. `shares` draws the
    cuts' true shares.
    """
    rng, advice = np.random.default_rng(n), []
    for _ in range(trials):
        truth = shares(rng)
        pilot = kind(rng, n, truth)
        found = assess(pilot, PROMISE, seed=0)
        if found.estimated_from < found.confirmed_from:
            advice.append((samples_needed(pilot, found.estimated_from, PROMISE, seed=0), truth, found.estimated_from))
    # Studies of one size share their resamples, so sorting saves time.
    advice.sort(key=lambda each: each[0] or 0)
    return [size and assess(kind(rng, size, truth), PROMISE, 0).confirmed_from <= cut for size, truth, cut in advice]


def anywhere(rng):
    return rng.uniform(0.9, 1, 1)


if __name__ == "__main__":
    for kind in KINDS:
        for n in (100, 300, 1000):
            under, rising = (confirmed_cuts(kind, n, shares, 1000) for shares in (JUST_UNDER, RISING))
            rates = (
                under < len(JUST_UNDER),
                rising < TRUE_CUT,
                rising < len(RISING),
                (rising == TRUE_CUT) | (rising == TRUE_CUT + 1),
            )
            print(f"| {kind.__name__} | {n} |", *(f"{rate.mean():.1%} |" for rate in rates), flush=True)
    for looks in (1, 5):
        print(f"five sizes, looks {looks}: {confirmed_while_growing(looks, 2000):.1%}")
    for sizes, shares in (([9000, 1000], [0.9433, 1]), ([9100] + [100] * 9, [0.9] + [1] * 9)):
        print(f"subsets {sizes}:", *(f"{confirmed_on_subsets(sizes, shares, n, 500):.1%}" for n in (100, 300, 1000)))
    worlds = {"90 to 100%": anywhere, "97%": lambda _: np.array([0.97]), "rising": lambda _: RISING}
    for name, shares in worlds.items():
        outcomes = [each for kind in KINDS for n in (55, 150) for each in outcomes_of_advice(kind, n, shares, 100)]
        given = [each for each in outcomes if each is not None]
        print(f"n_needed, {name}: given in {len(given)} of {len(outcomes)}, and confirms in {np.mean(given):.1%}")
