"""The methods stage, from a config to its tables."""

import json
import shutil
from contextlib import chdir
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from in_process import jobs_of, make, outdated
from tiny_models import LAYERS, picture
from tiny_study import QUESTIONS, TinyStudy
from visual_depth import Cut, load_model
from visual_depth.commands.clean import leftovers
from visual_depth.data.prompts import INSTRUCTIONS
from visual_depth.methods.registry import FOR_KNOWN_FAMILIES, find, from_entry
from visual_depth.store import parquet
from visual_depth.workflow.status import Audit
from visual_depth.workflow.work import WorkLeft

TABLE = "tables/methods.parquet"
OWN = """
from dataclasses import dataclass
from visual_depth import KeepTop, Method

def latest(tokens, seen):
    return tokens.order.float()

@dataclass(frozen=True)
class Latest(Method):
    share: float = 0.5

    def steps(self, layers):
        return [KeepTop(1, self.share, latest), KeepTop(3, self.share, latest)]
"""
METHODS = [
    "auto",
    {"use": "mine.py:Latest", "share": [1.0, 0.5]},
    {"use": "ShortV", "frozen": 2, "distil": True},
    {"use": "Resolution", "scale": 0.5, "distil": True},
    {"use": "Cut", "layer": 2, "distil": True},
]


def asked(index):
    return [picture(index)], f"What is number {index}?\n{INSTRUCTIONS['short']}"


@pytest.fixture(scope="module")
def original(tiny_folder, tmp_path_factory):
    study = TinyStudy(
        tmp_path_factory.mktemp("methods") / "study",
        tiny_folder("qwen2_vl"),
        datasets=[QUESTIONS | {"stages": ["methods"]}],
        methods=METHODS,
        shard_size=3,
        cost={"timed_samples": 1},
        recovery={"cuts": [2], "rank": 2, "learning_rate": 0.02},
    )
    (study.folder / "mine.py").write_text(OWN)
    with chdir(study.folder):
        make(study.config, *jobs_of(study.config).targets)
    return study


@pytest.fixture(scope="module")
def vlm(tiny_folder):
    return load_model(tiny_folder("qwen2_vl"))


@pytest.fixture
def config(original, tmp_path, monkeypatch):
    """Of a copy of that study, which is the working folder."""
    monkeypatch.chdir(shutil.copytree(original.folder, tmp_path / "moved"))
    return original.config


def table(name):
    return pl.read_parquet(f"results/tables/{name}.parquet")


def new_replies(config, tmp_path):
    return sum(work.new for _, _, work in WorkLeft(jobs_of(config), tmp_path).by_stage_and_model())


def test_each_row_is_what_its_stored_setting_gives_and_costs_alone(config, vlm):
    costs, samples = table("method_costs").filter(adapted=False), table("methods_samples")
    assert set(costs["method"]) - {"Precision"} == {*FOR_KNOWN_FAMILIES, "Latest", "base"}
    bases = [vlm.sweep(*asked(index), [Cut(LAYERS)], 5)[0] for index in range(4)]
    for row in costs.filter(pl.col("method") != "base").iter_rows(named=True):
        method, flops = from_entry(json.loads(row["entry"]), find), []
        stored = {
            int(truth[0]): ids for truth, ids in samples.filter(setting=row["setting"])["truth", "token_ids"].rows()
        }
        for index, base in enumerate(bases):
            (reply,) = vlm.sweep(*asked(index), [method], 5)
            assert reply.token_ids == stored[index], row["setting"]
            flops.append(vlm.decoder.shape.reply_flops(reply.trace, min(5, len(base.token_ids) + 1)).total)
        assert row["gflops"] == pytest.approx(sum(flops) / 4e9) and row["latency_ms"] > 0


def test_the_table_has_a_row_for_each_setting_and_measure(config):
    methods, costs = table("methods"), table("method_costs")
    assert set(methods["setting"]) == set(costs["setting"]) - {"base"}
    assert not methods.select("setting", "against", "metric").is_duplicated().any()
    (lossless,) = methods.filter(setting="Latest(1.0)", metric="exact_match", against="base").to_dicts()
    assert (lossless["mean"], lossless["retained"], lossless["flops_saved"], lossless["n"]) == (1, 1, 0, 4)
    tokens = dict(costs["setting", "mean_image_tokens"].rows())
    assert tokens["Cut(2)"] == tokens["base"] / 2 and tokens["ShortV(2)"] == tokens["base"]
    vision = dict(costs["setting", "vision_gflops"].rows())
    assert vision["Resolution(0.5)"] < vision["base"] == vision["FastV(0.5)"]
    assert {"KeepRandom", "Resolution"} <= set(table("method_differences").filter(method="Pool")["rival"])
    assert {finding.state for finding in Audit(Path("results")).everything()} == {"sound"}
    assert "random pruning and lower resolution" in Path("results/report.html").read_text()


