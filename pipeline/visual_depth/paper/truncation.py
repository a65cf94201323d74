"""Measures how much of its quality a model keeps when only the layers up to a cut see the image tokens."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import polars as pl

from visual_depth.core.ask import LabeledRequest, Question, SampleContext
from visual_depth.figures.curves import Curves
from visual_depth.figures.looks import AGAINST, METRICS, Look, metric_looks
from visual_depth.figures.sheet import (
    EVERYTHING,
    NO_TITLE,
    X_TICKS,
    Lineup,
    PanelRow,
    Sheet,
    Shown,
    block,
    groups,
    with_controls,
    wrapped_rows,
)
from visual_depth.methods.cuts import Cut
from visual_depth.names import BUILT_IN_METRICS, MAIN_METRIC
from visual_depth.stats.summaries import BENCHMARK_TOTALS
from visual_depth.study.experiment import Experiment
from visual_depth.study.stage import Figure, Stage
from visual_depth.study.study import Pair, Study

CAPTION = (
    "Scores when only the layers up to the cut see the image tokens, against the unmodified model (base) and against "
    "the truth. A curve shows use of the image only where it rises above the controls in the grey margin. The further "
    "panels have the other metrics, and how far the first token's distribution moves."
)
# From this many datasets on, each of a single model's stands in a column rather than lying in a row.
COLUMNS_FROM, MOST_ACROSS = 3, 4
SCORE_HEIGHT, DIVERGENCE_HEIGHT = 1.15, 0.7
KL = "first_token_kl"
IN_PAPER = {*MAIN_METRIC.values(), "index_answer_match", "relaxed_accuracy"}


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


def sheet(truncation: pl.DataFrame, controls: pl.DataFrame, shown: Shown = EVERYTHING) -> Sheet:
    lineup = Lineup.of("cut", truncation, controls)
    datasets = list(groups(with_controls(truncation, controls), "dataset"))
    upright = lineup.is_single and len(datasets) >= COLUMNS_FROM
    panels = [_panels(lineup, summaries, shown) for summaries in datasets]
    any_truth, blocks = any(truth for _, truth, _ in panels), []
    for summaries, (base, truth, divergence) in zip(datasets, panels, strict=True):
        if upright:
            # Where only other datasets have a truth, the panel against base takes its room too.
            height = 2 * SCORE_HEIGHT + X_TICKS + NO_TITLE if any_truth and not truth else SCORE_HEIGHT
            rows = _in_a_column(base + truth, height, divergence)
        elif lineup.is_single or len(base + truth + divergence) <= MOST_ACROSS:
            rows = wrapped_rows(base + truth + divergence, MOST_ACROSS)
        else:
            rows = wrapped_rows(base + divergence, MOST_ACROSS) + wrapped_rows(truth, MOST_ACROSS)
        blocks += [block(summaries, rows)] if rows else []
    return Sheet(blocks, MOST_ACROSS if upright else None)


def _panels(lineup: Lineup, summaries: pl.DataFrame, shown: Shown) -> tuple[list[Curves], list[Curves], list[Curves]]:
    """Returns a dataset's panels against base, against the truth, and of the first token's divergence."""
    present = set(summaries["metric"])
    added = sorted(present - {*BUILT_IN_METRICS, *BENCHMARK_TOTALS})
    offered = [name for name in dict.fromkeys([*METRICS, *added, *shown.metrics, KL]) if name in present]
    metrics = shown.among(offered, IN_PAPER)
    base, truth = (_scores(lineup, summaries, against, metrics) for against in AGAINST)
    kl = {Look(""): summaries.filter(metric=KL)}
    return base, truth, lineup.panels(kl, "First token, against base", "KL (nats)", "divergence") * (KL in metrics)


def _in_a_column(scores: list[Curves], height: float, divergence: list[Curves]) -> list[PanelRow]:
    """Stacks a dataset's panels, with their titles beside them and one label of the cuts at the foot."""
    column = [(replace(each, title="", ylabel=each.title), height) for each in scores]
    column += [(replace(each, title="", ylabel="First-token\nKL (nats)"), DIVERGENCE_HEIGHT) for each in divergence]
    return [
        PanelRow([each if place == len(column) else replace(each, xlabel="")], own)
        for place, (each, own) in enumerate(column, 1)
    ]


def _scores(lineup: Lineup, summaries: pl.DataFrame, against: str, metrics: Sequence[str]) -> list[Curves]:
    rows = summaries.filter(against=against)
    looks = metric_looks([name for name in metrics if name != KL])
    series = {look: rows.filter(metric=name) for name, look in looks.items() if name in rows["metric"]}
    if not series:
        return []
    if lineup.is_single:
        return lineup.panels(series, AGAINST[against], "Score" if len(series) > 1 else next(iter(series)).label)
    return [lineup.panels({Look(""): rows}, AGAINST[against], look.label)[0] for look, rows in series.items()]


STAGE = Stage(Truncation, Figure("truncation", sheet, ("truncation", "controls/truncation"), CAPTION, has_more=True))
