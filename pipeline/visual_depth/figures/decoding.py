"""Each decoding strategy by cut, without and with the adapter, and how much the strategies differ."""

import polars as pl

from visual_depth.figures.blocks import X_LABELS, block, groups, main_metric, of_pair
from visual_depth.figures.curves import Curve, Curves
from visual_depth.figures.looks import ADAPTED, GREEN, INK, METRICS, ORANGE, PURPLE, SKY, Look
from visual_depth.figures.sheet import Row, Sheet

STRATEGIES = {
    "greedy": Look("Greedy", INK),
    "beam": Look("Beam", SKY, "--"),
    "nucleus": Look("Nucleus", GREEN, "-."),
    "top_k": Look("Top-k", ORANGE),
    "temperature": Look("Temperature", PURPLE, ":"),
}


def sheet(decoding: pl.DataFrame, stability: pl.DataFrame) -> Sheet:
    xlabel, cut = X_LABELS["cut"][0], pl.col("cut")
    variation = stability.with_columns(mean="cv", low=None, high=None)
    blocks = []
    for summaries in groups(decoding, "dataset", "model"):
        metric = main_metric(summaries)
        panels, variations = [], []
        for adapted in (False, True):
            rows = summaries.filter(metric=metric, against="base", adapted=adapted)
            curves = [Curve.of(look, rows.filter(strategy=name), cut) for name, look in STRATEGIES.items()]
            panels.append(Curves(curves, f"{ADAPTED[adapted].label}, against base", xlabel, METRICS[metric].label))
            cv = of_pair(variation, summaries).filter(metric=metric, adapted=adapted)
            variations.append(Curve.of(ADAPTED[adapted], cv, cut))
        panels.append(Curves(variations, "Spread of the strategies", xlabel, "Coefficient of variation", "gain"))
        blocks.append(block(summaries, [Row(panels)]))
    return Sheet(blocks)
