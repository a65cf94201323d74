"""What each setting costs: FLOPs or tokens from what its replies ran, and latency measured one setting at a time."""

import json
import sys
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from statistics import fmean
from typing import Any

import numpy as np

from visual_depth.backends.backend import Backend, Timing
from visual_depth.backends.cascade import answered
from visual_depth.core.ask import PromptFormat, Setting
from visual_depth.core.latency import COLUMNS, AskedAgain, latencies
from visual_depth.data.sample import Sample
from visual_depth.families.flops import Trace
from visual_depth.methods.cuts import Cut
from visual_depth.methods.method import Method
from visual_depth.methods.registry import as_entry
from visual_depth.names import ANY_ENGINE, BASE, OUR_RUNTIME
from visual_depth.requests import Greedy, Request
from visual_depth.store.parquet import Row
from visual_depth.store.schemas import TIME_SAVED

UNCHANGED = Setting(Method())
SAVINGS = {
    "flops_saved": "gflops",
    "cache_saved": "cache_bytes",
    "tokens_saved": "prompt_tokens",
    "money_saved": "money",
}
# For samples with an image.
MOST_LOOKED_THROUGH = 200


def price(
    backend: Backend,
    draw: Sequence[Sample],
    prompt_format: PromptFormat,
    replies: Iterable[Row],
    settings: Sequence[Setting],
    timed_samples: int,
    untimed_cuts: Collection[int] = (),
) -> list[Row]:
    """The rows of `counted`, with their times. Those are null if the machine stayed too busy to take any.

    The latency of the `untimed_cuts` is interpolated between the other cuts.
    """
    rows = dict(zip([UNCHANGED, *settings], counted(backend, draw, prompt_format, replies, settings), strict=True))
    timed = [setting for setting, row in rows.items() if row["cut"] not in untimed_cuts and not row.get("ignored")]
    requests = requests_to_time(islice(draw, rows[UNCHANGED]["n"]), prompt_format, timed_samples)
    times = timed_beside(backend, requests, rows[UNCHANGED], {each.method: rows[each] for each in timed})
    curve = dict(sorted({cut: each.method for each in timed if (cut := rows[each]["cut"]) is not None}.items()))
    for setting, row in rows.items():
        row |= times.get(setting.method, {})
        if row["cut"] in untimed_cuts and times:
            for key in ("vision_ms", "latency_ms", *TIME_SAVED):
                row[key] = float(np.interp(row["cut"], list(curve), [times[each][key] for each in curve.values()]))
    return list(rows.values())


def timed_beside(
    backend: Backend, requests: Sequence[Request], base: Row, rows: Mapping[Method, Row]
) -> dict[Method, Row]:
    """The `latencies` of base and of some settings, from the rows that `counted` gave."""
    again = {each: AskedAgain(row["asked_again"], row["images"]) for each, row in rows.items() if each.passes}
    methods = list(dict.fromkeys([UNCHANGED.method, *rows]))
    return latencies(backend, requests, methods, base["new_tokens"], min(base["n"], len(requests)), again)


def requests_to_time(samples: Iterable[Sample], prompt_format: PromptFormat, most: int) -> list[Request]:
    first, *_ = samples = list(islice(samples, MOST_LOOKED_THROUGH))
    return [
        prompt_format.request(each, UNCHANGED.method)
        for each in [each for each in samples if each.images][:most] or [first]
    ]


