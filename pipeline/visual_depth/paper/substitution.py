"""Tests whether the image or text tokens of one depth can be substituted for those of another."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl
from matplotlib.axes import Axes

from visual_depth.config import sections
from visual_depth.core.ask import LabeledRequest, SampleContext
from visual_depth.figures.curves import Curve, Curves
from visual_depth.figures.looks import MODALITIES, ORANGE, PURPLE, SKY, Look, label_of
from visual_depth.figures.sheet import EVERYTHING, Panel, PanelRow, Sheet, Shown, block, groups, of_pair
from visual_depth.methods.cuts import CONTROLS, Substitute
from visual_depth.scoring.added import Added
from visual_depth.stats.corpus import summarise_corpora
from visual_depth.stats.summaries import IS_INERT, summarise_scores
from visual_depth.study.experiment import Experiment
from visual_depth.study.stage import Batches, Figure, Stage, Tables
from visual_depth.study.study import Pair, Study

CAPTION = (
    "Agreement with the unmodified model when the image or text tokens of a target state are replaced by those of an "
    "earlier source state, by cell and by the gap between them. Image tokens in the last state are never read, so the "
    "curves leave those cells out, with the gaps that only that column has. If another image scores as well as the "
    "right one, the later layers ignore the image."
)
CONTROL_LOOKS = {
    "wrong_donor": Look("Image tokens of another image", SKY, "--"),
    "keep_last": Look("Text, last position kept", ORANGE, "--"),
    "keep_sink": Look("Text, sink kept", PURPLE, ":"),
}
MOST_TICKS = 7


class Substitution(Experiment, sections.Substitution):
    rule = stage = "substitution"

    @classmethod
    def settings_for(cls, study: Study, pair: Pair) -> dict[str, Any]:
        return study.config.substitution.model_dump()

    def requests(self, context: SampleContext) -> Iterator[LabeledRequest]:
        question = context.questions[0]
        yield question.base(cut=None)
        for modality, controls in CONTROLS.items():
            for control in (None, *(controls if self.controls else ())):
                turn = question.turn
                if control == "wrong_donor":
                    if not context.wrong_images:
                        continue
                    turn = replace(turn, donor=context.wrong_images)
                for source, target in substitution_pairs(context.model.layers, self.step):
                    method = Substitute(modality, source, target, control)
                    yield question.ask(method, vars(method), turn=turn)


def substitution_pairs(layers: int, step: int) -> list[tuple[int, int]]:
    """Returns every (source, target) on a grid that always includes the last state."""
    states = sorted({*range(0, layers, step), layers})
    return [(source, target) for target in states for source in states if source < target]


class SubstitutionTables(Tables):
    @classmethod
    def names(cls, stage: str) -> list[str]:
        return [*super().names(stage), "substitution_gaps"]

    def tables(self) -> list[Batches]:
        pairs = zip(self.by_pair, map(self.corpus_metrics, self.paths("results")), strict=True)
        return [*super().tables(), (by_gap(scores, self.seed, metrics).to_arrow() for scores, metrics in pairs)]


def by_gap(scores: pl.LazyFrame, seed: int, corpus_metrics: Sequence[Added] = ()) -> pl.DataFrame:
    """Summarises the substitutions by their gap, target - source, without those that cannot change anything."""
    cells = scores.filter(pl.col("modality").is_not_null(), ~IS_INERT).with_columns(
        gap=pl.col("target") - pl.col("source")
    )
    keys = ["control", "modality", "gap"]
    return pl.concat(
        [summarise_scores(cells, keys, seed), summarise_corpora(cells, keys, corpus_metrics)], how="diagonal"
    )


@dataclass(frozen=True)
class Heatmap:
    cells: pl.DataFrame
    title: str
    score: str
    lowest: float
    highest: float
    xlabel: str = "Target state"

    def looks(self) -> list[Look]:
        return []

    def draw(self, axes: Axes) -> None:
        if self.cells.is_empty():
            Curves([], self.title, self.xlabel, "Source state").draw(axes)
            return
        sources, row = np.unique(self.cells["source"].to_numpy(), return_inverse=True)
        targets, column = np.unique(self.cells["target"].to_numpy(), return_inverse=True)
        grid = np.full((len(sources), len(targets)), np.nan)
        grid[row, column] = self.cells["mean"].to_numpy()
        image = axes.imshow(
            grid, "viridis", vmin=self.lowest, vmax=self.highest, origin="lower", aspect="auto", interpolation="none"
        )
        for axis, states in ((axes.xaxis, targets), (axes.yaxis, sources)):
            # Counted back from the last state, which the grid always has.
            places = np.arange(len(states))[:: -int(np.ceil(len(states) / MOST_TICKS))]
            axis.set_ticks(places, [str(state) for state in states[places]])
        axes.set(title=self.title, xlabel=self.xlabel, ylabel="Source state")
        axes.figure.colorbar(
            image, ax=axes, label=self.score, fraction=0.18, pad=0.04, ticks=[0, self.highest / 2, self.highest]
        )


def sheet(substitution: pl.DataFrame, gaps: pl.DataFrame, shown: Shown = EVERYTHING) -> Sheet:
    pairs = [
        (rows, metric, rows.filter(metric=metric, against="base").drop_nulls("mean"))
        for rows, metric in shown.each(groups(substitution, "dataset", "model"))
    ]
    blocks = []
    for rows, metric, cells in pairs:
        means = [0, 1, *(mean for _, other, own in pairs if other == metric for mean in own["mean"])]
        panels: list[Panel] = [
            Heatmap(
                cells.filter(modality=name),
                f"{MODALITIES[name].label} replaced",
                label_of(metric),
                min(means),
                max(means),
            )
            for name in ("image", "text")
        ]
        curves = _gap_curves(of_pair(gaps, rows).filter(metric=metric, against="base"))
        panels.append(Curves(curves, "Against base, by gap", "Gap (target \N{MINUS SIGN} source)", label_of(metric)))
        blocks.append(block(rows, [PanelRow(panels, 1.6)]))
    return Sheet(blocks)


def _gap_curves(gaps: pl.DataFrame) -> list[Curve]:
    # The other gaps reach only the last state, where text sets the first token alone: the curves would zigzag.
    if shared := gaps.filter(modality="image")["gap"].to_list():
        gaps = gaps.filter(pl.col("gap").is_in(shared))
    own = gaps.filter(pl.col("control").is_null())
    series = {MODALITIES[name]: own.filter(modality=name) for name in ("image", "text")}
    series |= {look: gaps.filter(control=name) for name, look in CONTROL_LOOKS.items()}
    return [Curve.of(look, rows.drop("control"), pl.col("gap")) for look, rows in series.items()]


STAGE = Stage(
    Substitution, Figure("substitution", sheet, ("substitution", "substitution_gaps"), CAPTION), SubstitutionTables
)
