"""Gathers the study into one HTML file. The template escapes every value."""

import os
import shlex
import sys
from base64 import b64encode
from collections import defaultdict
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

import polars as pl
import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined
from pydantic import Field

from visual_depth.config.sections import Section
from visual_depth.data.images import size_of
from visual_depth.data.prompts import Wording
from visual_depth.files import atomic, without_home
from visual_depth.names import COMMAND_VARIABLE
from visual_depth.paper import truncation
from visual_depth.paper.stages import FIGURES, PAPER_STAGES, SCORED, figures_of, left_out, model_cards, stages_of
from visual_depth.report import advice, claims, gallery
from visual_depth.report.losses import Losses, losses_of
from visual_depth.report.summary import Entry, Summary
from visual_depth.report.table_formats import download
from visual_depth.report.terms import TERMS
from visual_depth.store import parquet
from visual_depth.store.parquet import verified
from visual_depth.study import layout, methods
from visual_depth.study.job import Job, Rule
from visual_depth.study.layout import table_path
from visual_depth.study.stage import Figure, pairs_in
from visual_depth.study.study import Study

FORMAT_VERSION = 1
UNKNOWN = "\N{EN DASH}"


class Invocation(Section):
    """How a run was started."""

    command: str
    config: dict[str, Any]
    """The study's config, with every default filled in."""

    @classmethod
    def of_this_process(cls, config: Section) -> Self:
        command = os.environ.get(COMMAND_VARIABLE) or shlex.join(["snakemake", *sys.argv[1:]])
        return cls(command=without_home(command), config=without_home(config.model_dump(mode="json")))


