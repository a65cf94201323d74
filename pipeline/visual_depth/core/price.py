"""What each setting costs: FLOPs from what its replies ran, and latency measured one setting at a time."""

import json
import sys
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from itertools import islice
from statistics import fmean

import numpy as np

from visual_depth.backends.backend import Backend
from visual_depth.core.ask import Asking, Setting
from visual_depth.core.latency import COLUMNS, latencies
from visual_depth.data.sample import Sample
from visual_depth.families.flops import Trace
from visual_depth.methods.cuts import Cut
from visual_depth.methods.method import Method
from visual_depth.methods.registry import as_entry
from visual_depth.names import ANY_ENGINE, BASE, OUR_RUNTIME
from visual_depth.requests import Greedy, Request
from visual_depth.store.parquet import Row
from visual_depth.store.schemas import TIME_SAVED


def price(
    backend: Backend,
    draw: Sequence[Sample],
    asking: Asking,
    replies: Iterable[Row],
    settings: Sequence[Setting],
    timed_samples: int,
    untimed_cuts: Collection[int] = (),
) -> list[Row]:
    """Base's row, and then each setting's. Their times are null if the machine stayed too busy to take any.

    `replies` are rows that `ask` gave. A cut needs none of its own, since its trace follows from base's.
    Every reply is priced at the length of base's: a setting that merely says less is no cheaper to run.
    The latency of the `untimed_cuts` is interpolated between the other cuts.
    """
    base, runs = Setting(Method()), _Runs(backend, draw, asking, replies)
    rows = {setting: setting.columns | _counted(backend, runs.of(setting)) for setting in (base, *settings)}
    rows[base] |= {"method": BASE, "setting": BASE}
    cuts = {setting: backend.layers if setting is base else _layer(setting) for setting in rows}

    count, timed = rows[base]["n"], [setting for setting in rows if cuts[setting] not in untimed_cuts]
    samples = list(islice((sample for sample in islice(draw, count) if sample.images), timed_samples)) or [draw[0]]
    turns, methods = list(map(asking.turn, samples)), dict.fromkeys(each.method for each in timed)
    times = latencies(backend, turns, list(methods), rows[base]["new_tokens"], count)
    curve = dict(sorted({cut: each.method for each in timed if (cut := cuts[each]) is not None}.items()))
    for setting, row in rows.items():
        row |= dict.fromkeys(COLUMNS) | times.get(setting.method, {})
        if (cut := cuts[setting]) is not None and setting not in timed and times:
            for key in ("vision_ms", "latency_ms", *TIME_SAVED):
                row[key] = float(np.interp(cut, list(curve), [times[each][key] for each in curve.values()]))
        row["runs_in"] = ANY_ENGINE if not setting.adapted and backend.is_portable(setting.method) else OUR_RUNTIME
        row |= {"cut": cut, "entry": None if setting is base else json.dumps(as_entry(setting.method), default=repr)}
        for saving, cost in (("flops", "gflops"), ("cache", "cache_bytes")):
            row[f"{saving}_saved"] = 1 - row[cost] / rows[base][cost]
    return list(rows.values())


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
