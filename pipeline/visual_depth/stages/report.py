"""Gathers the study into one HTML file."""

from visual_depth.figures.captions import CAPTIONS
from visual_depth.report import advice, claims, gallery, page
from visual_depth.stages.job import Job
from visual_depth.store.atomic import atomic


def run(job: Job) -> None:
    provenance = job.provenance()
    models = job.read("models/*.parquet", "model")
    layers = dict(models.select("model", "layers").iter_rows())
    tables = {
        kind: job.read(f"tables/{kind}.parquet", kind)
        for kind in ("recommendation", "claims", "controls", "truncation")
    }
    scores = job.paths("scores/truncation/*/*.parquet")
    html = page.render(
        settings=job.settings,
        looks=job.footers[job.paths("tables/recommendation.parquet")[0]].provenance.get("settings", {}).get("looks", 1),
        advice=advice.advise(tables["recommendation"], layers),
        unsure_of_letters=advice.unsure_of_letters(tables["controls"], tables["truncation"], layers),
        claims=claims.gather(tables["claims"]),
        figures=[
            {"name": name, "caption": caption, "png": path.read_bytes()}
            for name, caption in CAPTIONS.items()
            for path in job.paths(f"figures/{name}.png")
        ],
        galleries={
            path.parent.name: gallery.exhibits(path, [each for each in scores if each.stem == path.parent.name])
            for path in job.paths("samples/*/evaluation.parquet")
        },
        models={row["model"]: row | provenance["models"].get(row["model"], {}) for row in models.to_dicts()},
        datasets=provenance["datasets"],
        packages=provenance["packages"],
    )
    with atomic(job.outputs[0]) as draft:
        draft.write_text(html, encoding="utf-8")