class Report(Job):
    rule = "report"
    version = 5

    stages: list[str]
    left_out: list[str]
    retain: float
    confidence: float
    minimise: str = "latency"
    pairs: list[tuple[str, str]] = []  # noqa: RUF012
    invocation: Invocation | None = Field(default=None, exclude=True)

    @classmethod
    def plan(cls, study: Study) -> dict[str, Any]:
        stages = stages_of(study)
        datasets = sorted({pair.dataset for pair in pairs_in(study, *stages)})
        inputs = {
            "models": model_cards(study),
            **{name: [table_path(name)] for name in ("recommendation", "claims", "controls", "changes", "subsets")},
            **methods.STAGE.table_inputs(study, "best_setting", "method_costs"),
            **truncation.STAGE.table_inputs(study, "truncation"),
            "scores": [path for stage in SCORED.values() for path in stage.scores(study)],
            "figures": [layout.figure(figure.name)["receipt"] for figure in figures_of(study)],
            "samples": [layout.path(layout.SAMPLES, dataset=dataset, split="evaluation") for dataset in datasets],
        }
        return study.config.recommendation.model_dump(include={"retain", "confidence", "minimise"}) | {
            "stages": [stage.name for stage in stages],
            "left_out": left_out(study),
            "pairs": pairs_in(study, *stages),
            "invocation": Invocation.of_this_process(study.config),
            "inputs": inputs,
        }

    def run(self) -> None:
        provenance = self.provenance()
        models = self.read("models", "model")
        layers = dict(models.select("model", "layers").iter_rows())
        tables = {kind: self.read(kind, kind) for kind in ("recommendation", "claims", "controls", "truncation")}
        scores = {path: self.footers[path] for path in self.paths("scores")}
        receipts = {receipt.stem: receipt for receipt in self.paths("figures")}
        best = self.read("best_setting", "best_setting"), self.read("method_costs", "method_costs")
        bar, place = (self.retain, self.confidence), without_home(str(self.root))
        folder = "~/" + shlex.quote(place[2:]) if place.startswith("~/") else shlex.quote(place)
        outcomes = list(Summary(*best, tables["recommendation"], layers, *bar, folder).outcomes(self.pairs))
        outcomes.sort(key=lambda each: each.status != "confirmed")
        galleries, prompts = {}, {}
        for samples in self.paths("samples"):
            dataset, source = samples.parent.name, self.footers[samples].provenance["settings"]
            wording, by_stage = Wording.of(source["entry"]), self._scores_by_stage(dataset)
            named = {each.model: each.setting for each in outcomes if each.dataset == dataset}
            galleries[dataset] = gallery.exhibits(samples, wording, by_stage, named)
            prompts[dataset] = gallery.first_prompts(samples, wording, source["task"], by_stage)
        html = render(
            settings=self.settings,
            outcomes=outcomes,
            losses=list(map(self._losses, outcomes)),
            terms={name: meaning for name, (meaning, *used) in TERMS.items() if not used or receipts.keys() & used},
            embedders=sorted(without_home([*{each.provenance.get("embedder") for each in scores.values()} - {None}])),
            advice=advice.advise(tables["recommendation"], layers),
            unsure_of_letters=advice.unsure_of_letters(tables["controls"], tables["truncation"], layers),
            warnings=advice.warnings(scores),
            lengths=advice.lengths(scores),
            claims=claims.gather(tables["claims"]) if {stage.name for stage in PAPER_STAGES} & set(self.stages) else [],
            figures={
                name: self._figure(figure, receipts[name]) for name, figure in FIGURES.items() if name in receipts
            },
            galleries=galleries,
            prompts=prompts,
            models=without_home(
                {row["model"]: row | provenance["models"].get(row["model"], {}) for row in models.to_dicts()}
            ),
            datasets=without_home(provenance["datasets"]),
            packages=_versions(list(self._makers())),
            invocation=self.invocation,
            date=datetime.now(UTC),
        )
        with atomic(self.output("page")) as draft:
            draft.write_text(html, encoding="utf-8")
        self.write_receipt()

    def _losses(self, answer: Entry) -> Losses | None:
        keys = {"model": answer.model, "dataset": answer.dataset, "setting": answer.setting or ""}
        changes, subsets = (self.scan(name, name).filter(**keys).collect() for name in ("changes", "subsets"))
        samples = self.root / layout.path(layout.SAMPLES, dataset=answer.dataset, split="evaluation")
        return losses_of(changes, subsets, samples) if len(changes) else None

    def _makers(self) -> Iterator[dict[str, Any]]:
        """Returns the provenance of the files that hold what a model gave."""
        for path in self.paths("scores"):
            for name in self.footers[path].provenance["inputs"]:
                if name.startswith("generations/") and (self.root / name).exists():
                    yield parquet.read_footer(self.root / name).provenance
        for model, dataset in self.pairs if "geometry" in self.stages else ():
            measured = self.root / layout.path(layout.MEASUREMENTS, model=model, dataset=dataset, shard=0)
            yield from [parquet.read_footer(measured).provenance] if measured.exists() else ()

    def _scores_by_stage(self, dataset: str) -> dict[str, list[Path]]:
        by_stage = defaultdict(list)
        for path in self.paths("scores"):
            if path.stem == dataset:
                by_stage[path.parent.parent.name].append(path)
        return by_stage

    def _figure(self, figure: Figure, receipt: Path) -> dict[str, Any]:
        drawn = self.footers[receipt].provenance
        for table in drawn["inputs"]:
            verified(self.root / table)
        return {
            "caption": figure.caption,
            **{key: (self.root / path).read_bytes() for key, path in figure.outputs.items() if key.endswith("png")},
            "tables": [download(table, pl.read_parquet(self.root / table, glob=False)) for table in drawn["inputs"]],
            "warnings": drawn.get("warnings", []),
        }


def _versions(makers: list[dict[str, Any]]) -> dict[str, list[str]]:
    found: dict[str, dict[str, None]] = defaultdict(dict)
    for maker in makers:
        for packages in maker.get("made_with") or [maker["packages"]]:
            for name, version in (packages | maker.get("code", {}) | {"the machine": maker.get("machine")}).items():
                found[name] |= {version: None} if version else {}
    return {name: list(versions) for name, versions in found.items() if versions}


RULE = Rule("report_page", Report, layout.REPORT)


def templates(package: str, **options: Any) -> Environment:
    loader = PackageLoader(package)
    return Environment(loader=loader, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True, **options)


def render(**parts: Any) -> str:
    environment = templates(
        "visual_depth.report", autoescape=True, finalize=lambda value: UNKNOWN if value is None else value
    )
    environment.filters |= {"formatted": _formatted, "data_url": _data_url, "yaml": _yaml, "size": size_of}
    return environment.get_template("report.html").render(format_version=FORMAT_VERSION, **parts)


def _formatted(value: float | None, spec: str) -> str:
    return UNKNOWN if value is None else format(value, spec)


def _data_url(file: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{b64encode(file).decode()}"


def _yaml(value: object) -> str:
    return yaml.safe_dump(value, sort_keys=False, allow_unicode=True)
