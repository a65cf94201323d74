"""Tells what got worse, and where: each setting's samples beside base's, and its quality by subset and by field."""

from collections.abc import Iterator
from typing import Any

import polars as pl

from visual_depth.core.score import Quality
from visual_depth.core.subsets import changes, subset_totals, tested_subsets
from visual_depth.paper import recovery, truncation
from visual_depth.stats.summaries import PAIR
from visual_depth.store.parquet import Row
from visual_depth.study import layout, methods
from visual_depth.study.decision import Decide
from visual_depth.study.job import Rule
from visual_depth.study.layout import table_path
from visual_depth.study.study import Study

STAGES = (methods.STAGE, truncation.STAGE, recovery.STAGE)


class Changes(Decide):
    """Writes both tables for every setting that was compared, and for each recommended cut."""

    rule = "changes"

    @classmethod
    def plan(cls, study: Study) -> dict[str, Any]:
        scores = {stage.name: stage.scores(study) for stage in STAGES}
        answers = methods.STAGE.table_inputs(study, "best_setting") | {"recommendation": [table_path("recommendation")]}
        return cls.on(study, **scores, **answers)

    def run(self) -> None:
        samples, subsets, target = [], list[Row](), self.goal.target
        for keys, quality in self._settings():
            keys |= {"metric": quality.metric, "against": quality.against}
            columns = (pl.lit(value).alias(name) for name, value in keys.items())
            samples.append(changes(quality, keys["setting"]).with_columns(columns).to_arrow())
            subsets += [keys | each.row(target) for each in tested_subsets(subset_totals(quality, keys["setting"]))]
        self.write(self.output("changes"), "changes", samples)
        self.write(self.output("subsets"), "subsets", [subsets])

    def _settings(self) -> Iterator[tuple[Row, Quality]]:
        """Yields each setting's keys, with the quality by the metric that decided on it."""
        compared, scores = set[tuple[str, str, str]](), self.weighted("methods", "methods")
        answers = self.read("best_setting", "best_setting")[*PAIR, "metric"].unique().sort(PAIR)
        for model, dataset, task, metric in answers.rows():
            quality = self.quality(scores, model, dataset, task, metric)
            for label in quality.scores["setting"].drop_nulls().unique(maintain_order=True):
                compared.add((model, dataset, label))
                yield {"model": model, "dataset": dataset, "task": task, "setting": label}, quality
        cuts = self.read("recommendation", "recommendation").drop_nulls("task")
        for model, dataset, task, metric, cut, adapted in cuts[*PAIR, "metric", "cut", "adapted"].rows():
            label, own = f"Cut({cut})" + "+adapter" * adapted, self._scores_of_cuts(model, dataset, adapted)
            is_tried = (pl.col("cut") == cut) & (pl.col("adapted").fill_null(False) == adapted)
            if (model, dataset, label) not in compared and cut < own.select(pl.max("cut")).collect().item():
                own = own.filter(pl.col("control").is_not_null() | is_tried).with_columns(setting=pl.lit(label))
                quality = self.quality(own, model, dataset, task, metric)
                yield {"model": model, "dataset": dataset, "task": task, "setting": label}, quality

    def _scores_of_cuts(self, model: str, dataset: str, adapted: bool) -> pl.LazyFrame:
        """Returns the scores that a recommendation was made from, with truncation's noise floor."""
        of_cuts, of_adapters = (
            self.weighted(stage, stage).filter(model=model, dataset=dataset) for stage in ("truncation", "recovery")
        )
        if not adapted and of_cuts.select(pl.len()).collect().item():
            return of_cuts
        return pl.concat([of_adapters, of_cuts.filter(control="noise_floor")])


RULE = Rule("tables_changes", Changes, layout.tables("changes", "subsets"))
