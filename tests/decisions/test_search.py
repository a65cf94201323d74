"""The search on a scripted backend, whose replies and times are known."""

import json
from functools import partial
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest

from decisions.scripted import Scripted, pixel, samples
from visual_depth import Cut, FastV, InputError, Pool, Precision, Resolution, Sample, ShortV, Then, compare
from visual_depth.core import evidence
from visual_depth.core.ask import ModelInfo, PromptFormat
from visual_depth.core.schedules import search
from visual_depth.core.schedules.search_state import SearchState, StateFile
from visual_depth.core.stored_answer import StoredAnswer
from visual_depth.core.wording import other_settings
from visual_depth.core.workload import Workload, equal_weights
from visual_depth.data.prompts import Wording

SETTINGS = [Resolution(0.75), Resolution(0.5), Resolution(0.125), FastV(0.5)]


def stored_state(folder):
    (path,) = folder.glob("ledgers/*.parquet")
    return SearchState.model_validate_json(pl.read_parquet(path)["json"].item())


def workload_of(draw):
    return Workload(draw, equal_weights(draw), PromptFormat("", "short", Wording()), ModelInfo(2, {}), 0)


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


def test_without_truths_the_guarantee_is_about_agreement_and_base_is_repeated_only_in_the_pilot():
    backend = Scripted()
    result = compare(backend, samples(100, truth=False), SETTINGS, search=True)
    assert result.best == Resolution(0.5) and "the guarantee is about agreement with base" in result.note
    assert backend.asked["noise_floor"] == 12


def test_where_the_data_ends_it_gives_the_share_that_holds_and_how_many_would_do(tmp_path):
    backend = Scripted()
    first = compare(backend, samples(60), SETTINGS, search=True, store=tmp_path)
    assert first.best is None and "can guarantee only that it keeps 92%" in first.note
    needed = int(first.note.split(" in all")[0].split()[-1])
    grown = compare(backend, samples(needed), SETTINGS, search=True, store=tmp_path)
    assert grown.best == Resolution(0.5) and backend.asked["Resolution(0.5)"] <= needed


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


def test_a_setting_whose_work_hides_its_saving_is_timed_again_on_another_machine(tmp_path):
    class FastInIntegers(Scripted):
        def true_ms(self, request):
            return super().true_ms(request) * (0.4 if request.method == int8 else 1)

        def answer(self, requests):
            if next(self.calls) == 3:
                raise KeyboardInterrupt
            return super().answer(requests)

    int8, backend = Precision(tower="int8"), FastInIntegers()
    run = partial(compare, backend, samples(400), [Resolution(0.75), int8], search=True, store=tmp_path)
    with pytest.raises(KeyboardInterrupt):
        run()
    state = stored_state(tmp_path)
    assert state.race.trials[int8.label].saving > 0.5 and not state.race.among("confirmed")
    StateFile(tmp_path / "ledgers", state.key).write(state.model_copy(update={"timed_on": "another machine"}))
    assert run().best == int8


def test_an_untimed_setting_with_other_weights_is_not_said_to_save_nothing(monkeypatch):
    verdicts = []
    monkeypatch.setattr(search.Search, "record", lambda self, verdict: verdicts.append(verdict))
    compare(Scripted(is_busy=True), samples(20), [Resolution(0.5), FastV(0.5), Precision(tower="int8")], search=True)
    assert list(other_settings(verdicts[-1])) == [
        "Only a timing can tell what is saved by Precision(tower='int8'), and there is none.",
        "Under 5% of the time would be saved by FastV(0.5) (not timed).",
    ]


def test_other_data_get_a_new_race_and_lost_images_leave_the_old_one(tmp_path):
    compare(Scripted(), samples(60), SETTINGS, search=True, store=tmp_path)
    order = stored_state(tmp_path).order
    assert not stored_state(tmp_path).on(order[:29], None).race.trials
    leader = stored_state(tmp_path).on(order[5:], None).race.trials["Resolution(0.5)"]
    assert (leader.n, [alpha.start for alpha in leader.alphas]) == (55, [0, 7])


def test_a_larger_draw_from_the_same_source_goes_on_and_a_source_that_grew_starts_again(tmp_path):
    compare(Scripted(), samples(60), SETTINGS, search=True, store=tmp_path)
    state = stored_state(tmp_path).model_copy(update={"data": "source"})
    assert state.model_copy(deep=True).on([*state.order, "new"], "source").race.seen == 60
    assert state.on([*state.order, "new"], "source with more rows").race.seen == 0


