"""A search and an export that eff6eea stored open whole, and their replies are reused. Never regenerate them."""

import shutil
from pathlib import Path

import polars as pl
import pytest

from in_process import make
from tiny_models import picture
from tiny_study import QUESTIONS, TinyStudy
from visual_depth import load_cut
from visual_depth.backends.engine.vlm import VLM
from visual_depth.cli import main
from visual_depth.store import parquet

KEPT = Path(__file__).with_name("format-2-with-search")
METHODS = [{"use": "FastV", "share": 0.5}, {"use": "Pool", "scale": 0.5}]
SHARD = "generations/search/tiny/questions/0.parquet"


@pytest.fixture
def study(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    questions = QUESTIONS | {"stages": ["methods"]}
    study = TinyStudy(tmp_path, tiny_folder("llava"), datasets=[questions], search={}, methods=METHODS)
    shutil.copytree(KEPT, study.results)
    return study


def test_its_files_open_and_its_setting_is_exported_with_no_run(study):
    files = list(study.results.rglob("*.parquet"))
    assert all(len(pl.read_parquet(path)) == parquet.verified(path).rows for path in files) and len(files) > 15
    assert main(["audit", "results"]) == main(["table", "results", "best_setting"]) == 0
    assert main(["export", "results", "again", "--setting", "Pool(0.5)"]) == 0
    stored = pl.read_parquet(KEPT / SHARD).filter(setting="Pool(0.5)").row(0, named=True)
    index = int(stored["truth"][0])
    for folder in ("again", KEPT.with_name("format-2-export")):
        assert load_cut(folder, source="tiny").answer([picture(index)], f"What is number {index}?") == stored["text"]


def test_the_next_search_asks_nothing_that_it_had_asked(study, monkeypatch):
    asked, answer = [], VLM.answer

    def noted(model, requests):
        asked.extend(requests if model.hooks.counts_flops else ())  # A timed reply counts no FLOPs.
        return answer(model, requests)

    monkeypatch.setattr(VLM, "answer", noted)
    make(study.config | {"recommendation": {"retain": 0.9}}, "tables/best_setting.parquet")
    keys = ["sample", "setting", "control", "token_ids"]
    before, after = (pl.read_parquet(folder / SHARD, columns=keys) for folder in (KEPT, study.results))
    new = after.join(before, on=keys, how="anti", nulls_equal=True)
    assert len(after) - len(new) >= 8 and sum(each.strategy.max_new_tokens == 5 for each in asked) <= len(new)
    assert "earlier search on these results used another bar" in study.table("best_setting")["note"][0]
