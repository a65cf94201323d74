"""What each setting's replies cost in FLOPs, tokens and money, counted from their traces."""

import json
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from visual_depth.backends.backend import UNCOUNTED_IMAGES, Backend
from visual_depth.backends.cascade import answered
from visual_depth.core.ask import Candidate
from visual_depth.core.workload import Workload
from visual_depth.families.flops import Bill, Trace
from visual_depth.methods.cuts import Cut
from visual_depth.methods.method import Method
from visual_depth.methods.registry import as_entry
from visual_depth.methods.suits import changes_weights
from visual_depth.names import ANY_ENGINE, BASE, OUR_RUNTIME
from visual_depth.requests import Greedy
from visual_depth.stats.time_saved import Mix
from visual_depth.store.parquet import Row

SAVINGS = {
    "flops_saved": "gflops",
    "cache_saved": "cache_bytes",
    "tokens_saved": "prompt_tokens",
    "money_saved": "money",
}
# A server's replies vary in length by about this share, whatever the setting.
LENGTH_NOISE = 0.1


class _Run(NamedTuple):
    """What one setting ran on one sample."""

    trace: str | None
    new_tokens: int
    has_failed: bool = False


class Costs:
    """Takes the rows of replies as they come, and gives each setting's costs on the samples that it has answered."""

    def __init__(self, backend: Backend, workload: Workload) -> None:
        self._backend, self._workload = backend, workload
        self._runs: dict[str, dict[str, _Run]] = defaultdict(dict)
        self._images: dict[str, str] = {}
        self._of_trace = cache(self._count)

    def add(self, replies: Iterable[Row]) -> None:
        """Notes rows that `ask` gave. A row of the paper's stages that has only a `cut` counts for that cut."""
        for row in (row for row in replies if row["form"] != "index_answer"):
            if label := _label_of(row):
                trace, runs = row.get("trace"), self._runs[BASE]
                run = _Run(trace and sys.intern(trace), row["new_tokens"], bool(row.get("failure")))
                # A failure's own cost would pass for a saving. Base's serves a setting that never answers.
                is_lost = run.has_failed and label != BASE
                self._runs[label][row["sample"]] = runs[row["sample"]]._replace(has_failed=True) if is_lost else run
                self._images[row["sample"]] = row["image"] or row["sample"]

    def rows(self, settings: Iterable[Candidate]) -> list[Row]:
        """Returns base's row and then each setting's, without times.

        FLOPs are counted at the length of base's reply, as the paper counts them. `new_tokens` is a setting's own.
        """
        unchanged, layers = Candidate(Method()), self._backend.layers
        base = self._means(unchanged, self.samples_of(unchanged))
        rows = [unchanged.columns | base | {"method": BASE, "setting": BASE, "cut": layers, "runs_in": ANY_ENGINE}]
        for setting in settings:
            row = self._means(setting, samples := self.samples_of(setting))
            if row["n"] < base["n"]:  # As if on all of base's samples, so that the costs of settings can be compared.
                beside = self._means(unchanged, samples)
                for key in (key for key in row if key not in ("n", "asked_again", UNCOUNTED_IMAGES)):
                    like = key if beside.get(key) else "gflops" if "gflops" in base else "prompt_tokens"
                    row[key] *= base[like] / beside[like] if beside[like] else 0
            is_portable = not setting.adapted and self._backend.is_portable(setting.method)
            row |= {"cut": _layer(setting), "entry": json.dumps(as_entry(setting.method), default=repr)}
            row |= {"runs_in": ANY_ENGINE if is_portable else OUR_RUNTIME, **self._beside_base(setting, samples)}
            rows.append(setting.columns | row)
        for row in rows:
            is_uncounted = row.get(UNCOUNTED_IMAGES) or base.get(UNCOUNTED_IMAGES)
            for saving, cost in SAVINGS.items():
                is_known = base.get(cost) and cost in row and not is_uncounted
                row[saving] = 1 - row[cost] / base[cost] if is_known else None
            row |= {"ignored": None, "runs_otherwise": True} if is_uncounted else {}
        return rows

    def samples_of(self, setting: Candidate) -> list[str]:
        """Returns the samples that it and base have answered. A cut's cost follows from base's trace on all."""
        known = self._runs[setting.label] if _is_own(setting) and self._runs[setting.label] else self._runs[BASE]
        answered = [name for name in known if not self._runs[BASE][name].has_failed]
        return [name for name in answered if not known[name].has_failed] or answered or list(known)

    def has_a_reply(self, setting: Candidate) -> bool:
        """Says whether it and base have both answered any sample, without which it cannot be timed."""
        first = self.samples_of(setting)[0]
        return not any(run.has_failed for label in (BASE, setting.label) if (run := self._runs[label].get(first)))

    def size(self, setting: Candidate, sample: str) -> tuple[float, float]:
        """Returns the work on a stored reply's prompt, and the tokens that it wrote after its first."""
        trace, layer = self._trace(setting, sample)
        run = self._runs[setting.label if _is_own(setting) else BASE].get(sample) or self._runs[BASE][sample]
        costs = self._of_trace(trace, layer, 1)
        return costs.get("gflops", costs.get("prompt_tokens", 0)), later_tokens(_parsed(trace), run.new_tokens)

    def mix(self, setting: Candidate) -> Mix:
        """Returns the sizes of its replies and of base's, on the samples that `samples_of` lists."""
        samples = self.samples_of(setting)
        own, base = (
            np.array([self.size(each, name) for name in samples], float) for each in (setting, Candidate(Method()))
        )
        weights = np.array([self._workload.weight_of[name] for name in samples])
        return Mix(own, base, weights, np.unique([self._images[name] for name in samples], return_inverse=True)[1])

    def _trace(self, setting: Candidate, sample: str) -> tuple[str, int | None]:
        """Returns a stored trace, and the layer at which it is to be cut, if any."""
        layer = _layer(setting)
        label, method = (setting.label, setting.method) if _is_own(setting) and layer is None else (BASE, Method())
        run = self._runs[label][sample]
        if not run.trace:  # A stored reply need not have one. A first token does, unless a second pass may follow.
            request = self._workload.request(sample, method)
            request = request if method.passes else replace(request, strategy=Greedy(1))
            (reply,) = answered(self._backend.answer, [request], self._backend.layers)
            assert reply.trace
            run = self._runs[label][sample] = run._replace(trace=reply.trace.to_json())
        return str(run.trace), layer

    def _count(self, stored: str, layer: int | None, new_tokens: int) -> Mapping[str, float]:
        trace = _parsed(stored) if layer is None else _parsed(stored).cut_at(layer)
        return {**self._backend.costs(trace, new_tokens), "asked_again": bool(trace.earlier)}

    def _means(self, setting: Candidate, samples: Sequence[str]) -> Row:
        base, own = self._runs[BASE], self._runs[setting.label if _is_own(setting) else BASE]
        counts = Counter((*self._trace(setting, name), base[name].new_tokens) for name in samples)
        each = [self._of_trace(*key) for key in counts]
        known = [key for key in each[0] if all(key in row for row in each)]
        means = {key: fmean([row[key] for row in each], list(counts.values())) for key in known}
        return means | {
            "new_tokens": fmean(own.get(name, base[name]).new_tokens for name in samples),
            "n": len(samples),
        }

    def _beside_base(self, setting: Candidate, samples: Sequence[str]) -> Row:
        """Says whether the bills show it to be `ignored`, and whether it `runs_otherwise` than its work suggests."""
        own, base = (
            [bill for name in samples for bill in _parsed(self._trace(each, name)[0]).bills[:1]]
            for each in (setting, Candidate(Method()))
        )
        otherwise = changes_weights(setting.method) or any(
            (one.ran, one.server) != (other.ran, other.server) for one, other in zip(own, base, strict=False)
        )
        is_ignored = not otherwise and self.has_a_reply(setting) and _are_alike(own, base)
        return {"runs_otherwise": otherwise, "ignored": is_ignored if own else None}


