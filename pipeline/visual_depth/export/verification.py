"""What `verify` has found, as one object for a program and in words for a person."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import polars as pl
from tabulate import tabulate

from visual_depth.core.ask import Candidate
from visual_depth.core.evidence import Collector
from visual_depth.core.latency import UNCHANGED
from visual_depth.core.savings import Goal, Savings, cost_of_1000, savings_of
from visual_depth.core.schedules.gate import Gate
from visual_depth.core.stored_answer import subsets_falling_short
from visual_depth.core.subsets import changes, weak_subsets
from visual_depth.core.verdict import Verdict
from visual_depth.core.wording import FAILED_CHECKS, speed_up
from visual_depth.errors import InputError, quoted
from visual_depth.export.deployed import Deployed
from visual_depth.methods.method import Method
from visual_depth.names import BASE
from visual_depth.scoring.answers import normalised
from visual_depth.stats.noninferiority import most_kept
from visual_depth.store.parquet import Row

# The measurements of base and of the setting, with their headings and formats.
COLUMNS = {
    "median_s": ("median s", ".3g"),
    "p95_s": ("95th percentile s", ".3g"),
    "replies_per_second": ("replies a second", ".3g"),
    "prompt_tokens": ("prompt tokens", ",.0f"),
    "memory_gb": ("peak memory GB", ".2f"),
    "cost_of_1000": ("cost of 1,000", ".3g"),
}
LOSSES_NAMED = 10


def equals_base(text: str, references: list[str]) -> float:
    """Scores a reply by whether it is base's, but for case, spaces and end punctuation."""
    return float(normalised(text) == normalised(references[0]))


@dataclass(frozen=True)
class Speed:
    """Base's measurements and the setting's, with so many requests in flight."""

    in_flight: int
    base: Row
    setting: Row
    savings: Savings

    def as_object(self) -> dict[str, Any]:
        saved = {name: getattr(self.savings, name) for name in ("latency_saved_low", "latency_saved_high")}
        sides = {"base": self.base, "setting": self.setting}
        return {"in_flight": self.in_flight, "latency_saved": self.savings.latency_saved, **saved, **sides}

    def in_words(self) -> str:
        shown = [name for name in COLUMNS if name != "cost_of_1000" or self.base[name] is not None]
        lines = [[name, *map(row.get, shown)] for name, row in ((BASE, self.base), (self.savings.label, self.setting))]
        heading = f"{self.in_flight} in flight" if self.in_flight > 1 else "one at a time"
        headings, formats = zip((heading, ""), *map(COLUMNS.__getitem__, shown), strict=True)
        return f"{tabulate(lines, headings, floatfmt=formats, missingval='not seen')}\n{speed_up(self.savings)}"


