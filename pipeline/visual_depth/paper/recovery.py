"""Evaluates each trained cut without and with its distilled adapter, on images that training never saw."""

from collections.abc import Iterator

import polars as pl

from visual_depth.core.ask import LabeledRequest, SampleContext
from visual_depth.figures.looks import ADAPTED, AGAINST, GREEN, Look, label_of
from visual_depth.figures.sheet import (
    EVERYTHING,
    Lineup,
    PanelRow,
    Sheet,
    Shown,
    block,
    groups,
    with_controls,
)
from visual_depth.methods.cuts import Cut
from visual_depth.methods.registry import adapter_name
from visual_depth.paper.truncation import AtCuts
from visual_depth.stats.summaries import GAIN_LIMITS, score_columns, summarise_scores
from visual_depth.study.stage import Figure, Stage, Tables
from visual_depth.study.study import Pair, Study
from visual_depth.study.training import adapter_files, needs_training

CAPTION = (
    "Scores at each cut with and without a distilled adapter. The adapter at cut 0 never sees the image, so its level "
    "is what style alone earns. The further panels have the paired gain."
)
GAIN = Look("Paired gain", GREEN)


class Recovery(AtCuts):
    rule = stage = section = "recovery"

    @classmethod
    def inputs_for(cls, study: Study, pair: Pair) -> dict[str, list[str]]:
        cuts = sorted({0, *study.cuts(pair.model, cls.section)})
        return adapter_files(pair, (adapter_name(Cut(cut)) for cut in cuts))

    def requests(self, context: SampleContext) -> Iterator[LabeledRequest]:
        for question in context.questions:
            yield question.base(adapted=False)
            # An adapter that never sees the image shows what style alone earns.
            for control, cut in [("style_only", 0), *((None, cut) for cut in self.cuts)]:
                for adapter in (None, context.model.adapter(Cut(cut))):
                    columns = {"control": control, "cut": cut, "adapted": bool(adapter)}
                    yield question.ask(Cut(cut), columns, adapter=adapter)


class RecoveryTables(Tables):
    def means(self, scores: pl.LazyFrame, keys: list[str]) -> pl.DataFrame:
        return with_paired_gains(super().means(scores, keys), scores, self.seed)


def with_paired_gains(summary: pl.DataFrame, scores: pl.LazyFrame, seed: int) -> pl.DataFrame:
    """Adds to each adapted row its gain over the unadapted model on the same samples."""
    keys = ["control", "cut", "sample", "form"]
    unadapted = scores.filter(~pl.col("adapted")).select(*keys, *score_columns(scores))
    differences = (
        scores.filter("adapted")
        .join(unadapted, on=keys, suffix="_before", nulls_equal=True)
        .with_columns(pl.col(column) - pl.col(f"{column}_before") for column in score_columns(scores))
    )
    on = ["control", "cut", "adapted", "against", "metric"]
    gains = summarise_scores(differences, on[:3], seed, GAIN_LIMITS)
    gains = gains.select(*on, gain="mean", gain_low="low", gain_high="high")
    return summary.join(gains, on=on, how="left", nulls_equal=True, maintain_order="left")


def sheet(recovery: pl.DataFrame, controls: pl.DataFrame, shown: Shown = EVERYTHING) -> Sheet:
    lineup = Lineup.of("cut", recovery, controls)
    table = with_controls(recovery, controls).with_columns(pl.col("adapted").fill_null(False))
    blocks = []
    for summaries, metric in shown.each(groups(table, "dataset")):
        lines = []
        for against, title in AGAINST.items():
            rows = summaries.filter(metric=metric, against=against)
            if against == "truth" and rows.is_empty():
                continue
            scores = {look: rows.filter(adapted=adapted) for adapted, look in ADAPTED.items()}
            gain = rows.filter(adapted=True).with_columns(mean="gain", low="gain_low", high="gain_high")
            lines.append(
                lineup.panels(scores, title, label_of(metric)) * shown.main
                + lineup.panels({GAIN: gain}, title, "Gain from the adapter", "gain") * shown.further
            )
        if lineup.is_single or sum(map(len, lines)) <= 2:
            lines = [[panel for line in lines for panel in line]]
        blocks.append(block(summaries, [PanelRow(line) for line in lines]))
    return Sheet(blocks)


STAGE = Stage(
    Recovery,
    Figure("recovery", sheet, ("recovery", "controls/recovery"), CAPTION, has_more=True),
    RecoveryTables,
    needs_training,
)