def test_rows_that_are_appended_after_a_confirmation_are_asked(tmp_path):
    class LosesHalfOfTheNewRows(Scripted):
        def says(self, request, right):
            is_lost = request.method == Resolution(0.5) and int(right) >= 150 and int(right) % 2
            return "?" if is_lost else super().says(request, right)

    backend, options = LosesHalfOfTheNewRows(), {"search": True, "store": tmp_path}
    assert compare(backend, samples(150), [Resolution(0.5)], **options).best == Resolution(0.5)
    grown = compare(backend, samples(1500), [Resolution(0.5)], **options)
    assert grown.best is None and grown.table["retained"].item() < 0.8
    assert "of the 1,500 images" in grown.note and "earlier search on these results used other data" in grown.note


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"retain": 0.9}, "another bar"),
        ({"metric": lambda text, truths: text.strip() in truths}, "another metric"),
        ({"settings": SETTINGS[:2]}, "another list of methods"),
    ],
)
def test_the_answer_says_how_an_earlier_search_differed(tmp_path, change, said):
    options = {"settings": SETTINGS, "metric": lambda text, truths: text in truths, "search": True, "store": tmp_path}
    for _ in range(2):
        assert "earlier search" not in compare(Scripted(), samples(100), **options).note
    assert f"earlier search on these results used {said}." in compare(Scripted(), samples(100), **options | change).note


@pytest.fixture
def on_its_clock(monkeypatch):
    backend = Scripted(tower_ms=5000)
    for module in (search, evidence):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: backend.clock))
    return backend


@pytest.mark.parametrize("minutes", [1, 2, 3.5, 9])
def test_the_time_limit_holds_to_within_one_reply(on_its_clock, minutes):
    result = compare(on_its_clock, samples(400), SETTINGS, search=True, minutes=minutes)
    assert on_its_clock.clock == pytest.approx(60 * minutes, abs=5)
    assert result.best is None and f"ran out after {result.replies['sample'].n_unique()} of 400 images" in result.note
    with pytest.raises(InputError, match="search=True"):
        compare(on_its_clock, samples(120), SETTINGS, minutes=30)


def test_with_many_settings_and_little_time_the_likeliest_get_the_images(on_its_clock):
    many = [*(FastV(share / 40) for share in range(1, 30)), Resolution(0.75), Resolution(0.5)]
    result = compare(on_its_clock, samples(40), many, search=True, minutes=6)
    assert "Resolution(0.5) is the best estimate" in result.note and on_its_clock.asked["Resolution(0.5)"] >= 25
    assert len(on_its_clock.asked) <= 10


def test_a_leader_on_the_bar_does_not_use_up_the_images_before_the_other_settings_join(tmp_path):
    class OnTheBar(Scripted):
        def says(self, request, right):
            return (
                "?" if isinstance(request.method, Resolution) and int(right) % 20 == 7 else super().says(request, right)
            )

        def work(self, request):
            return 0.7 if request.method == FastV(0.5) else super().work(request)

    first_six = [Resolution(scale) for scale in (0.125, 0.5, 0.51, 0.52, 0.53, 0.54)]
    result = compare(OnTheBar(), samples(400), [*first_six, FastV(0.5)], search=True, store=tmp_path)
    assert result.best == FastV(0.5)
    # The near misses are named before the setting that failed at once, though that would save more.
    others = StoredAnswer(stored_state(tmp_path).answers).others
    assert "is not confirmed" in others[0] and others[-1].startswith("Resolution(0.125) fell short")


def test_a_failed_check_ends_it_early_and_withholds_the_answer():
    backend = Scripted(blind=True)
    result = compare(backend, samples(500), SETTINGS, search=True)
    assert result.best is None and "does not need the image" in result.note and backend.asked["Cut(2)"] < 100


def test_when_every_setting_is_bad_it_says_to_change_nothing():
    backend = Scripted(sharp=1)
    assert "Change nothing." in compare(backend, samples(500), SETTINGS, search=True).note
    assert backend.asked["Cut(2)"] == 12


def test_a_saving_in_flops_that_saves_no_time_is_not_the_answer():
    class Slow(Scripted):
        def true_ms(self, request):
            return self.tower_ms if request.method == Pool(0.5) else super().true_ms(request)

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

    assert compare(Extracts(), samples(100, truth=False), SETTINGS, search=True).note.count("by json_fields")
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
    first = list(workload_of(draw).places.values())[:55]
    assert sum(draw[places[0]].subset == "rare" for places in first) == 5
    assert 18 <= sum(len(places) == 9 for places in first) <= 32


def test_only_samples_with_a_truth_are_evidence_if_some_have_one():
    workload = workload_of([*samples(3, truth=False), samples(4)[3]])
    assert list(workload.places.values())[: workload.scored_entries] == [[3]]


def test_a_setting_that_was_only_outrun_is_not_said_to_fall_short(tmp_path):
    backend = Scripted(sharp=0.25)
    backend.is_portable = lambda method: method == Resolution(0.25)
    compare(backend, samples(100), [Resolution(0.25), Resolution(0.75)], search=True, store=tmp_path)
    plain, ours = stored_state(tmp_path).answers
    assert plain["recommended"] and "does not settle" in ours["note"] and "Change nothing" not in ours["note"]
