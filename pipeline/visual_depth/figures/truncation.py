"""Each task's scores by cut, against base and the truth, and the first token's divergence."""

from dataclasses import replace

import polars as pl

from visual_depth.figures.blocks import Lineup, block, groups, with_controls
from visual_depth.figures.curves import Curves
from visual_depth.figures.looks import AGAINST, METRICS, Look
from visual_depth.figures.sheet import NO_TITLE, X_TICKS, Row, Sheet

# From this many datasets on, each of a single model's stands in a column rather than lying in a row.
COLUMNS_FROM, MOST_ACROSS = 3, 4
SCORE_HEIGHT, DIVERGENCE_HEIGHT = 1.15, 0.7


def sheet(truncation: pl.DataFrame, controls: pl.DataFrame) -> Sheet:
    lineup = Lineup.of("cut", truncation, controls)
    datasets = list(groups(with_controls(truncation, controls), "dataset"))
    upright = lineup.is_single and len(datasets) >= COLUMNS_FROM
    any_truth = "truth" in truncation["against"]
    blocks = []
    for summaries in datasets:
        base, truth = (_scores(lineup, summaries, against) for against in AGAINST)
        kl = {Look(""): summaries.filter(metric="first_token_kl")}
        divergence = lineup.panels(kl, "First token, against base", "KL (nats)", "divergence")
        if upright:
            # Where only other datasets have a truth, the panel against base takes its room too.
            height = 2 * SCORE_HEIGHT + X_TICKS + NO_TITLE if any_truth and not truth else SCORE_HEIGHT
            rows = [Row([replace(panel, title="", xlabel="", ylabel=panel.title)], height) for panel in base + truth]
            rows.append(Row([replace(divergence[0], title="", ylabel="First-token\nKL (nats)")], DIVERGENCE_HEIGHT))
        elif lineup.is_single:
            rows = [Row(base + truth + divergence)]
        else:
            rows = [Row(panels) for panels in (base + divergence, truth) if panels]
        blocks.append(block(summaries, rows))
    return Sheet(blocks, MOST_ACROSS if upright else None)


def _scores(lineup: Lineup, summaries: pl.DataFrame, against: str) -> list[Curves]:
    rows = summaries.filter(against=against)
    series = {look: rows.filter(metric=name) for name, look in METRICS.items() if name in rows["metric"]}
    if not series:
        return []
    if lineup.is_single:
        return lineup.panels(series, AGAINST[against], "Score")
    return [lineup.panels({Look(""): rows}, AGAINST[against], look.label)[0] for look, rows in series.items()]