@dataclass(frozen=True)
class Verification:
    verdict: Verdict
    quality: str
    """It is `confirmed`, `undecided` or `regressed`."""
    changes: pl.DataFrame
    weak_subsets: list[Row]
    alone: Speed
    under_load: Speed | None

    @classmethod
    def of(cls, verdict: Verdict, gate: Gate, collector: Collector, backend: Deployed, in_flight: int | None) -> Self:
        """Gathers a finished gate's findings, and times the setting under load if `in_flight` asks for that."""
        if len(left_out := verdict.failures.get(BASE, {})) == len(collector.replies):
            raise InputError(f"base could not answer any sample: {', '.join(sorted(set(left_out.values())))}")
        (own,), (setting,) = verdict.assessments, collector.settings.values()
        is_confirmed = own.low >= gate.goal.target.retain and not verdict.failed_checks
        quality = "regressed" if gate.has_regressed else "confirmed" if is_confirmed else "undecided"
        sides = zip((Method(), setting.method), verdict.costs, strict=True)
        base, of_setting = (_alone(method, costs, collector, backend, gate.goal) for method, costs in sides)
        alone = Speed(1, base, of_setting, own.savings)
        is_timed = in_flight and not own.savings.ignored
        loaded = _under_load(setting, collector, backend, in_flight or 0, gate.goal, alone) if is_timed else None
        weak = weak_subsets(gate.evidence.subsets(own.label), gate.goal.target)
        return cls(verdict, quality, changes(gate.evidence.quality, own.label), weak, alone, loaded)

    @property
    def is_slower(self) -> bool:
        """Whether it is shown to be slower: under load if that was measured, and otherwise alone."""
        return (self.under_load or self.alone).savings.latency_saved_high < 0

    def fails(self, strict: bool) -> bool:
        is_bad = self.quality == "regressed" or (strict and self.quality == "undecided")
        return is_bad or bool(self.alone.savings.ignored) or self.is_slower

    def as_object(self) -> dict[str, Any]:
        verdict, (own,), target = self.verdict, self.verdict.assessments, self.verdict.goal.target
        bounds = {"retained": own.retained, "low": own.low, "high": most_kept(own.totals, 1, target)}
        return {
            "setting": own.label,
            "quality": self.quality,
            **{name: value if math.isfinite(value) else None for name, value in bounds.items()},
            "n": own.totals.samples,
            "images": own.totals.images,
            **vars(target),
            "metric": verdict.metric,
            "against": verdict.against,
            "failed_checks": [FAILED_CHECKS[each.check].format(**each.facts) for each in verdict.failed_checks],
            "weak_subsets": self.weak_subsets,
            "latency_saved": own.savings.latency_saved,
            "ignored": bool(own.savings.ignored),
            "slower": self.is_slower,
            "alone": self.alone.as_object(),
            "under_load": self.under_load and self.under_load.as_object(),
            "won": len(self.changes.filter(pl.col("score") > pl.col("base_score"))),
            "lost": self.changes.filter(pl.col("score") < pl.col("base_score")).to_dicts(),
        }

    def in_words(self) -> str:
        speeds = (each.in_words() for each in (self.alone, self.under_load) if each)
        return "\n\n".join(["\n".join(filter(None, self._about_quality())), *speeds])

    def _about_quality(self) -> Iterator[str]:
        found = self.as_object()
        bar = f"{100 * found['retain']:g}% of base's quality"
        yield {
            "confirmed": f"The quality is confirmed: the setting keeps at least {bar}.",
            "regressed": f"The quality has regressed: the setting keeps less than {bar}.",
            "undecided": f"The quality is undecided: these samples do not show whether the setting keeps {bar}.",
        }[self.quality]
        yield subsets_falling_short(self.weak_subsets)
        yield from (f"A check failed: {each}." for each in found["failed_checks"])
        if found["retained"] is not None:
            bounds = f"{found['low']:.0%} " + (f"to {found['high']:.0%}" if (found["high"] or 1) < 1 else "or more")
            against = "the labels" if found["against"] == "truth" else "base's replies"
            yield f"It kept {found['retained']:.1%} ({bounds}), by {found['metric']} against {against}."
        same = sum(equals_base(text, [base]) for text, base in self.changes["text", "base_text"].iter_rows())
        counts = f"It lost on {len(found['lost']):,}, and won on {found['won']:,}."
        yield f"{same:,.0f} of {len(self.changes):,} replies equal base's. {counts}"
        for row in found["lost"][:LOSSES_NAMED]:
            yield f"  {quoted(row['sample'])}: {quoted(row['base_text'])} became {quoted(row['text'])}"
        if (more := len(found["lost"]) - LOSSES_NAMED) > 0:
            yield f"  and {more:,} more, which --json lists"


def _alone(method: Method, costs: Row, collector: Collector, backend: Deployed, goal: Goal) -> Row:
    passes = [each for part in (method.passes or (method,))[:2] for each in backend.comparable(part or Method())]
    # A cascade's passes are asked apart, so its whole replies are those of the rounds of timing.
    whole = [each[method.label].ms for each in collector.meter.rounds if method.passes and method.label in each]
    ms = whole or [each.timing.ms for each in passes]
    traces = [trace for each in passes if (trace := each.timing.reply.trace) and trace.keys]
    tokens = costs.get("prompt_tokens") or (float(np.mean([trace.keys[0] for trace in traces])) if traces else None)
    memory, cost = max(each.memory for each in passes), cost_of_1000(costs | {"latency_ms": np.mean(ms)}, goal)
    values = (*(np.percentile(ms, [50, 95]) / 1000), 1000 / np.mean(ms), tokens, memory / 1e9 or None, cost)
    return dict(zip(COLUMNS, values, strict=True))


def _under_load(
    setting: Candidate, collector: Collector, backend: Deployed, in_flight: int, goal: Goal, alone: Speed
) -> Speed:
    meter = replace(collector.meter, in_flight=in_flight, rounds=[], busy_spells=0)
    meter.measure([setting])
    base, own = meter.rows([setting])
    if not own.get("in_flight"):
        raise InputError(f"with {in_flight} requests in flight, base kept failing or other work disturbed the timing")

    def side(row: Row, candidate: Candidate, single: Row) -> Row:
        speed = {"median_s": row["median_ms"] / 1000, "p95_s": row["p95_ms"] / 1000}
        speed |= {"replies_per_second": row["replies_per_second"], "cost_of_1000": cost_of_1000(row, goal)}
        return single | speed | {"memory_gb": backend.memory_under_load[candidate.method] / 1e9 or None}

    (savings,) = savings_of(base, [own])
    return Speed(in_flight, side(base, UNCHANGED, alone.base), side(own, setting, alone.setting), savings)
