"""The one evaluation loop. `compare`, a study's jobs, the recommended cut and `verify` all reach a verdict through it.

  ┌──────────── schedule: a grid, a search, the cuts or the gate ◀─────────────┐
  ▼                                                                            │
round ─▶ requests ─▶ replies ─▶ scores and costs ─▶ evidence ─▶ assessments ───┴─▶ verdict
"""

from collections.abc import Callable

from visual_depth.core.evidence import Collector, Stored
from visual_depth.core.schedules.schedule import Schedule
from visual_depth.core.verdict import Verdict, decide


def evaluate(
    source: Collector | Stored, schedule: Schedule, on_verdict: Callable[[Verdict], object] = lambda verdict: None
) -> Verdict:
    """Runs the schedule's rounds until they end or the time is up, and returns the last verdict."""
    rounds = schedule.rounds(source)
    step = next(rounds)
    while True:
        evidence = source.collect(step)
        verdict = decide(evidence, schedule)
        schedule.record(verdict)
        on_verdict(verdict)
        if evidence.coverage.ran_out_of_time:
            return verdict
        try:
            step = rounds.send(evidence)
        except StopIteration:
            return verdict
