"""Claims about the hidden states: their geometry, and substituting one depth for another."""

from dataclasses import replace

import numpy as np
import polars as pl

from visual_depth.measures.intervals import Floats
from visual_depth.measures.summaries import IS_INERT, IS_VARIANT
from visual_depth.verdicts.claims.finding import (
    INCONCLUSIVE,
    SMALLEST_EFFECT,
    SUPPORTED,
    Finding,
    Means,
    ratio,
    rise,
)
from visual_depth.verdicts.claims.results import AGREEMENT, Results

NEAR_ONE, FAR_FROM_ONE = 0.9, 0.8


def image_stabilises(results: Results) -> Finding:
    # The sink holds text's entropy near 0, where any change is a large share of it.
    modalities = ["image", "text_without_sink"]
    entropy = results["geometry"].filter(pl.col("modality").is_in(modalities), metric="entropy")
    layers = entropy.select(pl.col("layer").max()).collect(engine="streaming").item() or 0
    second_half = entropy.filter(pl.col("layer").is_between(layers // 2, layers, closed="left"))
    means = Means(second_half, ["modality", "layer"], results.seed, "the geometry stage")

    image, text = (_drift(means.at(modality=modality)) for modality in modalities)
    finding = means.judge(np.minimum(results.tolerance - image, text - results.tolerance), above=0).noting(
        f"From state {layers // 2} on, image entropy strays {image[0]:.1%} from its median and text entropy "
        f"{text[0]:.1%}; the tolerance is {results.tolerance:.1%}."
    )
    settled = results["stabilisation"].filter(modality="image", metric="entropy").sort("dataset")
    for dataset, layer in settled.select("dataset", "layer").drop_nulls().collect().iter_rows():
        finding = finding.noting(f"On {dataset} the image settles at state {layer}.")
    return finding


def _drift(curves: Floats) -> Floats:
    """The farthest that each curve strays from its median, as a share of it."""
    median = np.median(curves, axis=1)
    return ratio(np.abs(curves - median[:, None]).max(1), median)


def image_interchangeable(results: Results) -> Finding:
    scores = _substitutions(results, "image")
    means = Means(scores.filter(IS_VARIANT), ["gap"], results.seed, "image substitutions before the last state")
    finding = means.judge(means.at().min(1), above=NEAR_ONE, below=FAR_FROM_ONE)
    donor = _control_curve(scores, "wrong_donor")["value"].to_numpy()
    if len(donor):
        finding = finding.noting(f"With another image's states it is {donor.min():.2f}.")
        if finding.verdict == SUPPORTED and donor.min() > NEAR_ONE:
            return replace(finding, verdict=INCONCLUSIVE).noting("So the later layers may just ignore the image.")
    return finding


def text_not_interchangeable(results: Results) -> Finding:
    scores = _substitutions(results, "text")
    means = Means(scores.filter(IS_VARIANT), ["gap"], results.seed, "the substitution stage")
    finding = means.judge(-rise(means.at(), means.levels("gap"), "gaps"), above=SMALLEST_EFFECT)
    for control in ("keep_last", "keep_sink"):
        if len(curve := _control_curve(scores, control)) > 1:
            fall = -rise(curve["value"].to_numpy(), curve["gap"].to_list(), "gaps")
            finding = finding.noting(f"Under {control} the fall is {fall:.2f}.")
    return finding


def _substitutions(results: Results, modality: str) -> pl.LazyFrame:
    scores = results["substitution"].filter(~IS_INERT, modality=modality)
    return scores.with_columns(gap=pl.col("target") - pl.col("source"), value=AGREEMENT)


def _control_curve(scores: pl.LazyFrame, control: str) -> pl.DataFrame:
    by_gap = scores.filter(control=control).group_by("gap").agg(pl.col("value").mean())
    return by_gap.drop_nulls().sort("gap").collect(engine="streaming")
