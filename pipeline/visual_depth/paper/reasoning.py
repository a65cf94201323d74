"""Asks for a direct answer and a reasoning chain at each cut, and measures how each of its sections degrades."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import polars as pl

from visual_depth.core.ask import LabeledRequest, Question, SampleContext
from visual_depth.data.prompts import chain_sections
from visual_depth.figures.looks import AGAINST, BLUE, GREEN, INK, ORANGE, PURPLE, Look, label_of
from visual_depth.figures.sheet import EVERYTHING, Lineup, Sheet, Shown, block, groups, with_controls, wrapped_rows
from visual_depth.names import BUILT_IN_METRICS, PROSE_METRICS
from visual_depth.paper.truncation import AtCuts
from visual_depth.requests import Chain
from visual_depth.scoring.answers import TAG
from visual_depth.study.stage import Figure, Stage
from visual_depth.study.study import Pair, Study

CAPTION = (
    "How closely each section of a chain follows the unmodified model's at each cut, and direct answers against the "
    "chain's conclusions. Read both beside the controls in the grey margin, and beside the share of sections that "
    "could not be parsed."
)
SECTIONS = {
    "summary": Look("Summary", GREEN),
    "caption": Look("Caption", ORANGE, "--"),
    "reasoning": Look("Reasoning", PURPLE, "-."),
}
IN_PAPER = ("semantic_similarity", "choice_match")
ANSWERS = {"answer": Look("Direct answer", INK), "conclusion": Look("Chain's conclusion", BLUE, "--")}


class Reasoning(AtCuts):
    rule = stage = section = "reasoning"

    staged: bool
    section_tokens: int

    @classmethod
    def settings_for(cls, study: Study, pair: Pair) -> dict[str, Any]:
        return study.config.reasoning.model_dump() | super().settings_for(study, pair)

    def requests(self, context: SampleContext) -> Iterator[LabeledRequest]:
        if not context.sample.choices:
            return
        for asked in self.cuts_and_controls(Question(context, "letter")):
            yield asked._replace(columns={**asked.columns, "regime": "direct", "section": "answer"})
        chain = Chain(tuple(chain_sections(self.section_tokens)), TAG.pattern, self.staged)
        for asked in self.cuts_and_controls(Question(context, "chain")):
            request = replace(asked.request, strategy=chain, reference=None)
            yield asked._replace(columns={**asked.columns, "regime": "chain"}, request=request)


def _needs_choices(study: Study, pair: Pair) -> str | None:
    return None if study.datasets[pair.dataset].survey.task == "choice" else "its task is not `choice`"


def sheet(reasoning: pl.DataFrame, controls: pl.DataFrame, shown: Shown = EVERYTHING) -> Sheet:
    lineup = Lineup.of("cut", reasoning, controls)
    blocks = []
    for summaries in groups(with_controls(reasoning, controls), "dataset"):
        added = sorted(set(summaries["metric"]) - set(BUILT_IN_METRICS))
        of_text = list(
            dict.fromkeys(
                [
                    "semantic_similarity",
                    "bleu",
                    "rougeL",
                    *added,
                    *(each for each in shown.metrics if each in PROSE_METRICS),
                ]
            )
        )
        metrics, panels = shown.among([*of_text, "choice_match", "unparsed_rate"], IN_PAPER), []
        lines = []
        for metric in (name for name in metrics if name in of_text):
            series = _by_section(summaries.filter(metric=metric, against="base"), SECTIONS)
            lines.append(lineup.panels(series, AGAINST["base"], label_of(metric)))
        for against, ylabel in (("base", "Same choice"), ("truth", "Accuracy")) * ("choice_match" in metrics):
            if not (rows := summaries.filter(metric="choice_match", against=against)).is_empty():
                panels += lineup.panels(_by_section(rows, ANSWERS), AGAINST[against], ylabel)
        lines.append(panels)
        if "unparsed_rate" in metrics:
            unparsed = summaries.filter(pl.col("control").is_null(), metric="unparsed_rate")
            chain = SECTIONS | {"conclusion": ANSWERS["conclusion"]}
            lines.append(lineup.panels(_by_section(unparsed, chain), "Unparsed", "Share of samples"))
        if lineup.is_single:
            lines = [[panel for line in lines for panel in line]]
        blocks.append(
            block(summaries, [row for line in lines for row in wrapped_rows(line, 3 if lineup.is_single else 4)])
        )
    return Sheet(blocks)


def _by_section(rows: pl.DataFrame, looks: dict[str, Look]) -> dict[Look, pl.DataFrame]:
    # Chance has no section: it holds for them all.
    return {look: rows.filter(pl.col("section").fill_null(name) == name) for name, look in looks.items()}


STAGE = Stage(
    Reasoning,
    Figure("reasoning", sheet, ("reasoning", "controls/reasoning"), CAPTION, has_more=True),
    unsuited=_needs_choices,
)
