"""Scores by cut with and without the adapter, and the paired gain."""

import polars as pl

from visual_depth.figures.blocks import Lineup, block, groups, main_metric, with_controls
from visual_depth.figures.looks import ADAPTED, AGAINST, GREEN, METRICS, Look
from visual_depth.figures.sheet import Row, Sheet

GAIN = Look("Paired gain", GREEN)


def sheet(recovery: pl.DataFrame, controls: pl.DataFrame) -> Sheet:
    lineup = Lineup.of("cut", recovery, controls)
    table = with_controls(recovery, controls).with_columns(pl.col("adapted").fill_null(False))
    blocks = []
    for summaries in groups(table, "dataset"):
        metric = main_metric(summaries)
        lines = []
        for against, title in AGAINST.items():
            rows = summaries.filter(metric=metric, against=against)
            if against == "truth" and rows.is_empty():
                continue
            scores = {look: rows.filter(adapted=adapted) for adapted, look in ADAPTED.items()}
            gain = rows.filter(adapted=True).with_columns(mean="gain", low="gain_low", high="gain_high")
            lines.append(
                lineup.panels(scores, title, METRICS[metric].label)
                + lineup.panels({GAIN: gain}, title, "Gain from the adapter", "gain")
            )
        if lineup.is_single:
            lines = [[panel for line in lines for panel in line]]
        blocks.append(block(summaries, [Row(line) for line in lines]))
    return Sheet(blocks)
