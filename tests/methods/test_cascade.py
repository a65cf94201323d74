"""A cascade: its confidence, its work, its price, and its place in a study."""

import math
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import torch

from decisions.scripted import Scripted, number_in, samples
from decisions.simulated_timings import measured
from in_process import steady_clock
from oracle import Oracle
from tiny_models import LAYERS, chart, picture
from visual_depth import Cascade, Cut, FastV, InputError, Resolution, Sample, Then, compare
from visual_depth.methods.method import Method
from visual_depth.methods.registry import FOR_KNOWN_FAMILIES, settings_of
from visual_depth.store import parquet

TEXT = "What is this?"


@pytest.mark.parametrize("family", ["llava"])
def test_log_probabilities_are_stock_generates_with_the_end_token(family, tiny_vlm, tiny_folder):
    vlm = tiny_vlm(family)
    oracle, ended = Oracle.load(tiny_folder(family), vlm.model.device), []
    for image in map(picture, range(4)):
        (reply,) = vlm.sweep([image], TEXT, [Method()], 24)
        options = {
            "do_sample": False,
            "repetition_penalty": 1.0,
            "output_logits": True,
            "return_dict_in_generate": True,
        }
        output = oracle.model.generate(**oracle.inputs([image], TEXT), max_new_tokens=24, **options)
        expected = torch.cat(output.logits).log_softmax(1).amax(1).tolist()
        assert reply.log_probabilities == pytest.approx(expected, abs=1e-3)
        assert reply.log_probability == pytest.approx(sum(expected), abs=1e-2)
        ended.append(len(reply.token_ids) < len(expected))
    assert any(ended)


@pytest.mark.parametrize(("by", "summary"), [("mean", np.mean), ("least", min)])
def test_it_asks_again_only_under_its_threshold_and_pays_for_both(llava, monkeypatch, by, summary):
    cheap, base, middle = llava.sweep([picture(1)], TEXT, [Cut(0), Cut(LAYERS), Cut(2)], 4)
    confidence, asked, real = math.exp(summary(cheap.log_probabilities)), [], llava.answer_itself
    monkeypatch.setattr(llava, "answer_itself", lambda own, *more: asked.extend(own) or real(own, *more))
    (sure,) = llava.sweep([picture(1)], TEXT, [Cascade(Cut(0), 0.99 * confidence, by=by)], 4)
    assert sure == cheap and [each.method for each in asked] == [Cut(0)]
    unsure = [Cascade(Cut(0), 1.01 * confidence, then, by) for then in (None, Cut(2))]
    for reply, second in zip(llava.sweep([picture(1)], TEXT, unsure, 4), (base, middle), strict=True):
        assert reply.token_ids == second.token_ids != cheap.token_ids
        assert llava.costs(reply.trace, 4)["gflops"] == pytest.approx(
            sum(llava.costs(each.trace, 4)["gflops"] for each in (cheap, second))
        )


def test_what_is_combined_with_it_acts_in_both_passes(llava):
    always, never = (Then(Cascade(Cut(3), threshold), FastV(0.3)) for threshold in (1, 0))
    settings = [always, FastV(0.3), never, Then(Cut(3), FastV(0.3))]
    again, second, once, first = llava.sweep([picture(1)], TEXT, settings, 4)
    assert once == first and again == replace(second, trace=replace(second.trace, earlier=first.trace))
    for faulty in (lambda: Then(always, never), lambda: Cascade(always, 0.5), lambda: Cascade(Cut(1), 80)):
        with pytest.raises(InputError):
            faulty()


class Knowing(Scripted):
    """At a low resolution it fails on every fourth image, and knows it."""

    unsure = range(0, 1000, 4)

    def reply(self, request):
        reply, fails = super().reply(request), self.work(request) < 1 and number_in(request) in self.unsure
        texts = ["?"] if fails else reply.texts
        return replace(reply, texts=texts, log_probabilities=[math.log(0.3 if fails else 0.85)])


CASCADES = [Cascade(Resolution(0.125), threshold) for threshold in (0.9, 0.5, 0.4, 0.2)]


def test_all_its_thresholds_cost_the_replies_of_its_two_settings():
    backend = Knowing(sharp=0)
    result = compare(backend, samples(100), CASCADES)
    assert backend.asked["Resolution(0.125)"] == 100 == backend.asked["noise_floor"] and len(backend.asked) == 4
    assert result.table["retained"].to_list() == [1, 1, 1, 0.75] and result.best in CASCADES[1:3]
    for column in ("flops_saved", "latency_saved"):
        assert result.table[column].to_list() == pytest.approx([-0.125, 0.625, 0.625, 0.875], abs=0.002)


def test_a_search_chooses_its_threshold_on_the_pilot_and_confirms_it_on_fresh_images():
    result = compare(Knowing(sharp=0), samples(200), [Resolution(0.125), *CASCADES], search=True)
    assert result.best in CASCADES[1:3]
    own = result.rounds.filter(setting=result.best.label)
    assert own.filter(pl.col("n") <= 12)["staked"].max() <= 0.2 < own["staked"].max()
    assert result.rounds.filter(setting=CASCADES[0].label)["state"][-1] == "no effect"


def test_the_interval_on_its_saving_allows_for_how_often_it_asks_again():
    rng, covered = np.random.default_rng(0), 0
    for _ in range(60):
        backend = Knowing(sharp=0)
        backend.unsure = set(np.flatnonzero(rng.random(100) < 0.25))
        _, row = measured(backend, [CASCADES[1]])
        covered += row["latency_saved_low"] <= 0.625 <= row["latency_saved_high"] < 0.8
    assert covered >= 57


def test_a_stored_reply_without_log_probabilities_is_asked_again_only_by_a_cascade(llava, tmp_path, monkeypatch):
    draw, asked, real = [Sample(n, [picture(n)], TEXT) for n in range(2)], [], llava.answer
    compare(llava, draw, [Cut(1), Cut(2)], store=tmp_path, max_new_tokens=2)
    for file in tmp_path.glob("*.parquet"):
        rows = pl.read_parquet(file).drop("log_probabilities").to_dicts()
        parquet.write(file, "replies", [rows], parquet.read_footer(file).provenance)
    monkeypatch.setattr(llava, "answer", lambda requests: asked.extend(requests) or real(requests))
    for _ in range(2):
        with steady_clock():
            compare(llava, draw, [Cut(1), Cut(2), Cascade(Cut(1), 0.5)], store=tmp_path, max_new_tokens=2)
        assert len(set(asked)) == 2 and {each.method for each in asked} == {Cut(1)} and len(asked) <= 4


@pytest.mark.slow
def test_every_built_in_method_can_race_on_a_real_engine(tiny_vlm):
    vlm = tiny_vlm("smolvlm")
    settings = [each for name in set(FOR_KNOWN_FAMILIES) - {"ShortV"} for each in settings_of({"use": name}, LAYERS)]
    draw = [Sample(n, [chart(n)], TEXT) for n in range(5)]
    result = compare(vlm, draw, settings, search=True, max_new_tokens=2, minimise="flops")
    assert set(result.rounds["method"]) == set(FOR_KNOWN_FAMILIES) - {"ShortV"}
    saved = dict(result.table["setting", "flops_saved"].rows())
    assert 0 < saved["ToMe(0.5)"] < saved["ToMe(0.25)"] and saved["Cascade(Resolution(0.5), 0.9)"] < 0
