"""Measures how much of its quality a model keeps when only the layers up to a cut see the image tokens."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar

import polars as pl

from visual_depth.core.ask import LabeledRequest, Question, SampleContext
from visual_depth.figures.curves import Curves
from visual_depth.figures.looks import AGAINST, METRICS, Look
from visual_depth.figures.sheet import NO_TITLE, X_TICKS, Lineup, PanelRow, Sheet, block, groups, with_controls
from visual_depth.methods.cuts import Cut
from visual_depth.study.experiment import Experiment
from visual_depth.study.stage import Figure, Stage
from visual_depth.study.study import Pair, Study

CAPTION = (
    "Scores when only the layers up to the cut see the image tokens, against the unmodified model (base) and against "
    "the truth, and how far the first token's distribution moves. A curve shows use of the image only where it rises "
    "above the controls in the grey margin."
)
# From this many datasets on, each of a single model's stands in a column rather than lying in a row.
COLUMNS_FROM, MOST_ACROSS = 3, 4
SCORE_HEIGHT, DIVERGENCE_HEIGHT = 1.15, 0.7


class AtCuts(Experiment):
    section: ClassVar[str]
    """The name of the config's section that lists the experiment's cuts."""

    cuts: list[int]

    @classmethod
    def settings_for(cls, study: Study, pair: Pair) -> dict[str, Any]:
        return {"cuts": study.cuts(pair.model, cls.section)}

    def cuts_and_controls(self, question: Question) -> Iterator[LabeledRequest]:
        yield question.base()
        for cut in self.cuts:
            yield question.ask(Cut(cut), {"cut": cut})
        yield from question.controls()


class Truncation(AtCuts):
    rule = stage = section = "truncation"

    def requests(self, context: SampleContext) -> Iterator[LabeledRequest]:
        for question in context.questions:
            yield from self.cuts_and_controls(question)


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
            rows = [
                PanelRow([replace(panel, title="", xlabel="", ylabel=panel.title)], height) for panel in base + truth
            ]
            rows.append(
                PanelRow([replace(divergence[0], title="", ylabel="First-token\nKL (nats)")], DIVERGENCE_HEIGHT)
            )
        elif lineup.is_single:
            rows = [PanelRow(base + truth + divergence)]
        else:
            rows = [PanelRow(panels) for panels in (base + divergence, truth) if panels]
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


STAGE = Stage(Truncation, Figure("truncation", sheet, ("truncation", "controls/truncation"), CAPTION))
