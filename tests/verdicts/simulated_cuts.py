"""Studies whose true cut is known. Run this file for the table in docs/decisions.md."""

import numpy as np

from visual_depth.verdicts.retention import Totals, assess

RETAIN = CONFIDENCE = 0.95
# Each cut's true share of base's quality. The cut before the true one is just under the bar.
TRUE_CUT = 4
RISING = np.array([0.3, 0.6, 0.85, 0.949, 0.98, 0.99, 1, 1])
# The hardest case for the promise: any confirmation breaks it.
JUST_UNDER = np.full(8, 0.949)


def agreement(rng, n, shares):
    """Matches with base. One that holds at a cut holds at deeper ones, so failures are often unseen."""
    return Totals((rng.random((n, 1)) < shares).astype(float), np.ones(n), np.ones(n))


def accuracy(rng, n, shares):
    """Base gets 70% right. A cut mends 1% of answers, and spoils enough others to keep its share."""
    base, luck = rng.random((n, 1)) < 0.7, rng.random((n, 1))
    kept = np.where(base, luck < shares - 0.01 / 0.7, luck < 0.01 / 0.3)
    return Totals(kept.astype(float), base[:, 0].astype(float), np.ones(n))


def similarity(rng, n, shares):
    """Continuous scores around 0.6, with noise at each cut and rare collapses to 0."""
    base = rng.uniform(0.4, 0.8, n)
    kept = base[:, None] * rng.uniform(0.85, 1.15, (n, len(shares))) * (rng.random((n, 1)) < shares)
    return Totals(kept, base, np.ones(n))


def shared_images(rng, n, shares):
    """One to four questions an image, which fail together."""
    questions = rng.integers(1, 5, round(n / 2.5)).astype(float)
    return Totals(agreement(rng, len(questions), shares).kept * questions[:, None], questions, questions)


KINDS = (agreement, accuracy, similarity, shared_images)


def confirmed_cuts(kind, n, shares, trials):
    """An index per trial; len(shares) if nothing was confirmed."""
    rng = np.random.default_rng(n)
    studies = (kind(rng, n, shares) for _ in range(trials))
    return np.array([assess(s, RETAIN, CONFIDENCE, seed=0).confirmed_from for s in studies if s.base.any()])


if __name__ == "__main__":
    for kind in KINDS:
        for n in (8, 100, 300, 1000, 3000):
            under, rising = (confirmed_cuts(kind, n, shares, 1000) for shares in (JUST_UNDER, RISING))
            rates = (
                under < len(JUST_UNDER),
                rising < TRUE_CUT,
                rising < len(RISING),
                (rising == TRUE_CUT) | (rising == TRUE_CUT + 1),
            )
            print(f"| {kind.__name__} | {n} |", *(f"{rate.mean():.1%} |" for rate in rates), flush=True)
