"""What each setting costs: FLOPs from what its replies ran, and latency measured one setting at a time."""

import json
import sys
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import islice
from statistics import fmean

import numpy as np

from visual_depth.backends.backend import Backend, Timing
from visual_depth.backends.cascade import answered
from visual_depth.core.ask import Asking, Setting
from visual_depth.core.latency import COLUMNS, AskedAgain, latencies
from visual_depth.data.prompts import forms_of, likeliest
from visual_depth.data.sample import Sample
from visual_depth.families.flops import Trace
from visual_depth.methods.cuts import Cut
from visual_depth.methods.method import Method
from visual_depth.methods.registry import as_entry
from visual_depth.names import ANY_ENGINE, BASE, OUR_RUNTIME
from visual_depth.requests import Greedy, Request, Turn
from visual_depth.store.parquet import Row
from visual_depth.store.schemas import TIME_SAVED

UNCHANGED = Setting(Method())
# For samples with an image.
MOST_LOOKED_THROUGH = 200


def price(
    backend: Backend,
    draw: Sequence[Sample],
    asking: Asking,
    replies: Iterable[Row],
    settings: Sequence[Setting],
    timed_samples: int,
    untimed_cuts: Collection[int] = (),
) -> list[Row]:
    """The rows of `counted`, with their times. Those are null if the machine stayed too busy to take any.

    The latency of the `untimed_cuts` is interpolated between the other cuts.
    """
    rows = dict(zip([UNCHANGED, *settings], counted(backend, draw, asking, replies, settings), strict=True))
    timed = [setting for setting, row in rows.items() if row["cut"] not in untimed_cuts]
    turns = turns_to_time(islice(draw, rows[UNCHANGED]["n"]), asking, timed_samples)
    times = timed_beside(backend, turns, rows[UNCHANGED], {each.method: rows[each] for each in timed})
    curve = dict(sorted({cut: each.method for each in timed if (cut := rows[each]["cut"]) is not None}.items()))
    for setting, row in rows.items():
        row |= times.get(setting.method, {})
        if setting not in timed and times:
            for key in ("vision_ms", "latency_ms", *TIME_SAVED):
                row[key] = float(np.interp(row["cut"], list(curve), [times[each][key] for each in curve.values()]))
    return list(rows.values())


def timed_beside(backend: Backend, turns: Sequence[Turn], base: Row, rows: Mapping[Method, Row]) -> dict[Method, Row]:
    """The `latencies` of base and of some settings, from the rows that `counted` gave."""
    again = {each: AskedAgain(row["asked_again"], row["images"]) for each, row in rows.items() if each.passes}
    return latencies(
        backend,
        turns,
        list(dict.fromkeys([UNCHANGED.method, *rows])),
        base["new_tokens"],
        min(base["n"], len(turns)),
        again,
    )


def turns_to_time(samples: Iterable[Sample], asking: Asking, most: int) -> list[Turn]:
    first, *_ = samples = list(islice(samples, MOST_LOOKED_THROUGH))
    return list(map(asking.turn, [sample for sample in samples if sample.images][:most] or [first]))


def counted(
    backend: Backend, draw: Sequence[Sample], asking: Asking, replies: Iterable[Row], settings: Sequence[Setting]
) -> list[Row]:
    """Base's row, and then each setting's, without times.

    `replies` are rows that `ask` gave. A cut needs none of its own, since its trace follows from base's.
    Every reply is priced at the length of base's: a setting that merely says less is no cheaper to run.
    """
    runs = _Runs(backend, draw, asking, replies)
    base = _counted(backend, runs.of(UNCHANGED))
    rows = [UNCHANGED.columns | base | {"method": BASE, "setting": BASE, "cut": backend.layers, "entry": None}]
    for setting in settings:
        row = _counted(backend, runs.of(setting))
        if row["n"] < base["n"]:  # As if on all of base's samples, so that the costs of settings can be compared.
            beside = _counted(backend, runs.of_base_beside(setting))
            for key in (key for key in row if key not in ("n", "asked_again")):
                like = key if beside[key] else "gflops"
                row[key] *= base[like] / beside[like]
        entry = json.dumps(as_entry(setting.method), default=repr)
        row |= {"cut": _layer(setting), "entry": entry, "images": len(runs.images[setting.label])}
        rows.append(setting.columns | row)
    for setting, row in zip([UNCHANGED, *settings], rows, strict=True):
        row["runs_in"] = ANY_ENGINE if not setting.adapted and backend.is_portable(setting.method) else OUR_RUNTIME
        row |= dict.fromkeys(COLUMNS)
        for saving, cost in (("flops", "gflops"), ("cache", "cache_bytes")):
            row[f"{saving}_saved"] = 1 - row[cost] / base[cost]
    return rows


