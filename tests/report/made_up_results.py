"""A small results folder, and the report's job on it."""

import io
from collections import defaultdict
from pathlib import Path

from PIL import Image

from visual_depth.names import MAIN_METRIC
from visual_depth.paper.stages import FIGURES
from visual_depth.report.page import Invocation, Report
from visual_depth.store import parquet
from visual_depth.study import layout
from visual_depth.study.stage import Draw

MODEL, LAYERS = "smol v1.5", 6
MARKUP = "</td></script><img src=x onerror=\"document.title='run'\"><b>{{ 7 * 7 }}</b> &amp; é\n  猫"
PROVENANCE = {
    "inputs": {},
    "models": {MODEL: {"source": f"~/{MARKUP}", "dtype": "float32", "fingerprint": "beef"}},
    "datasets": {"photos": {"format": "folder", "fingerprint": "f00d"}, "shapes": {}},
}
TASKS = {"photos": "caption", "shapes": "choice"}
ENTRIES = {"photos": {"prompt": "Describe it.", "system": "Be brief."}, "shapes": {"prompt": None}}
INVOCATION = Invocation(command="visual-depth run --config 'my study.yaml'", config={"seed": 7, "results": MARKUP})
SETTINGS = {
    "stages": ["geometry", "truncation"],
    "left_out": ["recovery"],
    "pairs": [(MODEL, "photos"), (MODEL, "shapes")],
    "retain": 0.9,
    "confidence": 0.975,
}
ADVICE = {
    "model": MODEL,
    "dataset": "photos",
    "task": "caption",
    "cut": 4,
    "adapted": False,
    "metric": "semantic_similarity",
    "against": "base",
    "retained": 0.987,
    "low": 0.951,
    "confirmed": True,
    "flops_saved": 0.21,
    "cache_saved": 0.33,
    "n": 20,
    "stabilisation_cut": 2,
    "stabilisation_retained": 0.412,
    "vtw_cut": 5,
    "vtw_retained": 0.995,
    "note": "Confirmed on held-out images.",
}
ALL_TASKS = ADVICE | {"dataset": "all tasks", "task": None, "note": "The deepest cut is needed by photos."}
FASTV = {"runs_in": "visual-depth", "setting": "FastV(0.25)", "recommended": True, "latency_saved": 0.21}
INTERVAL = {"latency_saved_low": 0.05, "latency_saved_high": 0.5}
PRICE = {
    "model": MODEL,
    "dataset": "photos",
    "setting": "FastV(0.25)",
    "entry": '{"use": "FastV", "share": 0.25, "layer": 2}',
}
BEST = {
    "tables/best_setting.parquet": ("best_setting", [ADVICE | FASTV | INTERVAL]),
    "tables/method_costs.parquet": ("method_costs", [PRICE]),
}
CLAIM = {"model": MODEL, "dataset": "photos", "statistic": "A difference", "n": 20, "ran": True}


def png(colour, size=(900, 600)):
    file = io.BytesIO()
    Image.new("RGB", size, colour).save(file, "PNG")
    return file.getvalue()


def sample(name, question="", images=1, truth=(), choices=()):
    pictures = [png("teal")] * images
    return {"sample": name, "question": question, "truth": truth, "choices": choices, "images": pictures}


def outputs(dataset, name, form, by_cut, **controls):
    shared = {"model": MODEL, "dataset": dataset, "task": TASKS[dataset], "sample": name, "form": form}
    rows = [shared | {"cut": cut, "text": text} for cut, text in by_cut.items()]
    rows += [shared | {"cut": LAYERS, "control": control, "text": text} for control, text in controls.items()]
    return [row | {MAIN_METRIC[row["task"]]: float(row["text"] == controls["base"])} for row in rows]


def letter_mass(mean, **keys):
    return {"model": MODEL, "dataset": "shapes", "metric": "letter_mass", "mean": mean, "cut": LAYERS} | keys


def files():
    """Path -> (kind, rows), and perhaps more for its footer."""
    captions = dict(enumerate(["", MARKUP, "A cat.", "A cat.", "A dog.", "A dog.", "A dog."]))
    photos = [
        row
        for index in range(20)
        for row in outputs("photos", f"p{index:02}", "caption", captions, base="A dog.", no_image="A man.")
    ]
    shapes = outputs("shapes", MARKUP, "index_answer", {0: "(A) no", 3: "(B) yes", 6: "(B) yes"}, base="(B) yes")
    shapes += outputs("shapes", MARKUP, "letter", {0: "B", 3: "A", 6: "B"}, base="B")
    claims = [
        CLAIM | {"claim": "task_dependence", "verdict": "contradicted", "value": -0.2, "low": -0.3, "high": -0.1},
        CLAIM | {"claim": "image_stabilises", "verdict": "supported", "value": 0.05, "low": 0.0, "high": 0.1},
        CLAIM | {"claim": "recovery", "verdict": "inconclusive", "note": MARKUP, "ran": False},
    ]
    return {
        f"models/{MODEL}.parquet": ("model", [{"model": MODEL, "family": "idefics3", "layers": LAYERS}]),
        "samples/photos/evaluation.parquet": ("samples", [sample(f"p{index:02}") for index in range(20)]),
        "samples/shapes/evaluation.parquet": ("samples", [sample(MARKUP, MARKUP, 2, [MARKUP], ["no", "yes"])]),
        f"scores/truncation/{MODEL}/photos.parquet": ("scores", photos),
        f"scores/truncation/{MODEL}/shapes.parquet": ("scores", shapes),
        "tables/recommendation.parquet": ("recommendation", [ADVICE, ALL_TASKS]),
        "tables/claims.parquet": ("claims", claims),
        "tables/controls.parquet": ("controls", [letter_mass(0.9, control="base")]),
    }


def report_job(root, stored, **settings):
    for path, (kind, rows, *noted) in stored.items():
        if kind == "samples":
            dataset = Path(path).parent.name
            draw = {"settings": {"entry": ENTRIES[dataset], "task": TASKS[dataset]}}
            parquet.write(root / path, kind, [[row] for row in rows], PROVENANCE | draw)
        else:
            parquet.write(root / path, kind, [rows], PROVENANCE | dict(*noted))
    inputs = defaultdict(list)
    for path in stored:
        inputs[Path(path).stem if path.startswith("tables/") else path.partition("/")[0]].append(path)
    (root / "figures").mkdir()
    for name in ("truncation", "geometry"):
        figure = Draw(name=name, root=root, inputs={"controls": inputs["controls"]}, outputs=FIGURES[name].outputs)
        for part in ("", "more_"):
            figure.output(f"{part}png").write_bytes(png("silver", (1800, 300)))
            figure.output(f"{part}pdf").touch()
        figure.write_receipt(warnings=["A font is missing."] * (name == "geometry"))
        inputs["figures"].append(figure.outputs["receipt"])
    return Report(**SETTINGS | settings, root=root, inputs=inputs, outputs=layout.REPORT, invocation=INVOCATION)
