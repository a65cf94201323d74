"""Besides the config and the data: the processor's libraries, and whatever a user's code reads."""

import json
import sys
from pathlib import Path

import polars as pl
import pytest
import torch
from safetensors.torch import save_file

from in_process import jobs_of, make, outdated
from oracle import Oracle
from tiny_models import picture
from tiny_study import QUESTIONS, TinyStudy
from visual_depth.backends.engine import chat
from visual_depth.backends.engine.training import Distiller
from visual_depth.config import reads
from visual_depth.store.parquet import read_footer
from visual_depth.study.job import package_versions
from visual_depth.study.settings import _loaded

TARGETS = ("tables/truncation.parquet", "tables/geometry.parquet", "adapters/tiny/questions/cut-2/loss.parquet")
SHARD = "generations/methods/tiny/questions/0.parquet"


@pytest.fixture
def upgraded(study, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setitem(package_versions(), "transformers", "99")
    return study


def test_an_upgrade_that_changes_nothing_reruns_nothing(upgraded):
    assert not outdated(upgraded.config, *TARGETS)


@pytest.mark.parametrize("changed", ["pixel_values", "input_ids"])
def test_an_upgrade_that_changes_the_inputs_reruns_all_that_the_model_made(upgraded, monkeypatch, changed):
    def process(*arguments, process=chat.process):
        inputs = process(*arguments)
        if changed in inputs:
            inputs[changed].view(-1)[-1] -= 1
        return inputs

    monkeypatch.setattr(chat, "process", process)
    before = pl.read_parquet("results/cache/replies/*/*/*.parquet").height
    assert {"truncation", "activations", "teacher", "distil"} <= {
        job.rule for job in outdated(upgraded.config, *TARGETS)
    }
    make(upgraded.config, *TARGETS)
    assert pl.read_parquet("results/cache/replies/*/*/*.parquet").height > before + 4 * 5
    assert not outdated(upgraded.config, *TARGETS)
    for name in (TARGETS[2], "activations/tiny/questions/0.parquet"):
        assert read_footer(Path("results", name)).provenance["packages"]["transformers"] == "99"


METHOD = """
import importlib, json, sys
from dataclasses import dataclass
from safetensors.torch import load_file
from visual_depth import KeepTop, Method

sys.path.append("elsewhere")
{loading}

def score(tokens, seen):
    with open("calls.txt", "a") as calls:
        calls.write(".")
    return {sign} * tokens.order.float()

@dataclass(frozen=True)
class Mine(Method):
    def steps(self, layers):
        return [KeepTop(0, 0.25, score)]
"""
WAYS = {
    "at import": ("SIGN = json.load(open('sign.json'))", "SIGN"),
    "by a computed name": ("", "json.load(open('sign' + '.json'))"),
    "from another folder": ("import far_sign", "far_sign.SIGN"),
    "by importlib": ("", "importlib.import_module('far_sign').SIGN"),
    "past Python": ("", "load_file('sign.safetensors')['sign']"),
}


def set_sign(sign, monkeypatch):
    """As between two runs, each of which has processes of its own."""
    Path("sign.json").write_text(json.dumps(sign))
    Path("elsewhere").mkdir(exist_ok=True)
    Path("elsewhere/far_sign.py").write_text(f"SIGN = {sign}")
    save_file({"sign": torch.tensor(float(sign))}, "sign.safetensors")
    for name in [name for name in sys.modules if name.startswith(("mine_", "far_sign"))]:
        del sys.modules[name]
    monkeypatch.setattr(reads, "_read", {})
    monkeypatch.setattr(sys, "path", list(sys.path))
    sys.path_importer_cache.clear()
    _loaded.cache_clear()


@pytest.mark.parametrize("way", WAYS)
def test_a_method_runs_again_when_what_it_reads_changes_and_not_otherwise(study, monkeypatch, way):
    Path("mine.py").write_text(METHOD.format(loading=WAYS[way][0], sign=WAYS[way][1]))
    config, found = study.config | {"methods": ["mine.py:Mine", {"use": "Cut", "layer": 1}]}, []
    for sign in (1, -1):
        set_sign(sign, monkeypatch)
        assert outdated(config, SHARD)
        make(config, SHARD)
        assert not outdated(config, SHARD)
        found.append(pl.read_parquet(f"results/{SHARD}").filter(method="Mine")["first_token_kl"].to_list())
    assert found[0] != found[1]
    Path("results", SHARD).unlink()
    assert not make(config, SHARD) and not outdated(config, SHARD)
    set_sign(1, monkeypatch)
    assert outdated(config, SHARD)


def test_so_does_a_metric(study, monkeypatch):
    Path("mine.py").write_text("def score(text, references):\n    return float(open('score.txt').read())\n")
    config, table = study.config | {"recommendation": {"metric": "mine.py:score"}}, "tables/recommendation.parquet"
    monkeypatch.setattr(reads, "_read", {})
    Path("score.txt").write_text("1")
    make(config, table)
    assert not outdated(config, table)
    Path("score.txt").write_text("0")
    assert [job.rule for job in outdated(config, table)] == ["recommendation"]


def test_gemma_is_taught_the_end_that_base_wrote_and_its_earlier_adapters_are_void(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    dataset, taught = QUESTIONS | {"max_new_tokens": 60}, []
    config = TinyStudy(tmp_path, tiny_folder("gemma3"), datasets=[dataset], recovery={"rank": 2, "epochs": 1}).config
    step = Distiller.step
    monkeypatch.setattr(
        Distiller, "step", lambda self, batch: [taught.extend(each.target for each in batch), step(self, batch)]
    )
    make(config, TARGETS[2])
    oracle, written = Oracle.load(tiny_folder("gemma3")), []
    for n in (4, 5, 6):
        inputs = oracle.inputs([picture(n)], f"What is number {n}?\nAnswer with a single word or number.")
        written.append(
            oracle.model.generate(**inputs, do_sample=False, repetition_penalty=1.0, max_new_tokens=60)[
                0, inputs["input_ids"].shape[1] :
            ].tolist()
        )
    assert sorted(taught) == sorted(written) and any(each[-1] in range(100, 112) for each in written)
    job, provenance = jobs_of(config).making(TARGETS[2]), read_footer(Path("results", TARGETS[2])).provenance
    assert not job.stale_reason(provenance) and "end token" in job.stale_reason(provenance | {"format_version": 1})


def test_earlier_replies_are_void_if_weights_were_unused_or_their_flops_not_counted(study):
    shard = "generations/truncation/tiny/questions/0.parquet"
    job, earlier = (
        jobs_of(study.config).making(shard),
        read_footer(Path("results", shard)).provenance | {"format_version": 1},
    )
    assert "part of the checkpoint" in job.stale_reason(earlier | {"models": {"tiny": {"unused_weights": ["head"]}}})
    config = Path("tiny/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": {"load_in_4bit": True}}))
    assert "4-bit" in job.stale_reason(earlier) and not job.stale_reason(earlier | {"format_version": 2})