def expected_time_saved(row: Row, base: Row, timing: Timing | None) -> float:
    """If each part of base's `timing` shrank as its FLOPs do. Without a timing, the share of the FLOPs."""
    if not timing:
        return float(row["flops_saved"])
    spent = {
        ("vision_gflops",): timing.vision_ms,
        ("prefill_gflops", "scoring_gflops"): timing.first_token_ms,
        ("decode_gflops",): timing.token_ms * (base["new_tokens"] - 1),
    }
    saved = (
        ms * (1 - sum(row[key] for key in keys) / whole)
        for keys, ms in spent.items()
        if (whole := sum(base[key] for key in keys))
    )
    return float(sum(saved) / sum(spent.values()))


def _layer(setting: Setting) -> int | None:
    return setting.method.layer if type(setting.method) is Cut else None


class _Runs:
    """What each setting ran on each sample, in the sample's first form."""

    def __init__(self, backend: Backend, draw: Sequence[Sample], asking: Asking, replies: Iterable[Row]) -> None:
        self._backend, self._draw, self._asking = backend, draw, asking
        self._lengths: dict[str, int] = {}
        self._traces: dict[str, dict[str, str | None]] = defaultdict(dict)
        self.images: dict[str, set[str]] = defaultdict(set)
        """That each setting has answered."""
        for row in (row for row in replies if row["form"] != "index_answer"):
            if is_base := row.get("control") == BASE:
                self._lengths[row["sample"]] = row["new_tokens"]
            if label := BASE if is_base else row.get("setting"):
                self._traces[label][row["sample"]] = row.get("trace") and sys.intern(row["trace"])
                self.images[label].add(row["image"] or row["sample"])
        self._of_base = self._counts(BASE, Method())

    def of(self, setting: Setting) -> list[tuple[Trace, int, int]]:
        """Each trace with a length of base's reply, and how many samples have the two."""
        layer = self._backend.layers if setting.method == Method() else _layer(setting)
        if layer is None:
            return self._counts(setting.label, setting.method)
        return [(trace.cut_at(layer), length, count) for trace, length, count in self._of_base]

    def of_base_beside(self, setting: Setting) -> list[tuple[Trace, int, int]]:
        """On the samples that the setting has answered."""
        return self._counts(BASE, Method(), self._traces[setting.label])

    def _counts(self, label: str, method: Method, samples: Iterable[str] = ()) -> list[tuple[Trace, int, int]]:
        traces = self._traces[label]
        # A stored reply need not have one. A first token does.
        if lacking := {sample for sample, trace in traces.items() if not trace}:
            for sample in (sample for sample in self._draw if sample.id in lacking):
                # A cascade's does not, since the whole reply decides whether it asks again.
                whole = likeliest(sample, forms_of(sample, self._asking.task)[0], self._asking.max_new_tokens)
                request = Request(self._asking.turn(sample), method, whole if method.passes else Greedy(1))
                (reply,) = answered(self._backend.answer, [request], self._backend.layers)
                assert reply.trace
                traces[sample.id] = reply.trace.to_json()
        counts = Counter((traces[sample], self._lengths[sample]) for sample in samples or traces)
        return [(Trace.from_json(trace), length, count) for (trace, length), count in counts.items() if trace]


def _counted(backend: Backend, runs: Sequence[tuple[Trace, int, int]]) -> Row:
    each, counts = [], [count for _, _, count in runs]
    for trace, new_tokens, _ in runs:
        flops = backend.flops(trace, new_tokens)
        row = {f"{part}_gflops": count / 1e9 for part, count in vars(flops).items()} | {"gflops": flops.total / 1e9}
        passes = [trace, *filter(None, [trace.earlier])]
        row |= {"mean_image_tokens": sum(fmean(own.images) for own in passes), "asked_again": len(passes) - 1}
        row |= {"cache_bytes": max(map(backend.cache_bytes, passes))}
        each.append(row | {"new_tokens": new_tokens})
    return {key: fmean([row[key] for row in each], counts) for key in each[0]} | {"n": sum(counts)}
