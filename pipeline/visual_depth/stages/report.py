"""Gathers the study into one HTML file."""

from collections import defaultdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import polars as pl

from visual_depth.data.prompts import Wording
from visual_depth.figures.captions import CAPTIONS
from visual_depth.files import atomic
from visual_depth.report import advice, best, checks, claims, gallery, page
from visual_depth.report.downloads import download
from visual_depth.spec.jobs import Reporting
from visual_depth.store.job import Job
from visual_depth.store.parquet import verified


def run(job: Job[Reporting]) -> None:
    provenance = job.provenance()
    models = job.read("models", "model")
    layers = dict(models.select("model", "layers").iter_rows())
    tables = {kind: job.read(kind, kind) for kind in ("recommendation", "claims", "controls", "truncation")}
    scores = {path: job.footers[path] for path in job.paths("scores")}
    receipts = {receipt.stem: receipt for receipt in job.paths("figures")}
    galleries, prompts = {}, {}
    for samples in job.paths("samples"):
        dataset, draw = samples.parent.name, job.footers[samples].provenance["settings"]
        wording, by_stage = Wording.of(draw["entry"]), _scores_by_stage(job, dataset)
        galleries[dataset] = gallery.exhibits(samples, wording, by_stage)
        prompts[dataset] = gallery.first_prompts(samples, wording, draw["task"], by_stage)
    html = page.render(
        settings=job.settings.model_dump(),
        answers=best.answers(job.read("best_setting", "best_setting")),
        advice=advice.advise(tables["recommendation"], layers),
        unsure_of_letters=advice.unsure_of_letters(tables["controls"], tables["truncation"], layers),
        warnings=checks.warnings(scores),
        lengths=checks.lengths(scores),
        claims=claims.gather(tables["claims"]),
        figures={name: _figure(job, name, receipts[name]) for name in CAPTIONS if name in receipts},
        galleries=galleries,
        prompts=prompts,
        models={row["model"]: row | provenance["models"].get(row["model"], {}) for row in models.to_dicts()},
        datasets=provenance["datasets"],
        packages=provenance["packages"],
        invocation=job.invocation,
        date=datetime.now(UTC),
    )
    with atomic(job.output("page")) as draft:
        draft.write_text(html, encoding="utf-8")
    job.write_receipt()


def _scores_by_stage(job: Job[Reporting], dataset: str) -> dict[str, list[Path]]:
    by_stage = defaultdict(list)
    for path in job.paths("scores"):
        if path.stem == dataset:
            by_stage[path.parent.parent.name].append(path)
    return by_stage


def _figure(job: Job[Reporting], name: str, receipt: Path) -> dict[str, Any]:
    drawn = job.footers[receipt].provenance
    for table in drawn["inputs"]:
        verified(job.root / table)
    return {
        "caption": CAPTIONS[name],
        "png": (job.root / "figures" / f"{name}.png").read_bytes(),
        "tables": [download(table, pl.read_parquet(job.root / table, glob=False)) for table in drawn["inputs"]],
        "warnings": drawn.get("warnings", []),
    }
