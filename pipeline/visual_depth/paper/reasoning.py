"""Asks for a direct answer and a reasoning chain at each cut, and measures how each of its sections degrades."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import polars as pl

from visual_depth.core.ask import LabeledRequest, Question, SampleContext
from visual_depth.data.prompts import chain_sections
from visual_depth.figures.looks import AGAINST, BLUE, GREEN, INK, METRICS, ORANGE, PURPLE, Look
from visual_depth.figures.sheet import Lineup, Sheet, block, groups, with_controls, wrapped_rows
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
ANSWERS = {"answer": Look("Direct answer", INK), "conclusion": Look("Chain's conclusion", BLUE, "--")}


class Reasoning(AtCuts):
    rule = stage = section = "reasoning"
    minutes = 120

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


STAGE = Stage(
    Reasoning, Figure("reasoning", sheet, ("reasoning", "controls/reasoning"), CAPTION), unsuited=_needs_choices
)
