"""`compare`, the core without a workflow."""

from dataclasses import dataclass
from unittest.mock import patch

import polars as pl
import pytest

from decisions import scripted
from decisions.scripted import Scripted
from in_process import counting, make, steady_clock
from oracle import Oracle
from tiny_models import LAYERS, picture
from tiny_study import QUESTIONS, TinyStudy
from visual_depth import Cut, FastV, InputError, KeepTop, Method, Resolution, Sample, ShortV, compare, load_model
from visual_depth.backends.engine.vlm import VLM

SETTINGS = [Resolution(0.5), FastV(1.0), Cut(1)]


@pytest.fixture(scope="module")
def vlm(tiny_folder):
    return load_model(tiny_folder("qwen2_vl"))


def samples(count=4, **more):
    return [
        Sample(id=index, images=[picture(index)], question=f"What is number {index}?", **more) for index in range(count)
    ]


def test_any_backend_gets_the_cheapest_confirmed_setting():
    settings = [Resolution(0.25), Resolution(0.75), Resolution(0.5)]
    saved = pl.col("latency_saved").round(6)
    result = compare(Scripted(), scripted.samples(70), settings)
    assert result.best is settings[2] and "the 70 images, by answer_match. Confirmed on 70 images" in result.note
    assert result.table.select("setting", "n", "retained", "confirmed", "flops_saved", saved).rows() == [
        ("Resolution(0.25)", 70, 0, False, 0.75, 0.75),
        ("Resolution(0.75)", 70, 1, True, 0.25, 0.25),
        ("Resolution(0.5)", 70, 1, True, 0.5, 0.5),
    ]
    assert result.table["low"][2] == pytest.approx(0.95 ** (67 / 70), abs=0.001)
    few = compare(Scripted(), scripted.samples(10, truth=False), settings)
    assert few.best is None and not few.table["confirmed"].any() and "needs 67 images" in few.note


def test_a_function_is_the_metric():
    def any_digit(text, references):
        return text.isdigit()

    result = compare(Scripted(sharp=0), scripted.samples(70), [Resolution(0.25)], metric=any_digit)
    assert result.best == Resolution(0.25) and "by any_digit" in result.note


def test_its_replies_are_stocks_and_it_writes_no_file(vlm, tiny_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    result, oracle = compare(vlm, samples(), SETTINGS, max_new_tokens=5), Oracle.load(tiny_folder("qwen2_vl"))
    for name, tokens in result.replies.filter(setting="Cut(1)")["sample", "token_ids"].rows():
        inputs = oracle.inputs([picture(int(name))], f"What is number {name}?\nAnswer with a single word or number.")
        assert tokens == oracle.generate(inputs, Cut(1), 5)
    assert result.table.filter(setting="FastV(1.0)")["retained"].item() == 1
    assert not list(tmp_path.iterdir())


def test_it_finds_what_the_workflow_finds(vlm, tiny_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    methods = [{"use": "Resolution", "scale": 0.5}, {"use": "FastV", "share": 1.0}, {"use": "Cut", "layer": 1}]
    dataset = QUESTIONS | {"columns": {"answer": None}}
    study = TinyStudy(
        tmp_path, tiny_folder("qwen2_vl"), datasets=[dataset], methods=methods, recommendation={"retain": 0.2}
    )
    # Random weights never end a reply, which would withhold the answer.
    with steady_clock(dict.fromkeys(SETTINGS, 60)), patch("visual_depth.core.validity._cut_off", lambda *_: ()):
        make(study.config, "tables/methods.parquet", "tables/best_setting.parquet")
        result = compare(vlm, samples(), SETTINGS, retain=0.2, max_new_tokens=5)
    tabled = study.table("methods").filter(metric="exact_match").join(result.table, on="setting")
    assert len(tabled) == 3
    for column in ("n", "retained", "flops_saved", "latency_saved"):
        assert tabled[column].to_list() == pytest.approx(tabled[f"{column}_right"].to_list())
    assert result.best.label == study.table("best_setting").filter("recommended")["setting"].item()


def test_a_store_spares_the_replies_but_not_those_of_code_that_may_have_been_edited(vlm, tmp_path):
    def own(sign):
        @dataclass(frozen=True)
        class Latest(Method):
            def steps(self, layers):
                return [KeepTop(1, 0.25, lambda tokens, seen: sign * tokens.order.float())]

        return Latest()

    def replies(settings, store):
        return compare(vlm, samples(), settings, max_new_tokens=5, store=store).replies["token_ids", "first_token_kl"]

    first = replies(SETTINGS, tmp_path)
    with patch.object(VLM, "answer", None), steady_clock():
        assert replies(SETTINGS, tmp_path).equals(first)
    assert not replies([own(1)], tmp_path).equals(replies([own(-1)], tmp_path))


def test_options_are_answered_by_letter_and_images_may_be_paths(vlm, tmp_path):
    picture(0).save(tmp_path / "0.png")
    asked = [
        Sample("a", tmp_path / "0.png", "Which?", ["cat", "dog"], "B"),
        Sample("b", picture(1), "Which?", ["x", "y"], "A"),
    ]
    replies = compare(vlm, asked, [Cut(LAYERS - 1)]).replies
    assert set(replies["text"]) <= {"A", "B"} and replies.select(pl.col("choice_match_truth").null_count()).item() == 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"samples": []}, "one or more Sample"),
        ({"samples": samples(1) * 2}, "2 samples have the id '0'"),
        ({"samples": [Sample("a", [b"no picture"], "What?")]}, "sample 'a': not a readable image"),
        ({"samples": [*samples(1), Sample("a", [picture(0)])]}, "sample 'a': the task 'short' needs a question"),
        ({"samples": samples(choices=["cat", "dog"], truth="dog")}, "the letter of an option, not 'dog'"),
        ({"settings": []}, "no settings"),
        ({"settings": [Resolution]}, "is not a method"),
        ({"settings": [Cut(99)]}, "outside this model's depth"),
        ({"settings": [ShortV(2)]}, "needs an `order`"),
        ({"retain": 95}, "retain: Input should be less than or equal to 1"),
        ({"max_new_tokens": 0}, "at least 1"),
        ({"metric": "exact"}, "the nearest valid one for task 'short' is 'exact_match'"),
        ({"metric": "relaxed_accuracy"}, "needs samples with a `truth`"),
        ({"metric": lambda text: 1}, "must take two arguments"),
    ],
)
def test_bad_input_is_named_before_the_model_runs(vlm, changes, message):
    with counting() as counts, pytest.raises(InputError, match=message):
        compare(vlm, **{"samples": samples(), "settings": SETTINGS} | changes)
    assert not counts