def _are_alike(own: Sequence[Bill], base: Sequence[Bill]) -> bool:
    """Says whether every prompt had base's tokens, and the replies about as many."""
    written, of_base = (sum(bill.output_tokens for bill in side) for side in (own, base))
    same_prompts = all(one.prompt_tokens == other.prompt_tokens for one, other in zip(own, base, strict=True))
    return same_prompts and written >= (1 - LENGTH_NOISE) * of_base


def later_tokens(trace: Trace | None, new_tokens: int) -> int:
    """Returns the tokens that a reply's passes wrote after their first. A bill counts any thinking too."""
    if trace and trace.bills:
        return sum(max(0, bill.output_tokens - 1) for bill in trace.bills)
    return (new_tokens - 1) * (2 if trace and trace.earlier else 1)


def work_saved(row: Mapping[str, Any]) -> float:
    """Returns the share of base's FLOPs that is saved, or where those are out of reach, of its prompt's tokens."""
    return float((row.get("tokens_saved") or 0) if row["flops_saved"] is None else row["flops_saved"])


_parsed = lru_cache(maxsize=4096)(Trace.from_json)


def _label_of(row: Row) -> str | None:
    if row.get("control"):
        return BASE if row["control"] == BASE else None
    is_a_cut = row.get("cut") is not None and row.get("method") in (None, "cut") and not row.get("adapted")
    return row.get("setting") or (Cut(row["cut"]).label if is_a_cut else None)


def _is_own(setting: Candidate) -> bool:
    return setting.method != Method()


def _layer(setting: Candidate) -> int | None:
    return setting.method.layer if type(setting.method) is Cut else None
