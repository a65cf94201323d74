import json
import platform
import subprocess
import sys

import polars as pl
import pytest

from oracle import Oracle
from tiny_models import BUILDERS, LAYERS, picture
from tiny_study import COMMAND, QUESTIONS, TinyStudy
from visual_depth import Cut, Substitute
from visual_depth.data.prompts import INSTRUCTIONS
from visual_depth.names import GEOMETRY_METRICS, MODALITIES, SECTIONS, STRATEGIES
from visual_depth.paper.stages import FIGURES
from visual_depth.store.parquet import read_footer
from visual_depth.store.schemas import VARIANT_KEYS
from visual_depth.workflow.status import Audit


def request(row):
    """The image and prompt of a row of questions.csv, found from its answer."""
    index = int(row["truth"][0])
    return [picture(index)], f"What is number {index}?\n{INSTRUCTIONS['short']}"


def test_a_run_ends_with_every_figure_and_says_where(finished):
    drawn = {path.name for path in (finished.results / "figures").iterdir()}
    names = FIGURES.keys() - {"search"} | {
        f"{name}_more" for name in ("geometry", "truncation", "recovery", "reasoning")
    }
    assert drawn == {f"{name}.{suffix}" for name in names for suffix in ("png", "pdf")}
    assert "Figures: results/figures" in finished.output and "rule all" not in finished.output
    assert "What is number" in (finished.results / "report.html").read_text()
    assert {finding.state for finding in Audit(finished.results).everything()} == {"sound"}


@pytest.mark.parametrize("stage", VARIANT_KEYS)
def test_a_table_has_one_row_per_key_and_intervals_around_its_means(finished, stage):
    table = finished.table("frontier" if stage == "cost" else stage)
    assert table.height and not table.select("dataset", *VARIANT_KEYS[stage], "against", "metric").is_duplicated().any()
    assert ((table["low"] <= table["mean"] + 1e-9) & (table["mean"] <= table["high"] + 1e-9)).all()


def test_the_tables_cover_what_the_method_asks_for(finished):
    geometry, truncation = finished.table("geometry"), finished.table("truncation")
    assert (set(geometry["modality"]), set(geometry["metric"])) == (set(MODALITIES), set(GEOMETRY_METRICS))
    assert set(truncation["cut"]) == set(range(LAYERS + 1))
    uncut = truncation.filter(cut=LAYERS, against="base")
    assert set(uncut.filter(pl.col("metric").str.contains("match|similarity|bleu|rouge"))["mean"]) == {1.0}
    assert set(uncut.filter(metric="first_token_kl")["mean"]) == {0.0}
    assert set(finished.table("decoding")["strategy"]) == set(STRATEGIES)
    assert set(finished.table("reasoning")["section"]) == {"answer", *SECTIONS}
    assert set(finished.table("frontier")["method"]) == {"cut", "random", "fastv"}
    assert finished.table("cost")["prefill_gflops"].diff().drop_nulls().min() > 0
    controls = finished.table("controls")
    assert set(controls["control"]) == {
        *("base", "noise_floor", "no_image", "wrong_image", "chance"),
        *("keep_last", "keep_sink", "wrong_donor", "style_only"),
    }
    assert set(controls.filter(control="chance")["mean"]) == {0.25}
    divergence = dict(
        controls.filter(stage="truncation", dataset="questions", metric="first_token_kl")["control", "mean"].rows()
    )
    assert min(divergence["no_image"], divergence["wrong_image"]) > 1e-3 > divergence["noise_floor"]


def test_the_changes_of_each_setting_and_recommended_cut_add_up_to_what_it_keeps(finished):
    kept = finished.table("changes").group_by("dataset", "setting").agg(pl.sum("score") / pl.sum("base_score"))
    kept = {(dataset, label): share for dataset, label, share in kept.rows()}
    assert kept.keys() >= set(finished.table("methods")["dataset", "setting"].rows())
    for row in finished.table("recommendation").drop_nulls("task").filter(pl.col("cut") < LAYERS).to_dicts():
        label = f"Cut({row['cut']})" + "+adapter" * row["adapted"]
        assert kept[row["dataset"], label] == pytest.approx(row["retained"])


def test_stored_generations_equal_stock_generate(finished):
    oracle = Oracle.load(finished.folder / "tiny")
    cuts = finished.table("truncation_samples").filter(dataset="questions").to_dicts()
    unadapted = finished.table("recovery_samples").filter(adapted=False).to_dicts()
    expected = [(row, Cut(row["cut"])) for row in cuts + unadapted]
    for row in finished.table("substitution_samples").to_dicts():
        expected.append((row, Substitute(row["modality"], row["source"], row["target"])))
    assert len(expected) == 4 * (5 + 1 + 6)
    for row, variant in expected:
        assert row["token_ids"] == oracle.generate(oracle.inputs(*request(row)), variant, 5)


def test_files_say_where_they_came_from(finished):
    provenance = read_footer(finished.results / "tables/truncation.parquet").provenance
    assert provenance["models"]["tiny"].keys() >= {"source", "revision", "fingerprint", "dtype", "device"}
    assert provenance["datasets"]["questions"]["fingerprint"]
    assert (provenance["format_version"], provenance["seed"]) == (3, 0)
    assert provenance["packages"].keys() >= {"torch", "transformers"}
    assert provenance["code"]["Python"] == platform.python_version()


def test_an_export_reproduces_its_stored_generations_in_another_process(finished, tmp_path):
    export = [*COMMAND, "export", finished.results, tmp_path / "shipped", "--dataset", "questions"]
    assert "no cut is confirmed" in subprocess.run(export, capture_output=True, text=True).stderr
    subprocess.run([*export, "--cut", "3"], check=True)

    adapted, unadapted = (finished.table("recovery_samples").filter(adapted=flag) for flag in (True, False))
    assert adapted["text"].to_list() != unadapted["text"].to_list()
    requests = [(str(finished.folder / f"{int(row['truth'][0])}.png"), request(row)[1]) for row in adapted.to_dicts()]
    code = (
        "import json; from PIL import Image; from visual_depth import load_cut\n"
        f"print(json.dumps(load_cut('shipped').generate_batch([([Image.open(a)], b) for a, b in {requests}], 5)))"
    )
    assert json.loads(subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path)) == adapted["text"].to_list()


def test_snakemakes_own_report_builds(finished):
    finished.run("--report", "snakemake.html")
    assert "truncation.png" in (finished.folder / "snakemake.html").read_text()


def test_every_family_runs_to_figures_offline_keeping_no_activations(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    models = [{"name": family, "source": str(tiny_folder(family))} for family in BUILDERS]
    study = TinyStudy(tmp_path / "study", tiny_folder("llava"), models=models, geometry={"keep_activations": False})
    study.config["datasets"] = [QUESTIONS | {"limit": 2}]
    study.run("fig_geometry", "results/figures/truncation.png")
    assert set(study.table("truncation")["model"]) == set(study.table("geometry")["model"]) == set(BUILDERS)
    assert not list(study.results.glob("activations/*/*/*"))
    assert {finding.state for finding in Audit(study.results).everything()} == {"sound"}
    assert not study.would_run("fig_geometry")
