"""What each setting costs: FLOPs from what its replies ran, and latency measured one setting at a time."""

import json
import os
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from itertools import islice
from statistics import fmean
from typing import NamedTuple

import numpy as np
import psutil

from visual_depth.backends.backend import Backend
from visual_depth.core.ask import Asking, Setting
from visual_depth.data.sample import Sample
from visual_depth.families.flops import Trace
from visual_depth.methods.cuts import Cut
from visual_depth.methods.method import Method
from visual_depth.methods.registry import as_entry
from visual_depth.names import BASE
from visual_depth.requests import Greedy, Request
from visual_depth.store.parquet import Row

BUSY = "other work took the CPU while latency was timed, so it is unreliable"
# Of one core.
TOLERATED = 0.3
TIMES = ("vision_ms", "first_token_ms", "token_ms")


class Prices(NamedTuple):
    rows: list[Row]
    """Base's, and then each setting's."""
    disturbed: bool
    """Whether other programs took the CPU during the timing."""


def price(
    backend: Backend,
    draw: Sequence[Sample],
    asking: Asking,
    replies: Iterable[Row],
    settings: Sequence[Setting],
    timed_samples: int,
    untimed_cuts: Collection[int] = (),
) -> Prices:
    """`replies` are rows that `ask` gave. A cut needs none of its own, since its trace follows from base's.

    Every reply is priced at the length of base's: a setting that merely says less is no cheaper to run.
    The latency of the `untimed_cuts` is interpolated between the other cuts.
    """
    base, runs = Setting(Method()), _Runs(backend, draw, asking, replies)
    rows = {setting: setting.columns | _counted(backend, runs.of(setting)) for setting in (base, *settings)}
    rows[base] |= {"method": BASE, "setting": BASE}
    cuts = {setting: backend.layers if setting is base else _layer(setting) for setting in rows}
    timed = [setting for setting in rows if cuts[setting] not in untimed_cuts]
    samples = list(islice((sample for sample in draw if sample.images), timed_samples)) or [draw[0]]

    watch = _Watch()
    timings = [backend.time(asking.turn(sample), dict.fromkeys(each.method for each in timed)) for sample in samples]
    disturbed = watch.is_disturbed(backend.threads)

    for setting in timed:
        row = rows[setting]
        row |= {key: fmean(getattr(timing[setting.method], key) for timing in timings) for key in TIMES}
        row["latency_ms"] = row["vision_ms"] + row["first_token_ms"] + (row["new_tokens"] - 1) * row["token_ms"]
    curve = sorted((cut, rows[each]["latency_ms"]) for each in timed if (cut := cuts[each]) is not None)
    for setting, row in rows.items():
        if (cut := cuts[setting]) is not None and setting not in timed:
            row |= {"vision_ms": rows[base]["vision_ms"], "latency_ms": float(np.interp(cut, *np.transpose(curve)))}
        row |= {"cut": cut, "entry": None if setting is base else json.dumps(as_entry(setting.method), default=repr)}
        for saving, cost in (("flops", "gflops"), ("latency", "latency_ms"), ("cache", "cache_bytes")):
            row[f"{saving}_saved"] = 1 - row[cost] / rows[base][cost]
    return Prices(list(rows.values()), disturbed)


def _layer(setting: Setting) -> int | None:
    return setting.method.layer if type(setting.method) is Cut else None


class _Runs:
    """What each setting ran on each sample, in the sample's first form."""

    def __init__(self, backend: Backend, draw: Sequence[Sample], asking: Asking, replies: Iterable[Row]) -> None:
        self._backend, self._draw, self._asking = backend, draw, asking
        self._lengths: dict[str, int] = {}
        self._traces: dict[str, dict[str, str]] = defaultdict(dict)
        for row in (row for row in replies if row["form"] != "index_answer"):
            if is_base := row.get("control") == BASE:
                self._lengths[row["sample"]] = row["new_tokens"]
            if row.get("trace") and (label := BASE if is_base else row.get("setting")):
                self._traces[label][row["sample"]] = sys.intern(row["trace"])
        self._of_base = self._counts(BASE, Method())

    def of(self, setting: Setting) -> list[tuple[Trace, int, int]]:
        """Each trace with a length of base's reply, and how many samples have the two."""
        layer = self._backend.layers if setting.method == Method() else _layer(setting)
        if layer is None:
            return self._counts(setting.label, setting.method)
        return [(trace.cut_at(layer), length, count) for trace, length, count in self._of_base]

    def _counts(self, label: str, method: Method) -> list[tuple[Trace, int, int]]:
        traces = self._traces[label]
        if lacking := self._lengths.keys() - traces.keys():  # A stored reply need not have one. A first token does.
            for sample in (sample for sample in self._draw if sample.id in lacking):
                request = Request(self._asking.turn(sample), method, Greedy(1))
                (reply,) = (reply for wave in self._backend.answer([request]) for reply in wave.values())
                assert reply.trace
                traces[sample.id] = reply.trace.to_json()
        counts = Counter((traces[sample], length) for sample, length in self._lengths.items())
        return [(Trace.from_json(trace), length, count) for (trace, length), count in counts.items()]


def _counted(backend: Backend, runs: Sequence[tuple[Trace, int, int]]) -> Row:
    each, counts = [], [count for _, _, count in runs]
    for trace, new_tokens, _ in runs:
        flops = backend.flops(trace, new_tokens)
        row = {f"{part}_gflops": count / 1e9 for part, count in vars(flops).items()} | {"gflops": flops.total / 1e9}
        row |= {"mean_image_tokens": fmean(trace.images), "cache_bytes": backend.cache_bytes(trace)}
        each.append(row | {"new_tokens": new_tokens})
    return {key: fmean([row[key] for row in each], counts) for key in each[0]} | {"n": sum(counts)}


class _Watch:
    """Over the machine's use of its cores, from now on."""

    def __init__(self) -> None:
        self._started, self._worked = time.perf_counter(), time.process_time()
        psutil.cpu_percent()  # The next call gives the mean since this one.

    def is_disturbed(self, threads: int) -> bool:
        own, cores = (time.process_time() - self._worked) / (time.perf_counter() - self._started), os.cpu_count() or 1
        return is_disturbed(own, cores * psutil.cpu_percent() / 100, threads, cores)


def is_disturbed(own: float, in_use: float, threads: int, cores: int) -> bool:
    """`own` and `in_use` are the mean numbers of cores that the job and the whole machine kept busy.

    A job that waits for a GPU keeps a core busy too. So do threads that wait for each other, which on too few cores
    makes a timing many times too slow, while the job's own use looks healthy.
    """
    return own < 1 - TOLERATED or in_use - own > max(0, cores - threads) + TOLERATED
