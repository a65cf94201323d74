"""The two jobs that lead from any settings' scores to an answer: one prices them, and one decides among them."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import polars as pl
import pyarrow.parquet as pq

from visual_depth.config import sections
from visual_depth.core.ask import PromptFormat, Setting
from visual_depth.core.decide import target_of
from visual_depth.core.latency import FEWEST_ROUNDS, USUAL_ROUNDS
from visual_depth.core.price import price
from visual_depth.core.score import Quality, default_metric, quality_of
from visual_depth.core.validity import doubts
from visual_depth.core.verdict import UNTIMED
from visual_depth.files import fingerprint
from visual_depth.scoring.metric import metric_files, named_metric
from visual_depth.stats.noninferiority import QualityTarget
from visual_depth.store.parquet import Row
from visual_depth.study.job import Job
from visual_depth.study.reuse import Reusable
from visual_depth.study.samples import subsets_of
from visual_depth.study.study import Study

PRICED_COLUMNS = {"sample", "image", "form", "control", "setting", "trace", "new_tokens"}


class Price(Reusable, sections.Cost):
    """It runs alone, so that no other job disturbs its timing."""

    cores = "all"

    def priced(
        self, settings: Sequence[Setting], untimed_cuts: Collection[int] = ()
    ) -> tuple[list[Row], dict[str, Any]]:
        """Base's row and the settings', and what their footer must say."""
        draw = self.draw
        vlm = self.backend(draw[0])
        vlm.on_progress = self.counter(min(USUAL_ROUNDS, max(FEWEST_ROUNDS, self.timed_samples)), "timings")
        rows = price(vlm, draw, self._asking_in_full, self._replies(), settings, self.timed_samples, untimed_cuts)
        provenance = self.made_by(vlm.identity)
        if rows[0]["latency_ms"] is None:
            self.say(UNTIMED)
            provenance["untimed"] = True
        return [self.columns | row for row in rows], provenance

    @property
    def _asking_in_full(self) -> PromptFormat:
        """With the replies' own limit, since a server is timed on whole replies."""
        (first, *_) = self.paths("generations")
        return replace(self.prompt_format, max_new_tokens=self.footers[first].provenance["settings"]["max_new_tokens"])

    def stale_reason(self, provenance: Mapping[str, Any]) -> str | None:
        return "the machine was too busy to time it" if provenance.get("untimed") else super().stale_reason(provenance)

    def _replies(self) -> Iterator[Row]:
        for path in self.paths("generations"):
            columns = PRICED_COLUMNS.intersection(self.footers[path].schema.names)
            yield from pq.read_table(path, columns=list(columns)).to_pylist()


class Decide(Job, sections.Recommendation):
    fingerprinted = "the metric"
    megabytes = 8000

    seed: int
    fingerprint: str | None = None

    @property
    def runs_own_code(self) -> bool:
        return self.fingerprint is not None

    @classmethod
    def on(cls, study: Study, **inputs: Sequence[str]) -> dict[str, Any]:
        section = study.config.recommendation
        own = {"seed": study.config.seed, "fingerprint": fingerprint(metric_files(section.metric))}
        return section.model_dump() | own | {"inputs": inputs}

    @property
    def target(self) -> QualityTarget:
        return target_of(self)

    def weighted(self, name: str, stage: str) -> pl.LazyFrame:
        """The inputs of this name, which are the stage's scores."""
        return subsets_of(self).weigh(self.scan(name, "scores")).with_columns(stage=pl.lit(stage))

    def judged(self, scores: pl.LazyFrame, model: str, dataset: str, task: str) -> tuple[Quality, list[str]]:
        """The quality of one model's scores on a dataset, and the doubts about it."""
        scores, origin = scores.filter(model=model, dataset=dataset), self.provenance()["datasets"].get(dataset, {})
        metric = named_metric(self.metric, task) or default_metric(scores, task, origin.get("format"))
        quality = quality_of(scores, metric, dataset)
        own = (footer for path, footer in self.footers.items() if (path.parent.name, path.stem) == (model, dataset))
        warned = [each for footer in own for each in footer.provenance.get("warnings", ())]
        return quality, doubts(quality, self.retain, list(dict.fromkeys(warned)))
