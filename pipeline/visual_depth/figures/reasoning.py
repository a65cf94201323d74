"""How each section of a chain degrades with the cut, and direct answers against chains."""

import polars as pl

from visual_depth.figures.blocks import Lineup, block, groups, with_controls
from visual_depth.figures.looks import AGAINST, BLUE, GREEN, INK, METRICS, ORANGE, PURPLE, Look
from visual_depth.figures.sheet import Sheet, wrapped_rows

SECTIONS = {
    "summary": Look("Summary", GREEN),
    "caption": Look("Caption", ORANGE, "--"),
    "reasoning": Look("Reasoning", PURPLE, "-."),
}
ANSWERS = {"answer": Look("Direct answer", INK), "conclusion": Look("Chain's conclusion", BLUE, "--")}


def sheet(reasoning: pl.DataFrame, controls: pl.DataFrame) -> Sheet:
    lineup = Lineup.of("cut", reasoning, controls)
    blocks = []
    for summaries in groups(with_controls(reasoning, controls), "dataset"):
        sections, answers = [], []
        for metric in ("semantic_similarity", "bleu", "rougeL"):
            series = _by_section(summaries.filter(metric=metric, against="base"), SECTIONS)
            sections += lineup.panels(series, AGAINST["base"], METRICS[metric].label)
        for against, ylabel in (("base", "Same choice"), ("truth", "Accuracy")):
            rows = summaries.filter(metric="choice_match", against=against)
            if not rows.is_empty():
                answers += lineup.panels(_by_section(rows, ANSWERS), AGAINST[against], ylabel)
        unparsed = summaries.filter(pl.col("control").is_null(), metric="unparsed_rate")
        chain = SECTIONS | {"conclusion": ANSWERS["conclusion"]}
        answers += lineup.panels(_by_section(unparsed, chain), "Unparsed", "Share of samples")
        blocks.append(block(summaries, wrapped_rows(sections, 6) + wrapped_rows(answers, 6)))
    return Sheet(blocks)


def _by_section(rows: pl.DataFrame, looks: dict[str, Look]) -> dict[Look, pl.DataFrame]:
    # Chance has no section: it holds for them all.
    return {look: rows.filter(pl.col("section").fill_null(name) == name) for name, look in looks.items()}
