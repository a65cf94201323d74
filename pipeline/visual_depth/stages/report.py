"""Gathers the study into one HTML file."""

from visual_depth.figures.captions import CAPTIONS
from visual_depth.report import advice, best, claims, gallery, page
from visual_depth.spec.jobs import Reporting
from visual_depth.store.atomic import atomic
from visual_depth.store.job import Job


def run(job: Job[Reporting]) -> None:
    provenance = job.provenance()
    models = job.read("models", "model")
    layers = dict(models.select("model", "layers").iter_rows())
    tables = {kind: job.read(kind, kind) for kind in ("recommendation", "claims", "controls", "truncation")}
    scores = job.paths("scores")
    drawn = {receipt.stem for receipt in job.paths("figures")}
    html = page.render(
        settings=job.settings.model_dump(),
        answers=best.answers(job.read("best_setting", "best_setting")),
        advice=advice.advise(tables["recommendation"], layers),
        unsure_of_letters=advice.unsure_of_letters(tables["controls"], tables["truncation"], layers),
        claims=claims.gather(tables["claims"]),
        figures=[
            {"name": name, "caption": caption, "png": (job.root / "figures" / f"{name}.png").read_bytes()}
            for name, caption in CAPTIONS.items()
            if name in drawn
        ],
        galleries={
            path.parent.name: gallery.exhibits(path, [each for each in scores if each.stem == path.parent.name])
            for path in job.paths("samples")
        },
        models={row["model"]: row | provenance["models"].get(row["model"], {}) for row in models.to_dicts()},
        datasets=provenance["datasets"],
        packages=provenance["packages"],
    )
    with atomic(job.output("page")) as draft:
        draft.write_text(html, encoding="utf-8")
    job.write_receipt()
