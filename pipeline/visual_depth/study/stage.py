"""A stage of a study: who takes part in it, the job that runs the model, its tables and its figure."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow as pa
from pydantic import Field

from visual_depth.config.figures import FigureOptions
from visual_depth.config.metrics import AddedMetric
from visual_depth.errors import InputError
from visual_depth.figures.sheet import Sheet, Shown
from visual_depth.files import fingerprint
from visual_depth.scoring.added import Added
from visual_depth.stats import summaries
from visual_depth.stats.corpus import summarise_corpora
from visual_depth.stats.summaries import IS_VARIANT, summarise_totals
from visual_depth.store import parquet
from visual_depth.store.parquet import Row
from visual_depth.store.schemas import ADDED, SCHEMAS, VARIANT_KEYS
from visual_depth.study import layout
from visual_depth.study.experiment import Experiment, Shard
from visual_depth.study.job import Job, Rule
from visual_depth.study.layout import table_path
from visual_depth.study.samples import benchmark_of, subsets_of
from visual_depth.study.study import Pair, Study

Batches = Iterable[pa.Table | list[Row]]


def all_rows(job: Job) -> Iterator[pa.Table]:
    return (group for path in job.paths("results") for group in parquet.row_groups(path))


class Tables(Job):
    """Gathers every model's and dataset's scores for one stage. A subclass may sum them up in more ways."""

    rule = "tables"
    version = 5

    stage: str
    seed: int
    tolerance: float | None = None

    @classmethod
    def names(cls, stage: str) -> list[str]:
        """Returns the names of its tables: the summary, the samples, the controls, and a subclass's own."""
        return [stage, f"{stage}_samples", f"controls/{stage}"]

    @classmethod
    def plan(cls, study: Study, stage: "Stage") -> dict[str, Any]:
        stage.check_runs(study)
        return {"stage": stage.name, "seed": study.config.seed, "inputs": {"results": stage.scores(study)}}

    def run(self) -> None:
        added = sorted({name for footer in self.footers.values() for name in footer.provenance.get(ADDED, ())})
        for name, batches in zip(self.names(self.stage), self.tables(), strict=True):
            # A table's kind is the first part of its name.
            self.write(
                self.root / table_path(name), name.partition("/")[0], batches, **({ADDED: added} if added else {})
            )

    def tables(self) -> list[Batches]:
        """Returns its tables, in the order of their `names`."""
        controls = self.summary.filter(~IS_VARIANT).with_columns(stage=pl.lit(self.stage))
        controls = pl.concat([pl.DataFrame(SCHEMAS["controls"].empty_table()), controls], how="diagonal_relaxed")
        samples = (rows.filter(rows["control"].is_null()) for rows in all_rows(self))
        return [[self.variants().to_arrow()], samples, [controls.to_arrow()]]

    def variants(self) -> pl.DataFrame:
        return self.summary.filter(IS_VARIANT)

    @cached_property
    def by_pair(self) -> list[pl.LazyFrame]:
        """The weighted scores of each model and dataset, but for the metrics of a corpus, which have no mean."""
        subsets, found = subsets_of(self), []
        for path in self.paths("results"):
            whole = [each.name + against for each in self.corpus_metrics(path) for against in ("", "_truth")]
            found.append(subsets.weigh(pl.scan_parquet(path, glob=False).drop(whole)))
        return found

    def corpus_metrics(self, scores: Path) -> list[Added]:
        provenance = self.footers[scores].provenance
        entries = provenance["settings"]["metrics"] if ADDED in provenance else ()
        return [Added(AddedMetric(**each)) for each in entries if each["name"] in provenance["corpus_metrics"]]

    @cached_property
    def summary(self) -> pl.DataFrame:
        """The summary of the variants and the controls."""
        return self.summarised(self.by_pair)

    def summarised(self, by_pair: Iterable[pl.LazyFrame]) -> pl.DataFrame:
        """Summarises some rows of each model's and dataset's scores by every metric."""
        keys, parts = ["control", *VARIANT_KEYS[self.stage]], []
        for path, scores in zip(self.paths("results"), by_pair, strict=True):
            means = self.means(scores, keys)
            totals = summarise_totals(scores, keys, self.seed, benchmark_of(self, path.stem))
            parts += [
                means,
                totals,
                summarise_corpora(scores, keys, self.corpus_metrics(path)),
                summaries.chance(scores, means, self.seed),
            ]
        return pl.concat(parts, how="diagonal")

    def means(self, scores: pl.LazyFrame, keys: list[str]) -> pl.DataFrame:
        return summaries.summarise_scores(scores, keys, self.seed)


class Gather(Job):
    """One table with all the rows of some files."""

    rule, version = Tables.rule, Tables.version

    seed: int

    @classmethod
    def plan(cls, study: Study, files: Callable[[Study], list[str]]) -> dict[str, Any]:
        return {"seed": study.config.seed, "inputs": {"results": files(study)}}

    def run(self) -> None:
        self.write(self.output(), self.output().stem, all_rows(self))


