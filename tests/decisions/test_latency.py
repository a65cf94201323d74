"""The interval on a saving in time, on made-up clocks."""

from itertools import count
from types import SimpleNamespace

import polars as pl
import pytest
import torch

from decisions import simulated_timings as simulated
from decisions.scripted import Scripted, samples
from in_process import make, outdated
from tiny_models import picture
from visual_depth import Cut, Method, Resolution, compare, load_model
from visual_depth.backends import contention, stopwatch
from visual_depth.backends.backend import Disturbed
from visual_depth.backends.contention import is_disturbed, undisturbed
from visual_depth.backends.local import LocalModel
from visual_depth.core.latency import DISTURBED_ROUNDS_IN_A_ROW, FEWEST_ROUNDS
from visual_depth.requests import Greedy, Request, Turn

BASE, SETTING = Method(), Cut(1)


@pytest.mark.slow
@pytest.mark.parametrize("world", ["heavy-tailed lengths", "all four"])
def test_the_interval_holds_the_workloads_saving(world):
    holds, width, _ = simulated.coverage(world, 100)
    assert holds >= 0.93 and width < 0.4


def test_noise_earns_nothing():
    assert simulated.counted_in_vain(15) == 0


@pytest.mark.slow
def test_a_setting_that_writes_at_length_on_some_images_is_not_recommended():
    assert simulated.recommendations(simulated.Rambling(), Resolution(0.5), range(20)) <= 1


@pytest.mark.slow
def test_a_real_saving_is_recommended_although_the_times_jitter():
    assert simulated.recommendations(Scripted(jitter=0.25), Resolution(0.7), range(20)) >= 19


def test_a_settings_own_reply_lengths_count():
    row = compare(simulated.Rambling(), samples(100), [Resolution(0.5)], max_new_tokens=256).table.row(0, named=True)
    assert row["flops_saved"] == 0.5 and row["latency_saved"] == pytest.approx(-0.27, abs=0.03)


def test_a_search_times_again_what_noise_left_open(tmp_path):
    options = {"search": True, "store": tmp_path}
    noisy = compare(backend := Scripted(jitter=1.5), samples(100), [Resolution(0.7)], **options)
    assert noisy.best is None and "Change nothing" not in noisy.note
    backend.jitter, before = 0, backend.timed.total()
    compare(backend, samples(100), [Resolution(0.7)], **options)
    assert backend.timed.total() > before


def test_settings_take_turns_with_base_until_each_interval_is_useful():
    backend = Scripted(jitter=0.04, drift=0.1)
    base, clear, unclear = simulated.measured(backend, [Resolution(0.2), Resolution(0.93)])
    assert clear["timings"] == FEWEST_ROUNDS < unclear["timings"]
    assert all(BASE in order for order in backend.orders) and len({order[0] for order in backend.orders}) > 1
    assert clear["latency_ms"] / base["latency_ms"] == pytest.approx(1 - clear["latency_saved"])


def test_a_disturbed_timing_is_taken_again(monkeypatch):
    clock, cpu, shares = [0.0], [0.0], [0.4, 0.5, 1.0]

    def work():
        clock[0], cpu[0] = clock[0] + 1, cpu[0] + shares[0]
        return shares.pop(0)

    monkeypatch.setattr(contention, "time", SimpleNamespace(perf_counter=lambda: clock[0], process_time=lambda: cpu[0]))
    monkeypatch.setattr(contention.psutil, "cpu_percent", lambda: 0)
    assert undisturbed(work, 1) == 1.0
    shares += [0.4] * contention.ATTEMPTS
    with pytest.raises(Disturbed):
        undisturbed(work, 1)


def test_a_machine_with_some_cores_free_is_timed_on_those(tiny_folder, monkeypatch):
    def on_two_free_cores(work, threads):
        if threads > 2:
            raise Disturbed
        used.add(torch.get_num_threads())
        return work()

    vlm, used, usual = load_model(tiny_folder("llava"), device="cpu"), set(), torch.get_num_threads()
    monkeypatch.setattr(stopwatch, "undisturbed", on_two_free_cores)
    torch.set_num_threads(8)
    try:
        assert vlm.time(Request(Turn((picture(0),), "What?"), BASE, Greedy(1)), [BASE, SETTING])[SETTING].vision_ms > 0
        assert (used, torch.get_num_threads()) == ({2}, 8)
    finally:
        torch.set_num_threads(usual)


@pytest.mark.parametrize("rounds", [0, 2])
def test_a_busy_machine_stores_no_saving_and_the_next_run_takes_it(copied, monkeypatch, rounds):
    """It may become busy after some rounds, which have timed base but give no saving."""
    calls, time = count(), LocalModel.time

    def busy(*arguments):
        if next(calls) % (rounds + DISTURBED_ROUNDS_IN_A_ROW) >= rounds:
            raise Disturbed
        return time(*arguments)

    config = copied.config | {"methods": [{"use": "Cut", "layer": 1}]}
    targets = ("tables/best_setting.parquet", "tables/recommendation.parquet", "figures/methods.png")
    with monkeypatch.context() as patched:
        patched.setattr(LocalModel, "time", busy)
        make(config | {"cost": {"timed_samples": 1}}, *targets)
    config |= {"cost": {"timed_samples": 1}}
    costs, best = (pl.read_parquet(f"results/tables/{name}.parquet") for name in ("method_costs", "best_setting"))
    assert costs["latency_ms"].null_count() == 2 - bool(rounds) and costs["gflops"].null_count() == 0
    assert not best["confirmed"].any() and "too busy to time" in best["note"][0]
    assert {"method_costs", "cut_costs"} <= {job.rule for job in outdated(config, *targets)}
    make(config, *targets)
    assert pl.read_parquet("results/tables/method_costs.parquet")["timings"].min() >= FEWEST_ROUNDS
    assert not outdated(config, *targets)


@pytest.mark.parametrize(
    ("own", "in_use", "threads", "cores", "disturbed"),
    [
        (1.9, 2.0, 2, 2, False),
        (0.94, 2.0, 2, 2, True),  # Both threads spin on the one core that another program has left them.
        (1.0, 2.0, 1, 2, False),  # The other program has a core of its own.
        (3.5, 63.5, 4, 64, False),  # A full cluster node, on which the job has its four cores.
        (0.5, 0.5, 1, 64, True),  # A container's quota holds it back.
    ],
)
def test_a_timing_is_disturbed_when_its_threads_lack_cores(own, in_use, threads, cores, disturbed):
    assert is_disturbed(own, in_use, threads, cores) == disturbed
