"""Claims that are only just true, and intervals on known means. Run this file for the rates in docs/statistics.md."""

import numpy as np
import polars as pl

from visual_depth.paper.claims import findings
from visual_depth.paper.claims.evidence import Results
from visual_depth.stats.summaries import summarise_scores
from visual_depth.store.schemas import SCHEMAS

NO_SCORES = pl.DataFrame(SCHEMAS["scores"].empty_table()).with_columns(weight=1.0, undrawn_weight=0.0)


def rows(cells, values, task="short"):
    """`values` is [cells, images], and `cells` has a row of keys for each."""
    images = pl.DataFrame({"image": map(str, range(values.shape[1]))}).with_columns(sample="image")
    metric = {"short": "exact_match", "choice": "choice_match", None: "value"}[task]
    shared = {"model": pl.lit("m"), "dataset": pl.lit("d"), "task": pl.lit(task, str), metric: values.ravel()}
    crossed = pl.DataFrame(cells).join(images, how="cross", maintain_order="left_right")
    weighted = crossed.with_columns(**shared, weight=1.0, undrawn_weight=0.0)
    return pl.concat([NO_SCORES, weighted], how="diagonal_relaxed").lazy()


def matches(rng, means, n):
    return (rng.random((len(means), n)) < np.array(means)[:, None]).astype(float)


def coverage(mean, n, trials):
    """Of the tables' interval on a match score."""
    scores = rows({"cut": range(trials)}, matches(np.random.default_rng(n), [mean] * trials, n))
    found = summarise_scores(scores, ["cut"], seed=0)
    return ((found["low"] <= mean) & (found["high"] >= mean)).mean()


def image_interchangeable(rng, n):
    """Agreement is 0.8 at each of eight gaps: just enough not to contradict."""
    cells = {"modality": "image", "source": 0, "target": range(1, 10)}
    return findings.image_interchangeable, {"substitution": rows(cells, matches(rng, [0.8] * 9, n))}


def image_stabilises(rng, n):
    """Image entropy strays by the whole tolerance in 8 of 15 states."""
    cells = [{"modality": name, "layer": layer} for name in ("image", "text_without_sink") for layer in range(15, 31)]
    curves = [*[0.9] * 4, *[1] * 7, *[1.1] * 5, *np.linspace(1, 3, 16)]
    entropy = rows(cells, np.array(curves)[:, None] + rng.normal(0, 0.1, (32, n)), task=None)
    geometry = entropy.with_columns(metric=pl.lit("entropy"))
    return findings.image_stabilises, {"geometry": geometry, "stabilisation": geometry.clear()}


def frontier_shift(rng, n):
    """Six unadapted cuts are equally good, and each adapter gains the smallest effect that counts."""
    cells = [{"adapted": adapted, "cut": cut} for adapted in (False, True) for cut in range(7)]
    recovery = rows(cells, matches(rng, [0.5] * 7 + [0.52] * 7, n))
    return findings.frontier_shift, {"recovery": recovery, "cost": NO_SCORES.lazy()}


def reasoning_no_rescue(rng, n):
    """Chains regain just half the loss, and the three sections degrade alike."""
    levels = {"answer": 0.4, "conclusion": 0.6, "summary": 0.5, "caption": 0.5, "reasoning": 0.5}
    cells = [{"section": section, "cut": 1, "control": None} for section in levels]
    cells.append({"section": "answer", "cut": 2, "control": "base"})
    return findings.reasoning_no_rescue, {"reasoning": rows(cells, matches(rng, [*levels.values(), 0.8], n), "choice")}


JUST_TRUE = (image_interchangeable, image_stabilises, frontier_shift, reasoning_no_rescue)


def contradicted(make, n, trials):
    rng = np.random.default_rng(n)
    studies = (make(rng, n) for _ in range(trials))
    return np.mean([test(Results(frames, 0, 0.1)).verdict == "contradicted" for test, frames in studies])


if __name__ == "__main__":
    for n in (8, 16, 50, 200, 1000):
        print(f"coverage, {n} images:", *(f"{coverage(mean, n, 2000):.1%}" for mean in (0.5, 0.8, 0.95, 0.99)))
    for make in JUST_TRUE:
        print(make.__name__, *(f"{contradicted(make, n, 200):.1%}" for n in (20, 100)), flush=True)
