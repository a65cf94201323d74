"""Runs each decoding strategy at each trained cut, without and with its adapter, and measures how they differ."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import polars as pl

from visual_depth.config import sections
from visual_depth.core.ask import LabeledRequest, SampleContext
from visual_depth.data.sample import Sample
from visual_depth.figures.curves import Curve, Curves
from visual_depth.figures.looks import ADAPTED, GREEN, INK, ORANGE, PURPLE, SKY, Look, label_of
from visual_depth.figures.sheet import EVERYTHING, X_LABELS, Block, PanelRow, Sheet, Shown, block, groups, of_pair
from visual_depth.methods.cuts import Cut
from visual_depth.methods.registry import adapter_name
from visual_depth.names import MAIN_METRIC, OUTPUT_METRICS, STRATEGIES
from visual_depth.paper.truncation import AtCuts
from visual_depth.requests import Beams, Greedy, Sampling, Strategy
from visual_depth.stats.summaries import PAIR
from visual_depth.study.stage import Batches, Figure, Stage, Tables
from visual_depth.study.study import Pair, Study
from visual_depth.study.training import adapter_files, needs_training

CAPTION = (
    "Agreement with the unmodified model's greedy output under five strategies, without and with the adapter. The "
    "lower the coefficient of variation, the less the strategy matters. The claim is judged on the pooled datasets."
)
LOOKS = {
    "greedy": Look("Greedy", INK),
    "beam": Look("Beam", SKY, "--"),
    "nucleus": Look("Nucleus", GREEN, "-."),
    "top_k": Look("Top-k", ORANGE),
    "temperature": Look("Temperature", PURPLE, ":"),
}


class Decoding(AtCuts, sections.Decoding):
    rule = stage = "decoding"
    section = "recovery"

    @classmethod
    def settings_for(cls, study: Study, pair: Pair) -> dict[str, Any]:
        return study.config.decoding.model_dump() | super().settings_for(study, pair)

    @classmethod
    def inputs_for(cls, study: Study, pair: Pair) -> dict[str, list[str]]:
        return adapter_files(pair, (adapter_name(Cut(cut)) for cut in study.cuts(pair.model, cls.section)))

    def requests(self, context: SampleContext) -> Iterator[LabeledRequest]:
        question = context.written
        yield question.base(adapted=False, strategy="greedy")
        for adapted, cut in product((False, True), self.cuts):
            adapter = context.model.adapter(Cut(cut)) if adapted else None
            for name, repeat, strategy in self._strategies(context.sample):
                columns = {"cut": cut, "adapted": adapted, "strategy": name, "repeat": repeat}
                yield question.ask(Cut(cut), columns, strategy=strategy, adapter=adapter)

    def _strategies(self, sample: Sample) -> Iterator[tuple[str, int, Strategy]]:
        length = sample.longest_reply(self.max_new_tokens)
        yield "greedy", 0, Greedy(length)
        yield "beam", 0, Beams(length, self.beams)
        for repeat in range(self.repeats):
            seed = f"{self.seed}/{sample.id}/{repeat}"
            yield "nucleus", repeat, Sampling(length, seed, top_p=self.top_p)
            yield "top_k", repeat, Sampling(length, seed, top_k=self.top_k)
            yield "temperature", repeat, Sampling(length, seed, temperature=self.temperature)


class DecodingTables(Tables):
    @classmethod
    def names(cls, stage: str) -> list[str]:
        return [*super().names(stage), "stability"]

    def tables(self) -> list[Batches]:
        return [*super().tables(), [variation(self.variants()).to_arrow()]]


def variation(decoding: pl.DataFrame) -> pl.DataFrame:
    """Returns the coefficient of variation over the strategies' mean agreements with base."""
    agreements = decoding.filter(
        ~pl.col("metric").is_in(OUTPUT_METRICS), pl.col("strategy").is_in(STRATEGIES), against="base"
    )
    means = pl.col("mean")
    return agreements.group_by(*PAIR, "cut", "adapted", "metric", maintain_order=True).agg(
        cv=pl.when(means.mean() != 0).then(means.std(ddof=0) / means.mean())
    )


def sheet(decoding: pl.DataFrame, stability: pl.DataFrame, shown: Shown = EVERYTHING) -> Sheet:
    xlabel, cut = X_LABELS["cut"][0], pl.col("cut")
    spread = stability.with_columns(mean="cv", low=None, high=None, n=None)
    blocks = []
    for summaries, metric in shown.each(groups(decoding, "dataset", "model")):
        panels, variations = [], []
        for adapted in (False, True):
            rows = summaries.filter(metric=metric, against="base", adapted=adapted)
            curves = [Curve.of(look, rows.filter(strategy=name), cut) for name, look in LOOKS.items()]
            panels.append(Curves(curves, f"{ADAPTED[adapted].label}, against base", xlabel, label_of(metric)))
            cv = of_pair(spread, summaries).filter(metric=metric, adapted=adapted)
            variations.append(Curve.of(ADAPTED[adapted], cv, cut))
        panels.append(Curves(variations, "Spread of the strategies", xlabel, "Coefficient of variation", "gain"))
        blocks.append(block(summaries, [PanelRow(panels)]))
    return Sheet([*blocks, *(_pooled(rows) for rows in groups(decoding, "model") if rows["dataset"].n_unique() > 1)])


def pooled_variation(decoding: pl.DataFrame) -> pl.DataFrame:
    """Returns one model's coefficients of variation with its datasets pooled, on which the claim is judged."""
    agreements = decoding.filter(pl.col("metric") == pl.col("task").replace_strict(MAIN_METRIC), against="base")
    means = agreements.group_by("model", "against", "cut", "adapted", "strategy", maintain_order=True).agg(
        mean=(pl.col("mean") * pl.col("n")).sum() / pl.col("n").sum()
    )
    return variation(means.with_columns(dataset=pl.lit(""), task=pl.lit(""), metric=pl.lit("")))


def _pooled(decoding: pl.DataFrame) -> Block:
    spread = pooled_variation(decoding).with_columns(mean="cv", low=None, high=None, n=None)
    curves = [Curve.of(ADAPTED[adapted], spread.filter(adapted=adapted), pl.col("cut")) for adapted in (False, True)]
    panel = Curves(curves, "Spread of the strategies", X_LABELS["cut"][0], "Coefficient of variation", "gain")
    return Block("All datasets pooled", decoding["model"][0], [PanelRow([panel])])


STAGE = Stage(Decoding, Figure("decoding", sheet, ("decoding", "stability"), CAPTION), DecodingTables, needs_training)