def counted(
    backend: Backend,
    draw: Sequence[Sample],
    prompt_format: PromptFormat,
    replies: Iterable[Row],
    settings: Sequence[Setting],
) -> list[Row]:
    """Base's row, and then each setting's, without times.

    `replies` are rows that `ask` gave. A cut needs none of its own, since its trace follows from base's.
    FLOPs are counted at the length of base's reply: a setting that merely says less is no cheaper to run.
    """
    runs = _Runs(backend, draw, prompt_format, replies)
    base = _counted(backend, runs.of(UNCHANGED))
    rows = [UNCHANGED.columns | base | {"method": BASE, "setting": BASE, "cut": backend.layers, "entry": None}]
    for setting in settings:
        row = _counted(backend, runs.of(setting))
        if row["n"] < base["n"]:  # As if on all of base's samples, so that the costs of settings can be compared.
            beside = _counted(backend, runs.of_base_beside(setting))
            for key in (key for key in row if key not in ("n", "asked_again")):
                like = key if beside.get(key) else "gflops" if "gflops" in base else "prompt_tokens"
                row[key] *= base[like] / beside[like]
        entry = json.dumps(as_entry(setting.method), default=repr)
        row |= {"cut": _layer(setting), "entry": entry, "images": len(runs.images[setting.label])}
        row |= runs.beside_base(setting.label) if "prompt_tokens" in base else {}
        rows.append(setting.columns | row)
    for setting, row in zip([UNCHANGED, *settings], rows, strict=True):
        row["runs_in"] = ANY_ENGINE if not setting.adapted and backend.is_portable(setting.method) else OUR_RUNTIME
        row |= dict.fromkeys(COLUMNS)
        for saving, cost in SAVINGS.items():
            row[saving] = 1 - row[cost] / base[cost] if base.get(cost) and cost in row else None
    return rows


def work_saved(row: Mapping[str, Any]) -> float:
    """The share of base's FLOPs, or where those are out of reach, of its prompt's tokens."""
    return float(row["tokens_saved"] if row["flops_saved"] is None else row["flops_saved"])


def expected_time_saved(row: Row, base: Row, timing: Timing | None) -> float:
    """If each part of base's `timing` shrank as its FLOPs do. Without a timing or FLOPs, the share of the work."""
    if not timing or row["flops_saved"] is None:
        return work_saved(row)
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

    def __init__(
        self, backend: Backend, draw: Sequence[Sample], prompt_format: PromptFormat, replies: Iterable[Row]
    ) -> None:
        self._backend, self._draw, self._prompt_format = backend, draw, prompt_format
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

    def beside_base(self, label: str) -> Row:
        """Whether its bills show that it was `ignored`, and whether it `runs_otherwise`, so that tokens tell little."""
        pairs = [
            (Trace.from_json(own or "").bills, Trace.from_json(self._traces[BASE][sample] or "").bills)
            for sample, own in self._traces[label].items()
        ]
        firsts = [(own[0], base[0]) for own, base in pairs]
        otherwise = any(own.ran != base.ran for own, base in firsts)
        same = all(own.prompt_tokens == base.prompt_tokens for own, base in firsts)
        return {"ignored": same and not otherwise, "runs_otherwise": otherwise}

    def _counts(self, label: str, method: Method, samples: Iterable[str] = ()) -> list[tuple[Trace, int, int]]:
        traces = self._traces[label]
        # A stored reply need not have one. A first token does.
        if lacking := {sample for sample, trace in traces.items() if not trace}:
            for sample in (sample for sample in self._draw if sample.id in lacking):
                # A cascade's does not, since the whole reply decides whether it asks again.
                request = self._prompt_format.request(sample, method)
                request = request if method.passes else replace(request, strategy=Greedy(1))
                (reply,) = answered(self._backend.answer, [request], self._backend.layers)
                assert reply.trace
                traces[sample.id] = reply.trace.to_json()
        counts = Counter((traces[sample], self._lengths[sample]) for sample in samples or traces)
        return [(Trace.from_json(trace), length, count) for (trace, length), count in counts.items() if trace]


def _counted(backend: Backend, runs: Sequence[tuple[Trace, int, int]]) -> Row:
    counts = [count for _, _, count in runs]
    each = [
        {**backend.costs(trace, length), "asked_again": bool(trace.earlier), "new_tokens": length}
        for trace, length, _ in runs
    ]
    known = [key for key in each[0] if all(key in row for row in each)]
    return {key: fmean([row[key] for row in each], counts) for key in known} | {"n": sum(counts)}
