"""Workloads whose true saving in time is known. Run this file for the rates in docs/statistics.md."""

from dataclasses import dataclass, replace

import numpy as np

from decisions.scripted import Scripted, number_in, samples
from visual_depth import Resolution, compare
from visual_depth.core.ask import Candidate, ModelInfo, PromptFormat, RepliesInMemory, ask
from visual_depth.core.costs import Costs
from visual_depth.core.latency import LatencyMeter
from visual_depth.core.workload import Workload
from visual_depth.data.prompts import Wording

SETTING, LONGEST, POPULATION = Resolution(0.6), 400, 20_000
FORMAT = PromptFormat("", "short", Wording(), LONGEST + 1)
SAMPLES = samples(100)
WORLDS = {
    "jitter": {"jitter": 0.25},
    "drift": {"jitter": 0.1, "drift": 0.2},
    "heavy-tailed lengths": {"jitter": 0.1, "lengths": 1.0},
    "mixed image sizes": {"jitter": 0.1, "tiles": (1, 1, 5, 17)},
    "all four": {"jitter": 0.25, "drift": 0.2, "lengths": 1.0, "tiles": (1, 1, 5, 17)},
}


@dataclass
class Mixed(Scripted):
    """The samples are a few of a large population. The setting leaves small images alone, and has its own lengths."""

    tower_ms: float = 300
    token_ms: float = 30
    lengths: float = 0
    tiles: tuple = (5,)

    def __post_init__(self):
        super().__post_init__()
        tiles, usual = self.rng.choice(self.tiles, POPULATION), 10 * self.rng.lognormal(0, self.lengths, POPULATION)
        own = usual * self.rng.lognormal(0, self.lengths / 2, POPULATION)
        self.sizes = {
            False: (tiles, np.ceil(usual).clip(max=LONGEST)),
            True: ((tiles * SETTING.scale).clip(min=1), np.ceil(own).clip(max=LONGEST)),
        }

    def work(self, request):
        return self.sizes[request.method == SETTING][0][number_in(request)]

    def tokens(self, request):
        return int(self.sizes[request.method == SETTING][1][number_in(request)])

    @property
    def true_saving(self):
        base, own = ((self.tower_ms * work + self.token_ms * tokens).sum() for work, tokens in self.sizes.values())
        return 1 - own / base


def measured(backend, settings=(SETTING,)):
    """Base's row of costs and each setting's, once all have answered every sample and been timed."""
    workload, tried = Workload.of(SAMPLES, FORMAT, ModelInfo(2, {}), 0), [Candidate(each) for each in settings]
    asked = workload.requests({each.label: each for each in tried}, {each.label: range(100) for each in tried})
    costs = Costs(backend, workload)
    costs.add(row for rows in ask(backend.answer, asked, 2, RepliesInMemory()) for row in rows)
    (meter := LatencyMeter(backend, workload, costs, 32)).measure(tried)
    return meter.rows(tried)


def coverage(world, trials):
    """How often the interval holds the population's saving, its median width, and the mean number of rounds."""
    holds, widths, rounds = [], [], []
    for seed in range(trials):
        _, row = measured(backend := Mixed(seed=seed, **WORLDS[world]))
        holds.append(row["latency_saved_low"] <= backend.true_saving <= row["latency_saved_high"])
        widths.append(row["latency_saved_high"] - row["latency_saved_low"])
        rounds.append(row["timings"])
    return np.mean(holds), np.median(widths), np.mean(rounds)


@dataclass
class Rambling(Scripted):
    """The setting halves the tower and answers correctly, but writes 200 tokens on a tenth of the images."""

    tower_ms: float = 1000
    token_ms: float = 39.2
    jitter: float = 0.02

    def tokens(self, request):
        return 200 if request.method == Resolution(0.5) and number_in(request) % 10 == 0 else 1


def recommendations(backend, setting, seeds, search=True):
    """In how many of so many seeds `compare` recommends the setting."""
    options = {"search": search, "max_new_tokens": 256, "metric": lambda text, truths: text in truths}
    results = (compare(replace(backend, seed=seed), samples(150), [setting], seed=seed, **options) for seed in seeds)
    return sum(each.best == setting for each in results)


def counted_in_vain(trials):
    """How often the interval's lower end reaches 5%, for a setting that saves 3%."""
    rows = (measured(Scripted(jitter=0.1, drift=0.1, seed=seed), [Resolution(0.97)])[1] for seed in range(trials))
    return np.mean([row["latency_saved_low"] >= 0.05 for row in rows])


if __name__ == "__main__":
    for name in WORLDS:
        print("| {} | {:.1%} | {:.0%} | {:.0f} |".format(name, *coverage(name, 200)), flush=True)
    print(f"a saving of 3% is counted in {counted_in_vain(100):.1%}")
    for is_search in (True, False):
        slower = recommendations(Rambling(), Resolution(0.5), range(40), is_search)
        faster = recommendations(Scripted(jitter=0.25), Resolution(0.7), range(40), is_search)
        print(f"search={is_search}: 25% slower is recommended in {slower} of 40, and 30% faster in {faster}")
