"""The interval on a saving in time, on made-up clocks."""

from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
import torch

from in_process import make, outdated
from tiny_models import picture
from visual_depth import Cut, FastV, Method, load_model
from visual_depth.backends.backend import Disturbed, Timing
from visual_depth.backends.engine import meter
from visual_depth.backends.engine.meter import is_disturbed, undisturbed
from visual_depth.backends.engine.vlm import VLM
from visual_depth.core.latency import FEWEST_ROUNDS, latencies
from visual_depth.requests import Greedy, Request, Turn

BASE, SETTING = Method(), Cut(1)


class Noisy:
    """Samples differ threefold in their time, the machine drifts, and each timing has noise of its own."""

    def __init__(self, savings, noise, rng):
        self.savings, self.noise, self.rng, self.pace, self.orders = {BASE: 0} | savings, noise, rng, 1, []

    def time(self, turn, methods):
        self.orders.append(methods)
        self.pace *= self.rng.lognormal(0, 0.1)
        whole = 100 * self.pace * self.rng.uniform(1, 3)
        return {
            each: Timing(0, whole * (1 - self.savings[each]) * self.rng.lognormal(0, self.noise), 0) for each in methods
        }


def measured(saving, noise, rng):
    return latencies(Noisy({SETTING: saving}, noise, rng), [None], [BASE, SETTING], 1, samples=100)[SETTING]


def coverage(saving, noise, trials):
    """How often the interval holds the saving, and how often its lower end reaches 5%."""
    rng = np.random.default_rng(0)
    rows = pl.DataFrame([measured(saving, noise, rng) for _ in range(trials)])
    holds = (rows["latency_saved_low"] <= saving) & (rows["latency_saved_high"] >= saving)
    return holds.mean(), (rows["latency_saved_low"] >= 0.05).mean()


@pytest.mark.parametrize(("saving", "noise"), [(0.03, 0.1), (0.2, 0.1), (0.7, 0.2)])
def test_the_interval_holds_the_saving_and_noise_earns_nothing(saving, noise):
    holds, counted = coverage(saving, noise, 200)
    assert holds >= 0.93
    assert counted <= 0.025 if saving < 0.05 else counted >= 0.95


def test_settings_take_turns_with_base_until_each_interval_is_useful():
    backend = Noisy({SETTING: 0.8, FastV(0.5): 0.07}, 0.08, np.random.default_rng(0))
    found = latencies(backend, [None], list(backend.savings), 1, samples=100)
    assert found[SETTING]["timings"] == FEWEST_ROUNDS < found[FastV(0.5)]["timings"]
    assert all(BASE in order for order in backend.orders) and len({order[0] for order in backend.orders}) > 1
    assert found[SETTING]["latency_ms"] / found[BASE]["latency_ms"] == pytest.approx(
        1 - found[SETTING]["latency_saved"]
    )


def test_a_disturbed_timing_is_taken_again(monkeypatch):
    clock, cpu, shares = [0.0], [0.0], [0.4, 0.5, 1.0]

    def work():
        clock[0], cpu[0] = clock[0] + 1, cpu[0] + shares[0]
        return shares.pop(0)

    monkeypatch.setattr(meter, "time", SimpleNamespace(perf_counter=lambda: clock[0], process_time=lambda: cpu[0]))
    monkeypatch.setattr(meter.psutil, "cpu_percent", lambda: 0)
    assert undisturbed(work, 1) == 1.0
    shares += [0.4] * meter.ATTEMPTS
    with pytest.raises(Disturbed):
        undisturbed(work, 1)


def test_a_machine_with_some_cores_free_is_timed_on_those(tiny_folder, monkeypatch):
    def on_two_free_cores(work, threads):
        if threads > 2:
            raise Disturbed
        used.add(torch.get_num_threads())
        return work()

    vlm, used, usual = load_model(tiny_folder("llava"), device="cpu"), set(), torch.get_num_threads()
    monkeypatch.setattr(meter, "undisturbed", on_two_free_cores)
    torch.set_num_threads(8)
    try:
        assert vlm.time(Request(Turn((picture(0),), "What?"), BASE, Greedy(1)), [BASE, SETTING])[SETTING].vision_ms > 0
        assert (used, torch.get_num_threads()) == ({2}, 8)
    finally:
        torch.set_num_threads(usual)


def test_a_busy_machine_stores_no_time_and_the_next_run_takes_it(copied, monkeypatch):
    def busy(*_):
        raise Disturbed

    config = copied.config | {"methods": [{"use": "Cut", "layer": 1}]}
    targets = ("tables/best_setting.parquet", "tables/recommendation.parquet", "figures/methods.png")
    with monkeypatch.context() as patched:
        patched.setattr(VLM, "time", busy)
        make(config | {"cost": {"timed_samples": 1}}, *targets)
    config |= {"cost": {"timed_samples": 1}}
    costs, best = (pl.read_parquet(f"results/tables/{name}.parquet") for name in ("method_costs", "best_setting"))
    assert costs["latency_ms"].null_count() == 2 and costs["gflops"].null_count() == 0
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


if __name__ == "__main__":
    for world in ((0.03, 0.1), (0.2, 0.1), (0.7, 0.2)):
        print(world, coverage(*world, 1000))
