"""The search on a scripted backend, whose replies and times are known."""

import json
from collections import Counter
from dataclasses import dataclass
from io import BytesIO
from itertools import count
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from PIL import Image

from visual_depth import Cut, FastV, InputError, Pool, Resolution, Sample, ShortV, Then, compare
from visual_depth.backends.backend import Disturbed, Timing
from visual_depth.core import search
from visual_depth.core.ledger import Ledger, images_in_order
from visual_depth.families.flops import Trace
from visual_depth.requests import Reply

SETTINGS = [Resolution(0.75), Resolution(0.5), Resolution(0.125), FastV(0.5)]


def pixel(index):
    file = BytesIO()
    Image.new("RGB", (1, 1), (index % 256, index // 256, 0)).save(file, "PNG")
    return file.getvalue()


def samples(size, truth=True, per_image=1):
    return [Sample(str(n), pixel(n // per_image), f"Say {n}", truth=[str(n)] * truth) for n in range(size)]


@dataclass
class Scripted:
    """At scale s it saves 1 - s of everything, and under `sharp` it is wrong. It notes all that it is asked."""

    sharp: float = 0.5
    blind: bool = False
    is_busy: bool = False
    tower_ms: float = 10_000
    layers = 2

    def __post_init__(self):
        self.asked, self.timed, self.calls = Counter(), Counter(), count()
        self.identity = {"source": "s", "revision": None, "processor": {}, "dtype": "float32", "device": "cpu"}

    def says(self, request, right):
        sees = request.turn.images and getattr(request.method, "scale", 1) >= self.sharp
        return right if sees or self.blind else "?"

    def answer(self, requests):
        replies = {}
        for request in requests:
            name = "noise_floor" if request.replica else request.method.label if request.turn.images else "no_image"
            self.asked[name] += 1
            trace = Trace([10, 10], [10, 10], [8, 8], round(1000 * getattr(request.method, "scale", 1)))
            replies[request] = Reply([[1]], [self.says(request, request.turn.text.split()[1])], 8, 2, trace)
        yield replies

    def prepare(self, methods):
        pass

    def costs(self, trace, new_tokens):
        gflops = sum(each.vision_flops for each in (trace, trace.earlier) if each) / 1e9
        return dict.fromkeys(("prefill_gflops", "decode_gflops", "scoring_gflops"), 0) | {
            "vision_gflops": gflops,
            "gflops": gflops,
        }

    def is_portable(self, method):
        return isinstance(method, Resolution)

    def time(self, turn, methods):
        if self.is_busy:
            raise Disturbed
        self.timed.update(method.label for method in methods)
        return {method: Timing(self.tower_ms * getattr(method, "scale", 1), 0, 0) for method in methods}


def states(result):
    return dict(result.rounds["setting", "state"].rows())


def test_it_confirms_the_cheapest_good_setting_and_spends_little_on_the_rest():
    backend = Scripted()
    result = compare(backend, samples(120), SETTINGS, search=True)
    assert result.best == Resolution(0.5) and "Confirmed on" in result.note
    assert states(result) == {
        "Resolution(0.75)": "dropped",
        "Resolution(0.5)": "confirmed",
        "Resolution(0.125)": "dropped",
        "FastV(0.5)": "no effect",
    }
    assert backend.asked["Resolution(0.5)"] <= 90
    assert (backend.asked["FastV(0.5)"], backend.asked["Resolution(0.125)"]) == (2, 2)
    assert backend.asked["no_image"] <= 12 and not backend.asked["noise_floor"]
    assert set(backend.timed) == {"Method()", "Resolution(0.5)"}
    assert result.table.filter("confirmed").select("retained", "latency_saved").row(0) == (1, 0.5)
    assert result.rounds.filter(pl.col("low") >= 0.95)["state"].to_list() == ["confirmed"]
    assert (
        result.rounds.select((pl.col("low") <= pl.col("retained")) & (pl.col("retained") <= pl.col("high")))
        .min()
        .item()
    )


def test_it_tries_values_between_the_last_good_setting_and_the_first_bad_one():
    result = compare(Scripted(sharp=0.3), samples(400), SETTINGS, search=True)
    assert result.best == Resolution(0.312) and states(result)["Resolution(0.218)"] == "dropped"


@pytest.mark.parametrize(
    ("one", "other", "halfway"),
    [
        (Cut(8), Cut(3), Cut(5)),
        (Cut(4), Cut(3), None),
        (ShortV(2, (1, 2, 3, 4)), ShortV(4, (1, 2, 3, 4)), ShortV(3, (1, 2, 3, 4))),
        (Then(Resolution(0.5), FastV(0.5)), Then(Resolution(0.25), FastV(0.5)), Then(Resolution(0.375), FastV(0.5))),
        (FastV(0.5, layer=1), FastV(0.25, layer=3), None),
        (Pool(0.5), Resolution(0.25), None),
    ],
)
def test_halfway(one, other, halfway):
    assert one.halfway_to(other) == halfway


def test_without_truths_the_promise_is_about_agreement_and_base_is_repeated_only_in_the_pilot():
    backend = Scripted()
    result = compare(backend, samples(100, truth=False), SETTINGS, search=True)
    assert result.best == Resolution(0.5) and "the promise is about agreement with base" in result.note
    assert backend.asked["noise_floor"] == 12


def test_where_the_data_ends_it_gives_the_share_that_holds_and_a_larger_study_goes_on(tmp_path):
    backend = Scripted()
    first = compare(backend, samples(60), SETTINGS, search=True, store=tmp_path)
    assert first.best is None and "can promise only that it keeps 92%" in first.note
    needed = int(first.note.split(" in all")[0].split()[-1])
    grown = compare(backend, samples(needed), SETTINGS, search=True, store=tmp_path)
    assert grown.best == Resolution(0.5) and backend.asked["Resolution(0.5)"] <= 90
    assert grown.rounds.head(len(first.rounds)).equals(first.rounds)
    assert grown.rounds["staked"].max() == first.rounds["staked"].max()


def test_a_search_that_was_stopped_ends_as_one_that_was_not(tmp_path):
    class Stopped(Scripted):
        def answer(self, requests):
            if next(self.calls) == 6:
                raise KeyboardInterrupt
            return super().answer(requests)

    backend, whole = Stopped(), Scripted()
    with pytest.raises(KeyboardInterrupt):
        compare(backend, samples(120), SETTINGS, search=True, store=tmp_path)
    resumed = compare(backend, samples(120), SETTINGS, search=True, store=tmp_path)
    assert resumed.rounds.equals(compare(whole, samples(120), SETTINGS, search=True).rounds)
    assert backend.asked["Resolution(0.5)"] == whole.asked["Resolution(0.5)"]


def test_other_data_get_a_new_race_and_lost_images_leave_the_old_one(tmp_path):
    compare(Scripted(), samples(60), SETTINGS, search=True, store=tmp_path)
    (path,) = tmp_path.glob("ledgers/*.parquet")
    order = Ledger.read(path).order
    assert not Ledger.read(path).on(order[:29]).race.trials
    leader = Ledger.read(path).on(order[5:]).race.trials["Resolution(0.5)"]
    assert (leader.n, [stake.start for stake in leader.alphas]) == (55, [0, 7])


def test_the_time_budget_ends_it(monkeypatch):
    backend = Scripted()
    monkeypatch.setattr(search, "time", SimpleNamespace(monotonic=lambda: 60 * backend.asked["Cut(2)"]))
    result = compare(backend, samples(120), SETTINGS, search=True, minutes=30)
    assert result.best is None and backend.asked["Cut(2)"] == 30
    with pytest.raises(InputError, match="search=True"):
        compare(backend, samples(120), SETTINGS, minutes=30)


def test_a_doubt_ends_it_early_and_withholds_the_answer():
    backend = Scripted(blind=True)
    result = compare(backend, samples(500), SETTINGS, search=True)
    assert result.best is None and "does not need the image" in result.note and backend.asked["Cut(2)"] < 100


def test_when_every_setting_is_bad_it_says_to_change_nothing():
    backend = Scripted(sharp=1)
    assert "Change nothing." in compare(backend, samples(500), SETTINGS, search=True).note
    assert backend.asked["Cut(2)"] == 12


def test_a_saving_in_flops_that_saves_no_time_is_not_the_answer():
    class Slow(Scripted):
        def time(self, turn, methods):
            return super().time(turn, methods) | (
                {Pool(0.5): Timing(self.tower_ms, 0, 0)} if Pool(0.5) in methods else {}
            )

    for tower_ms in (10, 10_000):  # It is timed first, or once it is confirmed.
        result = compare(Slow(tower_ms=tower_ms), samples(300), [Pool(0.5), Resolution(0.75)], search=True)
        assert result.best == Resolution(0.75) and states(result)["Pool(0.5)"] == "no effect"


def test_a_busy_machine_gets_no_answer_until_it_is_idle(tmp_path):
    backend = Scripted(is_busy=True)
    busy = compare(backend, samples(120), SETTINGS, search=True, store=tmp_path)
    assert busy.best is None and "too busy" in busy.note
    backend.is_busy, asked = False, backend.asked.total()
    assert compare(backend, samples(120), SETTINGS, search=True, store=tmp_path).best == Resolution(0.5)
    assert backend.asked.total() == asked


def test_many_questions_on_few_images_confirm_nothing():
    assert compare(Scripted(), samples(400, per_image=10), SETTINGS, search=True).best is None


def test_json_is_scored_by_its_fields_without_being_asked_to():
    class Extracts(Scripted):
        def says(self, request, right):
            fields = {"total": int(right), "paid": True}
            if request.method == Resolution(0.5):
                return f"```json\n{json.dumps(fields, sort_keys=True, indent=2)}\n```"
            return super().says(request, json.dumps(fields))

    assert compare(Extracts(), samples(100, truth=False), SETTINGS, search=True).note.startswith("By json_fields")
    asked = [
        Sample(each.id, each.images, each.question, truth=[f'{{"total": {each.id}, "paid": true}}'])
        for each in samples(100)
    ]
    assert compare(Extracts(), asked, SETTINGS, search=True).best == Resolution(0.5)


def test_any_stretch_of_the_order_is_a_fair_sample():
    """The draw takes subsets in turn, and brings an image with many questions early."""
    rng = np.random.default_rng(0)
    common = rng.permutation([*range(100), *np.repeat(range(100, 200), 9)])
    draw = [Sample(f"r{n}", pixel(900 + n), subset="rare") for n in range(20)]
    draw += [Sample(f"c{n}", pixel(int(image)), subset="common") for n, image in enumerate(common)]
    first = list(images_in_order(draw, 0).values())[:55]
    assert sum(draw[places[0]].subset == "rare" for places in first) == 5
    assert 18 <= sum(len(places) == 9 for places in first) <= 32


def test_only_samples_with_a_truth_take_part_if_some_have_one():
    assert list(images_in_order([*samples(3, truth=False), samples(4)[3]], 0).values()) == [[3]]


def test_a_setting_that_was_only_outrun_is_not_said_to_fall_short(tmp_path):
    backend = Scripted(sharp=0.25)
    backend.is_portable = lambda method: method == Resolution(0.25)
    compare(backend, samples(100), [Resolution(0.25), Resolution(0.75)], search=True, store=tmp_path)
    plain, ours = Ledger.read(next(tmp_path.glob("ledgers/*.parquet"))).answers
    assert plain["recommended"] and "does not settle" in ours["note"] and "Change nothing" not in ours["note"]
