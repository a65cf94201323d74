"""What a user gets who opens, and runs again, the results of an earlier release. Never regenerate those folders."""

import json
import shutil
from pathlib import Path

import pandas as pd
import polars as pl
import pytest
import torch
import yaml
from polars.testing import assert_frame_equal
from safetensors.torch import load_file

from in_process import jobs_of, make, outdated
from tiny_models import picture
from tiny_study import TinyStudy
from visual_depth import load_cut
from visual_depth.backends import loading
from visual_depth.backends.engine.kernels import Cpu
from visual_depth.cli import main
from visual_depth.store import parquet
from visual_depth.store.identity import read_record
from visual_depth.workflow import migrate
from visual_depth.workflow.status import Audit

STUDIED = {"substitution": {"step": 4}, "recovery": {"cuts": [2], "rank": 2}, "decoding": {"repeats": 1}}
METHODS = {"methods": [{"use": "FastV", "share": 0.5}, {"use": "ShortV", "frozen": 2}]}
# Each folder's config, besides the model and the questions.
KEPT = {"format-1": STUDIED, "format-1-with-methods": STUDIED | METHODS, "format-2": STUDIED | METHODS}
ADAPTER = "adapters/tiny/questions/cut-2"


@pytest.fixture(params=KEPT)
def study(request, tiny_folder, tmp_path, monkeypatch):
    study = TinyStudy(tmp_path, tiny_folder("llava"), **KEPT[request.param])
    study.kept = Path(__file__).with_name(request.param)
    monkeypatch.chdir(tmp_path)
    Path("my.yaml").write_text(yaml.safe_dump(study.config))
    study.tables = [path for path in jobs_of(study.config).by_output if path.startswith("tables/")]
    shutil.copytree(study.kept, study.results)
    return study


def test_every_file_opens_whole(study, capsys):
    assert main(["audit", "results", "--json"]) == 0
    for finding in json.loads(capsys.readouterr().out):
        assert finding["state"] == "sound" or "stale" in finding["reason"] or "made by version" in finding["reason"]
    kinds = set()
    for path in study.results.rglob("*.parquet"):
        footer = parquet.verified(path)
        kinds.add(footer.provenance["kind"])
        assert pl.read_parquet(path).shape == pd.read_parquet(path).shape == (footer.rows, len(footer.schema))
    assert kinds >= {"samples", "vision", "activations", "generations", "scores", "loss", "truncation", "claims"}
    state = pl.read_parquet("results/activations/tiny/questions/0.parquet").row(0, named=True)
    assert parquet.as_array(state).shape == (9, 64)
    weights = load_file(study.results / ADAPTER / "adapter_model.safetensors")
    assert (read_record(study.results / ADAPTER)["cut"], len(weights)) == (2, 56)
    assert main(["table", "results", "truncation"]) == main(["show", "results/costs/tiny/questions.parquet"]) == 0


def test_a_setting_is_exported_without_another_run_and_replies_as_it_did(study):
    exports = {"recovery": ["--cut", "2"]} | (
        {"methods": ["--setting", "ShortV(2)"]} if "methods" in study.config else {}
    )
    for stage, options in exports.items():
        assert main(["export", "results", stage, *options]) == 0
        rows = study.table(f"{stage}_samples").filter(
            **{"setting": options[1]} if stage == "methods" else {"adapted": True}
        )
        asked = [([picture(index)], f"What is number {index}?") for index in range(4)]
        assert load_cut(stage, source="tiny").answer_batch(asked) == rows.sort("sample")["text"].to_list()


def test_the_next_run_loads_the_model_only_to_time_it_and_keeps_every_reply_and_adapter(study):
    costs = ["costs/tiny/questions.parquet"] + ["costs/methods/tiny/questions.parquet"] * ("methods" in study.config)
    shards = [path.relative_to(study.kept) for path in study.kept.glob("generations/*/*/*/*.parquet")]
    assert len(shards) >= 6 and "cut_costs" in {job.rule for job in outdated(study.config, *costs)}
    assert not make(study.config, *map(str, shards), "tables/geometry.parquet")
    assert make(study.config, *study.tables)["loads"] == 1

    for shard in shards:
        before = pl.read_parquet(study.kept / shard).drop("trace", strict=False)
        after = pl.read_parquet(study.results / shard, columns=before.columns)
        assert_frame_equal(after, before, check_row_order=False, abs_tol=1e-5)
    weights = Path(ADAPTER, "adapter_model.safetensors")
    assert (study.results / weights).read_bytes() == (study.kept / weights).read_bytes()
    assert {finding.state for finding in Audit(study.results).everything()} == {"sound"}
    assert not outdated(study.config, *study.tables)


def test_a_folder_is_migrated_once(study, capsys, monkeypatch):
    assert main(["plan", "--config", "my.yaml", "--no-timing"]) == 0
    assert " stored, 0 new" in capsys.readouterr().out
    monkeypatch.setattr(migrate, "_job_of_first_release", None)
    assert main(["plan", "--config", "my.yaml", "--no-timing"]) == main(["clean", "--config", "my.yaml"]) == 0


@pytest.mark.parametrize("study", ["format-2"], indirect=True)
def test_stating_float32_keeps_what_auto_came_to_on_a_cpu_that_now_has_bfloat16(study, monkeypatch):
    monkeypatch.setattr(loading, "this_cpu", lambda: Cpu(has_bfloat16=True))
    adapter = load_file(study.results / ADAPTER / "adapter_model.safetensors")
    config = study.config | {"models": [study.config["models"][0] | {"dtype": "float32"}]}
    targets = [f"tables/{name}.parquet" for name in ("geometry", "truncation", "recovery", "decoding")]
    before = pl.read_parquet(study.results / "tables/recovery_samples.parquet")["token_ids"]
    assert make(config, *targets)["loads"] == 0
    assert pl.read_parquet(study.results / "tables/recovery_samples.parquet")["token_ids"].equals(before)
    assert all(
        map(torch.equal, adapter.values(), load_file(study.results / ADAPTER / "adapter_model.safetensors").values())
    )
    in_bfloat16 = study.config | {"models": [study.config["models"][0] | {"dtype": "bfloat16"}]}
    assert make(in_bfloat16, f"{ADAPTER}/loss.parquet")["calls"]
