"""Whole studies of the newer families, and of a fine-tuned model in four bits, from a config to an export."""

import shutil
from contextlib import chdir
from itertools import product

import polars as pl
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoProcessor

from in_process import jobs_of, make, outdated
from oracle import Oracle
from stock_models import stock
from tiny_models import LAYERS, picture
from tiny_study import QUESTIONS, TinyStudy
from visual_depth import Cut, load_cut
from visual_depth.cli import main
from visual_depth.data.prompts import INSTRUCTIONS
from visual_depth.workflow.status import Audit

FAMILIES = ["qwen3_vl", "gemma3", "llava_onevision"]
RECOVERY = {"cuts": [2], "rank": 2, "learning_rate": 0.02}
METHODS = {"Resolution": {"scale": 0.5}, "Pool": {"scale": 0.5}, "VisionZip": {"share": 0.5}}
TRUNCATION = "tables/truncation.parquet"


def asked(row):
    """The image and prompt of a row of questions.csv, found from its answer."""
    index = int(row["truth"][0])
    return [picture(index)], f"What is number {index}?\n{INSTRUCTIONS['short']}"


def assert_cuts_equal_stock_generate(study, model, oracle):
    rows = study.table("truncation_samples").filter(model=model, dataset="questions").to_dicts()
    assert {row["cut"] for row in rows} == set(range(LAYERS + 1))
    for row in rows:
        assert row["token_ids"] == oracle.generate(oracle.inputs(*asked(row)), Cut(row["cut"]), 5)


def assert_export_replies_as_stored(study, model, folder):
    assert main(["export", str(study.results), str(folder), f"--model={model}", "--dataset=questions", "--cut=2"]) == 0
    adapted, plain = (study.table("recovery_samples").filter(model=model, adapted=flag) for flag in (True, False))
    replies = load_cut(folder, device="cpu").generate_batch([asked(row) for row in adapted.to_dicts()], 5)
    assert replies == adapted["text"].to_list() != plain["text"].to_list()


@pytest.fixture(scope="module")
def finished(tiny_folder, tmp_path_factory):
    shapes = {"name": "shapes", "format": "demo", "task": "choice", "limit": 2, "stages": ["reasoning"]}
    study = TinyStudy(
        tmp_path_factory.mktemp("families") / "study",
        tiny_folder("llava"),
        models=[{"name": family, "source": str(tiny_folder(family)), "device": "cpu"} for family in FAMILIES],
        datasets=[QUESTIONS | {"limit": 2}, shapes],
        methods=[{"use": use, **setting} for use, setting in METHODS.items()],
        substitution={"step": 3},
        recovery=RECOVERY,
        decoding={"repeats": 2, "beams": 2},
        cost={"timed_samples": 1},
        reasoning={"cuts": [2], "section_tokens": 3},
    )
    with chdir(study.folder):
        make(study.config, *jobs_of(study.config).targets)
    return study


def test_one_study_takes_every_family_through_every_stage_to_its_report(finished):
    for table in ("geometry", "truncation", "substitution", "recovery", "decoding", "frontier", "cost", "reasoning"):
        assert set(finished.table(table)["model"]) == set(FAMILIES), table
    settings = set(finished.table("methods")["model", "method"].rows())
    assert settings == set(product(FAMILIES, METHODS)) - {("gemma3", "Resolution")}
    page = (finished.results / "report.html").read_text()
    assert all(family in page for family in FAMILIES)
    assert {finding.state for finding in Audit(finished.results).everything()} == {"sound"}


@pytest.mark.parametrize("family", FAMILIES)
def test_replies_from_stored_vision_features_equal_stock_generate(finished, family, tiny_folder):
    assert_cuts_equal_stock_generate(finished, family, Oracle.load(tiny_folder(family)))


@pytest.mark.parametrize("family", FAMILIES)
def test_an_export_replies_as_the_study_did(finished, family, tmp_path):
    assert_export_replies_as_stored(finished, family, tmp_path)


@pytest.mark.parametrize(
    ("family", "setting"),
    [("qwen3_vl", "Resolution(0.5)"), ("gemma3", "VisionZip(0.5)"), ("llava_onevision", "Pool(0.5)")],
)
def test_an_exported_method_replies_as_the_study_did(finished, family, setting, tmp_path):
    chosen = [f"--model={family}", "--dataset=questions", f"--setting={setting}"]
    assert main(["export", str(finished.results), str(tmp_path), *chosen]) == 0
    rows = finished.table("methods_samples").filter(model=family, setting=setting)
    replies = load_cut(tmp_path, device="cpu").generate_batch([asked(row) for row in rows.to_dicts()], 5)
    assert len(replies) == 2 and replies == rows["text"].to_list()


@pytest.fixture
def tuned(tiny_folder, tmp_path, monkeypatch):
    """A study whose model is a peft adapter."""
    model = {"name": "tuned", "source": "./adapter", "device": "cpu"}
    datasets = [QUESTIONS | {"limit": 2, "stages": ["truncation", "recovery"]}]
    study = TinyStudy(tmp_path / "study", tiny_folder("gemma3"), models=[model], datasets=datasets, recovery=RECOVERY)
    torch.manual_seed(0)
    tuning = LoraConfig(r=2, target_modules=["up_proj"], init_lora_weights=False)
    get_peft_model(stock(study.folder / "tiny"), tuning).save_pretrained(study.folder / "adapter")
    monkeypatch.chdir(study.folder)
    return study


def test_nf4_serves_sweeps_and_distillation_and_reuses_no_unquantised_reply(tuned, tmp_path):
    make(tuned.config, TRUNCATION)
    unquantised = tuned.table("truncation_samples")["text"].to_list()
    tuned.config["models"][0]["quantization"] = "nf4"
    make(tuned.config, TRUNCATION, "tables/recovery.parquet")
    assert tuned.table("truncation_samples")["text"].to_list() != unquantised

    model = PeftModel.from_pretrained(stock(tuned.folder / "tiny", quantised=True), "adapter").base_model.model
    assert_cuts_equal_stock_generate(tuned, "tuned", Oracle(model, AutoProcessor.from_pretrained("tiny")))
    losses = pl.read_parquet(tuned.results / "adapters/tuned/questions/cut-2/loss.parquet")["loss"]
    assert losses[-1] < losses[0]
    assert_export_replies_as_stored(tuned, "tuned", tmp_path / "shipped")


@pytest.mark.parametrize("changed", ["adapter", "base"])
def test_a_change_to_an_adapter_or_to_its_base_outdates_its_replies(tuned, tiny_folder, changed):
    make(tuned.config, TRUNCATION)
    assert not outdated(tuned.config, TRUNCATION)
    if changed == "base":
        shutil.copy(tiny_folder("gemma3", seed=1) / "model.safetensors", "tiny")
    else:
        other = LoraConfig(r=2, target_modules=["up_proj"], init_lora_weights=False)
        get_peft_model(stock(tuned.folder / "tiny"), other).save_pretrained("adapter")
    before = tuned.table("truncation_samples")["text"].to_list()
    make(tuned.config, TRUNCATION)
    assert tuned.table("truncation_samples")["text"].to_list() != before
