"""An export of any setting replies as that setting did in the study."""

import json
from pathlib import Path
from unittest.mock import patch

import polars as pl
import pytest

from in_process import make, steady_clock
from visual_depth import FastV, InputError, load_cut
from visual_depth.backends.local import LocalModel
from visual_depth.cli import main

OWN = """
from dataclasses import dataclass
from pathlib import Path
from visual_depth import KeepTop, Method

Path("ran").touch()

def latest(tokens, seen):
    return tokens.order.float()

@dataclass(frozen=True)
class Latest(Method):
    share: float

    def steps(self, layers):
        return [KeepTop(after=1, share=self.share, score=latest)]
"""


def studied(label):
    rows = pl.read_parquet("results/tables/methods_samples.parquet").filter(setting=label)
    return rows.sort("sample")["text"].to_list()


def questions(images):
    return [([image], f"What is {n}?") for n, image in enumerate(images)]


def test_each_kind_of_setting_replies_as_it_did_alone_and_in_a_batch(images, config_for, capsys):
    both = {"use": "Then", "first": {"use": "Resolution", "scale": 0.5}, "second": {"use": "Pool"}}
    methods = [
        {"use": "Cut", "layer": 1},
        {"use": "FastV", "share": 0.25, "distil": True},
        {"use": "ShortV", "frozen": 3},
    ]
    make(config_for([*methods, both]), "tables/methods.parquet")
    labels = pl.read_parquet("results/tables/methods.parquet")["setting"].unique(maintain_order=True)
    labels = [
        "Cut(1)",
        "FastV(0.25)",
        "FastV(0.25)+adapter",
        "ShortV(3)",
        labels.filter(labels.str.contains("Pool"))[0],
    ]
    assert len({tuple(studied(label)) for label in labels}) == len(labels)
    for number, label in enumerate(labels):
        assert main(["export", "results", str(number), "--setting", label.lower()]) == 0
        model = load_cut(str(number))
        assert model.answer_batch(questions(images)) == studied(label)
        assert model.answer(*questions(images)[1]) == studied(label)[1]
        assert model.cut == (1 if label == "Cut(1)" else None)
        card = Path(f"{number}/README.md").read_text()
        assert "Nothing is guaranteed" in card and "`exact_match`" in card
        assert ("undo = apply(" if "Pool" in label else "needs `load_cut`") in card
        assert json.loads(Path(f"{number}/visual_depth.json").read_text())["format_version"] == 2

    assert main(["export", "results", "out", "--setting", "FastV(0.5)"]) == 1
    assert "the nearest is 'FastV(0.25)'" in capsys.readouterr().err and not Path("out").exists()


def test_a_method_of_ones_own_runs_only_when_its_code_is_named(images, config_for):
    Path("mine.py").write_text(OWN)
    make(config_for([{"use": "mine.py:Latest", "share": 0.25}]), "tables/methods.parquet")
    moved = Path("mine.py").rename("moved.py")
    Path("mine.py").write_text(OWN + "# edited")
    Path("ran").unlink()
    assert main(["export", "results", "out", "--setting", "Latest(0.25)"]) == 0
    assert "code=['mine.py']" in Path("out/README.md").read_text()
    with pytest.raises(InputError, match=r"code='mine.py'"):
        load_cut("out")
    assert not Path("ran").exists()
    with pytest.raises(InputError, match="edited since"):
        load_cut("out", code="mine.py")
    assert load_cut("out", code=moved).answer_batch(questions(images)) == studied("Latest(0.25)")


def test_best_is_the_confirmed_setting_and_its_card_says_what_is_guaranteed(images, config_for, capsys):
    """Keeping every token changes no reply, and the clock is made to favour it."""
    config = config_for([{"use": "FastV", "share": 1.0}])
    # Random weights never end a reply, which would withhold the answer.
    with steady_clock({FastV(1.0): 60}), patch("visual_depth.core.validity._cut_off", lambda *_: ()):
        make(config, "tables/best_setting.parquet", "tables/methods.parquet")
    assert main(["export", "results", "out", "--best"]) == 0
    assert load_cut("out").method == FastV(1.0)
    card = Path("out/README.md").read_text()
    for said in (
        "**Confirmed on `d`.**",
        "asked for 30.0%",
        "kept 100.0% on 6 samples",
        "| 100 (100 to 100) | 60 (60 to 60) | 40.0% (40.0% to 40.0%) |",
    ):
        assert said in card
    assert "The study noted:\n\n    Confirmed on 6 images" in card
    assert "    {question}\n    Answer with a single word or number.\n" in card

    make(config | {"recommendation": {"retain": 0.95}}, "tables/best_setting.parquet")
    assert main(["export", "results", "strict", "--best"]) == 1
    assert "no setting is confirmed" in capsys.readouterr().err and not Path("strict").exists()


@pytest.mark.parametrize(
    ("entry", "label"),
    [({"use": "Downscale", "longest_edge": 32}, "Downscale(32)"), ({"use": "FastV", "share": 0.5}, "FastV(0.5)")],
)
def test_a_local_model_is_timed_under_load_in_batches(images, config_for, entry, label, capsys, monkeypatch):
    batches, answer = [], LocalModel.answer
    monkeypatch.setattr(LocalModel, "answer", lambda model, asked: batches.append(len(asked)) or answer(model, asked))
    monkeypatch.setattr("visual_depth.backends.contention.is_disturbed", lambda *_: False)
    config = config_for([entry]) | {"recommendation": {"minimise": "throughput"}}
    config["models"][0]["in_flight"] = 3
    make(config, "tables/methods.parquet")
    for row in pl.read_parquet("results/tables/method_costs.parquet").to_dicts():
        assert row["in_flight"] == 3 and row["replies_per_second"] == pytest.approx(1000 / row["latency_ms"])
        assert row["latency_ms"] < row["median_ms"] <= row["p95_ms"]
    assert batches.count(3) == 2 * row["timings"]

    assert main(["export", "results", "out", "--setting", label]) == 0
    capsys.readouterr()
    main(["verify", "out", "--data", "t.csv", "--in-flight", "5", "--json"])
    assert json.loads(capsys.readouterr().out)["under_load"]["setting"]["replies_per_second"] > 0 and 5 in batches
