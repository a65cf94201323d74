"""Claims about the hidden states: their geometry, and substituting one depth for another."""

from dataclasses import replace

import numpy as np
import polars as pl

from visual_depth.paper.claims.evidence import (
    AGREEMENT,
    INCONCLUSIVE,
    SMALLEST_EFFECT,
    SUPPORTED,
    At,
    Means,
    Results,
    ratio,
    rise,
)
from visual_depth.stats.bounds import Floats
from visual_depth.stats.summaries import IS_INERT, IS_VARIANT
from visual_depth.stats.weights import weighted_mean
from visual_depth.workflow.status import Finding

NEAR_ONE, FAR_FROM_ONE = 0.9, 0.8


def image_stabilises(results: Results) -> Finding:
    # The sink holds text's entropy near 0, where any change is a large share of it.
    modalities = ["image", "text_without_sink"]
    entropy = results["geometry"].filter(pl.col("modality").is_in(modalities), metric="entropy")
    layers = entropy.select(pl.col("layer").max()).collect(engine="streaming").item() or 0
    second_half = entropy.filter(pl.col("layer").is_between(layers // 2, layers, closed="left"))
    means = Means(results, second_half, ["modality", "layer"], "the geometry stage", limits=None)

    def margins(at: At) -> list[Floats]:
        """Image entropy is within the tolerance in every state, and text entropy outside it in some state."""
        image, text = (_drift(at(modality=modality)) for modality in modalities)
        return [*(results.tolerance - image).T, text - results.tolerance]

    image, text = (_drift(means.observed(modality=modality)).max() for modality in modalities)
    finding = means.judge(margins, above=0).noting(
        f"From state {layers // 2} on, image entropy strays {image:.1%} from its median and text entropy "
        f"{text:.1%}; the tolerance is {results.tolerance:.1%}."
    )
    settled = results["stabilisation"].filter(modality="image", metric="entropy").sort("dataset")
    for dataset, layer in settled.select("dataset", "layer").drop_nulls().collect().iter_rows():
        finding = finding.noting(f"On {dataset} the image settles at state {layer}.")
    return finding


def _drift(curves: Floats) -> Floats:
    """How far each point strays from its curve's median, as a share of it."""
    median = np.median(curves, axis=1, keepdims=True)
    return ratio(np.abs(curves - median), median)


def image_interchangeable(results: Results) -> Finding:
    scores = _substitutions(results, "image")
    means = Means(results, scores.filter(IS_VARIANT), ["gap"], "image substitutions before the last state")
    finding = means.judge(lambda at: list(at().T), above=NEAR_ONE, below=FAR_FROM_ONE)
    donor = _control_curve(scores, "wrong_donor")["value"].to_numpy()
    if len(donor):
        finding = finding.noting(f"With another image's states it is {donor.min():.2f}.")
        if finding.verdict == SUPPORTED and donor.min() > NEAR_ONE:
            return replace(finding, verdict=INCONCLUSIVE).noting("So the later layers may just ignore the image.")
    return finding


def text_not_interchangeable(results: Results) -> Finding:
    scores = _substitutions(results, "text")
    means = Means(results, scores.filter(IS_VARIANT), ["gap"], "the substitution stage")
    finding = means.judge(lambda at: [-rise(at(), means.levels("gap"), "gaps")], above=SMALLEST_EFFECT)
    for control in ("keep_last", "keep_sink"):
        if len(curve := _control_curve(scores, control)) > 1:
            fall = -rise(curve["value"].to_numpy(), curve["gap"].to_list(), "gaps")
            finding = finding.noting(f"Under {control} the fall is {fall:.2f}.")
    return finding


def _substitutions(results: Results, modality: str) -> pl.LazyFrame:
    scores = results["substitution"].filter(~IS_INERT, modality=modality)
    return scores.with_columns(gap=pl.col("target") - pl.col("source"), value=AGREEMENT)


def _control_curve(scores: pl.LazyFrame, control: str) -> pl.DataFrame:
    by_gap = scores.filter(control=control).group_by("gap").agg(value=weighted_mean(pl.col("value")))
    return by_gap.drop_nulls().sort("gap").collect(engine="streaming")