@dataclass(frozen=True)
class Figure:
    name: str
    sheet: Callable[..., Sheet]
    tables: tuple[str, ...]
    """What `sheet` takes, in order."""
    caption: str
    """How to read it."""
    optional: Mapping[str, "Stage"] = field(default_factory=dict)
    """The tables that it is drawn without where their stage does not run."""
    is_of_a_schedule: bool = False
    """Whether it is drawn only if the study's schedule fills its tables."""
    has_more: bool = False
    """Whether it has further panels than the paper's figure, which go to a second file."""

    @property
    def outputs(self) -> layout.Outputs:
        return layout.figure(self.name, self.has_more)


class Draw(Job, FigureOptions):
    rule = "figure"
    version = 5
    fingerprinted = "the style's file"

    name: str
    style: list[str] = []  # noqa: RUF012
    fingerprint: str | None = None
    figure: Any = Field(default=None, exclude=True)

    @staticmethod
    def style_of(study: Study) -> dict[str, Any]:
        if not (style := study.config.figures.style):
            return {}
        from visual_depth.figures.styles import style_files

        return {"style": style, "fingerprint": fingerprint(style_files(style))}

    @classmethod
    def plan(cls, study: Study, figure: Figure) -> dict[str, Any]:
        present = [name for name in figure.tables if name not in figure.optional or figure.optional[name].pairs(study)]
        inputs = {key: [path] for key, path in layout.tables(*present).items()}
        options = study.config.figures.of(figure.name).model_dump() | cls.style_of(study)
        return {"name": figure.name, "figure": figure, "inputs": inputs, **options}

    def run(self) -> None:
        from visual_depth.figures.render import save  # Only this needs matplotlib's backends and fonts.

        chosen = [
            pl.col(key).is_in(names) for key, names in (("model", self.models), ("dataset", self.datasets)) if names
        ]
        tables = [self.read(layout.key_of_table(name), name.partition("/")[0]) for name in self.figure.tables]
        tables, warnings = [table.filter(True, *chosen) for table in tables], []
        for part in ("", "more_") if self.figure.has_more else ("",):
            sheet = self.figure.sheet(*tables, shown=Shown(self.metrics or (), main=not part, further=bool(part)))
            paths = [self.output(part + suffix) for suffix in ("png", "pdf")]
            warnings.append(save(replace(sheet, width=self.width), paths, self.style).warning)
        for warning in (warnings := list(filter(None, dict.fromkeys(warnings)))):
            self.say(f"warning: {warning}")
        self.write_receipt(warnings=warnings)


def suits_all(study: Study, pair: Pair) -> str | None:
    return None


@dataclass(frozen=True)
class Stage:
    job: type[Shard]
    figure: Figure
    tables: type[Tables] = Tables
    unsuited: Callable[[Study, Pair], str | None] = suits_all
    """Why a model and a dataset cannot take part, if they cannot."""
    more_rules: tuple[Rule, ...] = ()
    more_figures: tuple[Figure, ...] = ()
    rule_of_replies: str | None = None
    """The name of the rule that runs its `job`, if that is not the stage's own."""

    @property
    def name(self) -> str:
        return self.job.stage

    @property
    def figures(self) -> list[Figure]:
        return [self.figure, *self.more_figures]

    @property
    def rules(self) -> list[Rule]:
        name, names = self.name, self.tables.names(self.name)
        replies = Rule(self.rule_of_replies or name, self.job, layout.generations(name))
        tables = Rule(f"tables_{names[0]}", self.tables, layout.tables(*names), (self,))
        drawn = [Rule(f"fig_{each.name}", Draw, each.outputs, (each,)) for each in self.figures]
        return [*[replies] * issubclass(self.job, Experiment), *self.more_rules, tables, *drawn]

    def takes_part(self, study: Study, pair: Pair) -> bool:
        return study.is_chosen(pair, self.name) and not self.why_not(study, pair)

    def why_not(self, study: Study, pair: Pair) -> str | None:
        return (self.name != "methods" and study.models[pair.model].why_no_insides) or self.unsuited(study, pair)

    def pairs(self, study: Study) -> list[Pair]:
        return [pair for pair in study.pairs if self.takes_part(study, pair)]

    def check_runs(self, study: Study) -> None:
        if not self.pairs(study):
            reasons = {self.why_not(study, pair) or "see `stages`" for pair in study.pairs}
            raise InputError(f"no model and dataset take part in {self.name}: {'; '.join(sorted(reasons))}")

    def scores(self, study: Study) -> list[str]:
        return [layout.path(layout.SCORES, stage=self.name, **pair._asdict()) for pair in self.pairs(study)]

    def table_inputs(self, study: Study, *names: str) -> dict[str, list[str]]:
        """Returns these tables of the stage as a job's inputs, or none if the stage does not run."""
        return {name: [table_path(name)] for name in names if self.pairs(study)}


def pairs_in(study: Study, *stages: Stage) -> list[Pair]:
    """Returns the models and datasets that take part in any of the stages."""
    return [pair for pair in study.pairs if any(stage.takes_part(study, pair) for stage in stages)]