def test_shortv_is_calibrated_on_the_training_samples_alone(config, vlm):
    ranked = pl.read_parquet("results/generations/calibration/tiny/questions/*.parquet")
    assert {truth[0] for truth in ranked["truth"]} == {"004", "005", "006"}
    entry = json.loads(table("method_costs").filter(setting="ShortV(2)")["entry"].item())
    assert tuple(entry["order"]) == vlm.layer_order([asked(index) for index in (4, 5, 6)])


def test_a_distilled_setting_runs_with_its_own_adapter_and_a_cuts_also_serves_recovery(config):
    divergence = dict(table("methods").filter(metric="first_token_kl")["setting", "mean"].rows())
    for setting, folder in table("method_costs").filter(adapted=True)["setting", "adapter"].rows():
        assert divergence[setting] != pytest.approx(divergence[setting.removesuffix("+adapter")], rel=1e-2)
        record = json.loads(Path("results", folder, "visual_depth.json").read_text())
        assert setting.startswith(record["method"]["use"] if "method" in record else f"Cut({record['cut']})")
    assert len(list(Path("results/adapters/tiny/questions").iterdir())) == 3
    to_run = outdated(config | {"datasets": [QUESTIONS]}, "tables/recovery.parquet")
    assert [job.cut for job in to_run if job.rule == "distil"] == [0]


def test_editing_ones_own_file_reruns_only_its_replies(config, tmp_path):
    before, stored = table("methods_samples"), set(Path("results/cache/replies").rglob("*.parquet"))
    assert (
        not outdated(config, TABLE)
        and not new_replies(config, tmp_path)
        and not leftovers(jobs_of(config), tmp_path, [])
    )
    Path("mine.py").write_text(OWN.replace("return tokens.order", "return -tokens.order"))
    assert new_replies(config, tmp_path) == 2 * 4
    assert {job.rule for job in outdated(config, TABLE)} == {"methods", "score", "method_costs", "tables"}
    make(config, TABLE)
    added = set(Path("results/cache/replies").rglob("*.parquet")) - stored
    assert sum(parquet.read_footer(path).rows for path in added) == 2 * 4
    changed = table("methods_samples").join(before, on=["sample", "setting", "first_token_kl"], how="anti")
    assert "Latest(0.5)" in changed["setting"] and set(changed["method"]) == {"Latest"}


def test_replies_that_do_not_say_what_they_ran_are_priced_all_the_same(config):
    for path in Path("results/cache/replies").rglob("*.parquet"):
        rows = pl.read_parquet(path).with_columns(trace=None).to_dicts()
        parquet.write(path, "replies", [rows], parquet.read_footer(path).provenance)
    before = table("method_costs").filter(pl.col("setting").is_in(["base", "Cut(1)", "FastV(0.5)"]))
    make(config | {"methods": [{"use": "Cut", "layer": 1}, {"use": "FastV", "share": 0.5}]}, TABLE)
    assert table("method_costs")["gflops"].to_list() == before["gflops"].to_list()


def test_the_best_setting_is_chosen_among_the_stages_own(original):
    best, tried = original.table("best_setting"), original.table("method_costs")
    assert best["runs_in"].to_list() == ["any engine", "visual-depth"] and not best["confirmed"].any()
    assert set(best["setting"].drop_nulls()) <= set(tried["setting"]) and best["n"].to_list() == [4, 4]
    assert (original.results / "report.html").read_text(encoding="utf-8").count("Keep base.") == 1


def test_a_cut_has_one_price_whichever_stage_tried_it(config):
    both = config | {"datasets": [QUESTIONS | {"stages": ["methods", "cost"]}]}
    make(both, "tables/cost.parquet")
    columns = ["setting", "gflops", "vision_gflops", "prefill_gflops", "decode_gflops", "cache_bytes", "flops_saved"]
    as_methods = table("method_costs").filter(method="Cut", adapted=False).select(columns).sort("setting")
    cuts = table("cost")
    assert len(as_methods) > 2
    assert_frame_equal(
        cuts.filter(pl.col("setting").is_in(as_methods["setting"].to_list())).select(columns), as_methods
    )
    # Cut 1 is not timed, and lies halfway between the two that are.
    latency = dict(cuts["cut", "latency_ms"].rows())
    assert cuts.filter(cut=1)["token_ms"].item() is None and latency[1] == pytest.approx((latency[0] + latency[2]) / 2)
