"""Tests each of the paper's claims: on the hidden states, on the cut model, and on what distillation recovers."""

from dataclasses import replace

import numpy as np
import polars as pl

from visual_depth.paper.claims.evidence import (
    AGREEMENT,
    AGREEMENT_OF_ANY_FORM,
    CONTRADICTED,
    INCONCLUSIVE,
    IS_BASE,
    IS_CUT,
    QUALITY,
    SMALLEST_EFFECT,
    SUPPORTED,
    At,
    Finding,
    Means,
    Results,
    Untestable,
    curve_mean,
    dataset_names,
    ratio,
    rise,
    truth_or_base,
)
from visual_depth.stats.bounds import Floats
from visual_depth.stats.summaries import IS_INERT, IS_VARIANT, weighted_mean

NEAR_ONE, FAR_FROM_ONE = 0.9, 0.8
# A curve that climbs less than this from the shallowest cut to base says nothing about depth.
LEAST_CLIMB = 0.05
PREFILL_SHARE, LARGEST_BEND = 0.9, 0.05
SMALLEST_CV_DROP = 0.01
NEEDS = "the recovery stage"


def image_stabilises(results: Results) -> Finding:
    # The sink holds text's entropy near 0, where any change is a large share of it.
    modalities = ["image", "text_without_sink"]
    entropy = results["geometry"].filter(pl.col("modality").is_in(modalities), metric="entropy")
    layers = entropy.select(pl.col("layer").max()).collect(engine="streaming").item() or 0
    second_half = entropy.filter(pl.col("layer").is_between(layers // 2, layers, closed="left"))
    means = Means(results, second_half, ["modality", "layer"], "the geometry stage", limits=None)

    def margins(at: At) -> list[Floats]:
        """Returns the margins by which image entropy is always within the tolerance, and text's sometimes not."""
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
    """Returns how far each point strays from its curve's median, as a share of it."""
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
    finding = means.judge(lambda at: [-rise(at(), means.levels("gap"), "gaps")], above=SMALLEST_EFFECT, linear=True)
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


def task_dependence(results: Results) -> Finding:
    # No cut can be expected to agree with base better than base does with itself.
    noise_floor = pl.col("control").eq_missing("noise_floor")
    ceiling = pl.when(noise_floor.any().over("dataset", "form")).then(noise_floor).otherwise(IS_BASE)
    scores = results["truncation"].filter(IS_CUT | ceiling, pl.col("task") != "short")
    needs = "truncation on a caption dataset and on a choice dataset"
    means = Means(results, scores.with_columns(value=AGREEMENT_OF_ANY_FORM), ["form", "cut"], needs)
    letter, caption = (_depth_needed(means, means.observed, form)[0] for form in ("letter", "caption"))
    if np.isnan(letter + caption):
        raise Untestable("Captions or single tokens agree with base at the shallowest cut already.", ran=True)
    longer, note = ["caption"], f"Depth needed: single token {letter:.0%}, caption {caption:.0%}"
    index = (
        _depth_needed(means, means.observed, "index_answer")[0] if "index_answer" in means.levels("form") else np.nan
    )
    if np.isnan(index):
        note += ". Index-and-answer replies are left out: their scores do not climb with the cut."
    else:
        longer, note = [*longer, "index_answer"], f"{note}, index and answer {index:.0%}."

    def margins(at: At) -> list[Floats]:
        return [_depth_needed(means, at, form) - _depth_needed(means, at, "letter") for form in longer]

    return means.judge(margins, above=SMALLEST_EFFECT).noting(note)


def _depth_needed(means: Means, at: At, form: str) -> Floats:
    """Returns the mean share of depth at which agreement is reached: for a step at cut k, about k / layers.

    Scaling each curve from its shallowest cut to base puts metrics with different chance levels on one scale.
    """
    curves, cuts = at(form=form), means.levels("cut", form=form)
    if len(cuts) < 3:
        raise Untestable("Needs at least two cuts short of the full depth.")
    arrived = ratio(curve_mean(curves, cuts) - curves[:, 0], curves[:, -1] - curves[:, 0], LEAST_CLIMB)
    # Noise can take a curve beyond its own ends, but no share is under 0 or over 1.
    return 1 - arrived.clip(0, 1) * np.ptp(cuts) / cuts[-1]


def reasoning_no_rescue(results: Results) -> Finding:
    answer = truth_or_base(pl.col("choice_match_truth"), pl.col("choice_match"))
    scores = results["reasoning"].with_columns(uncut=IS_BASE, value=pl.coalesce(answer, "semantic_similarity"))
    compared = scores.filter(IS_CUT | (IS_BASE & (pl.col("section") == "answer")))
    needs = "the reasoning stage, with every section of the chain scored at some cut"
    means = Means(results, compared, ["section", "uncut"], needs)

    def effects(at: At) -> tuple[Floats, Floats, list[Floats]]:
        """Returns what direct answers lose, what chains regain, and the summary's lead over each other section."""
        direct, chain, summary, *others = (
            at(section=section, uncut=False)[:, 0]
            for section in ("answer", "conclusion", "summary", "caption", "reasoning")
        )
        return at(uncut=True)[:, 0] - direct, chain - direct, [summary - other for other in others]

    def margins(at: At) -> list[Floats]:
        lost, regained, leads = effects(at)
        return [lost / 2 - regained, *leads]

    lost, regained, leads = effects(means.observed)
    finding = means.judge(margins, above=0).noting(
        f"Cuts cost direct answers {lost[0]:.2f} and chains regain {regained[0]:.2f}; "
        f"summaries lead the next section by {np.min(leads):.2f}."
    )
    if lost[0] < SMALLEST_EFFECT:
        return replace(finding, verdict=INCONCLUSIVE).noting("The cuts leave chains nothing to make up for.")
    return finding


def prefill_saving(results: Results) -> Finding:
    prefill, total = pl.col("prefill_gflops"), pl.col("prefill_gflops") + pl.col("decode_gflops")
    saved = total.last() - total.first()
    line = total.first() + saved * pl.col("cut") / pl.col("cut").last()
    costs = (
        results["costs"]
        .sort("cut")
        .group_by("dataset")
        .agg(
            pl.col("n").first(),
            share=(prefill.last() - prefill.first()) / saved,
            bend=(total - line).abs().max() / saved,
        )
        .drop_nans()
        .collect()
    )
    if costs.is_empty():
        raise Untestable("Needs the cost, truncation or recovery stage, for its token counts.")
    share, bend, n = costs.select(pl.min("share"), pl.max("bend"), pl.sum("n")).row(0)
    return Finding(
        verdict=SUPPORTED if share >= PREFILL_SHARE and bend <= LARGEST_BEND else CONTRADICTED,
        note=f"Cost strays from a straight line by at most {bend:.1%} of the saving. FLOPs are exact counts.",
        dataset=dataset_names(costs),
        value=share,
        low=share,
        high=share,
        n=n,
    )


def _at_cuts(results: Results, stage: str, value: pl.Expr = AGREEMENT) -> pl.LazyFrame:
    return results[stage].with_columns(value=value).filter(IS_CUT)


def recovery(results: Results) -> Finding:
    means = Means(results, _at_cuts(results, "recovery"), ["adapted"], NEEDS)
    finding = means.judge(lambda at: [(at(adapted=True) - at(adapted=False))[:, 0]], above=SMALLEST_EFFECT, linear=True)
    style = results["recovery"].filter(control="style_only").group_by("adapted").agg(value=weighted_mean(AGREEMENT))
    if len(levels := style.drop_nulls().sort("adapted").collect()["value"]) == 2:
        return finding.noting(f"Style alone, an adapter at cut 0, gains {levels[1] - levels[0]:.2f}.")
    return finding


def recovery_grows(results: Results) -> Finding:
    means = Means(results, _at_cuts(results, "recovery").filter(adapted=True), ["cut"], NEEDS)
    return means.judge(lambda at: [rise(at(), means.levels("cut"), "trained cuts")], above=SMALLEST_EFFECT, linear=True)


def captions_recover_more(results: Results) -> Finding:
    scores = _at_cuts(results, "recovery").filter(pl.col("task") != "choice")
    needs = "recovery on a caption dataset and on a short-answer dataset"
    means = Means(results, scores, ["task", "adapted"], needs)

    def regained(at: At, task: str) -> Floats:
        before, after = (at(task=task, adapted=adapted)[:, 0] for adapted in (False, True))
        return ratio(after - before, 1 - before, SMALLEST_EFFECT)

    finding = means.judge(lambda at: [regained(at, "caption") - regained(at, "short")], above=SMALLEST_EFFECT)
    if finding.value is None:
        return finding.noting("The cuts cost one of the tasks nothing.")
    captions, short = (regained(means.observed, task)[0] for task in ("caption", "short"))
    return finding.noting(f"Loss regained: captions {captions:.0%}, short answers {short:.0%}.")


def decoding_stabilises(results: Results) -> Finding:
    scores = _at_cuts(results, "decoding", AGREEMENT_OF_ANY_FORM)
    means = Means(results, scores, ["adapted", "cut", "strategy"], "the decoding stage")
    shape = (-1, len(means.levels("cut")), len(means.levels("strategy")))

    def drop(at: At) -> list[Floats]:
        before, after = (at(adapted=adapted).reshape(shape) for adapted in (False, True))
        drops = ratio(before.std(2), before.mean(2)) - ratio(after.std(2), after.mean(2))
        # A cut whose mean is 0 has no CV.
        return [ratio(np.nansum(drops, axis=1), np.isfinite(drops).sum(1))]

    finding = means.judge(drop, above=SMALLEST_CV_DROP)
    if not finding.value:
        return finding
    return finding.noting(
        f"With adapters, the strategies' scores lie {'closer together' if finding.value > 0 else 'further apart'}."
    )


def frontier_shift(results: Results) -> Finding:
    scores = _at_cuts(results, "recovery", QUALITY)
    means = Means(results, scores, ["adapted", "cut"], NEEDS)
    cuts = np.arange(len(means.levels("cut")))

    def over_the_frontier(at: At) -> list[Floats]:
        """Returns the adapted model's mean lead over the best unadapted cut that costs no more.

        Merged adapters cost nothing, so equal cost is the same cut; the frontier may also use a cheaper one.
        """
        return [(at(adapted=True) - np.maximum.accumulate(at(adapted=False), axis=1)).mean(1)]

    def over_each_stop(at: At) -> list[Floats]:
        """Returns the lead over unadapted cuts capped at each depth, which the frontier is at least as good as."""
        return [(at(adapted=True) - at(adapted=False)[:, cuts.clip(max=deepest)]).mean(1) for deepest in cuts]

    finding = means.judge(over_the_frontier, above=SMALLEST_EFFECT, implied=over_each_stop)
    leads = (
        _at_cuts(results, "cost", QUALITY)
        .filter(pl.col("method") != "cut")
        .drop_nulls("value")
        .join(
            scores.filter(adapted=True).select("dataset", "sample", "cut", ours="value"), ["dataset", "sample", "cut"]
        )
        .group_by("method")
        .agg(lead=weighted_mean(pl.col("ours") - pl.col("value")))
    )
    for method, lead in leads.drop_nulls().sort("method").collect().iter_rows():
        finding = finding.noting(f"Against {method} at equal FLOPs: {lead:+.2f}.")
    return finding
