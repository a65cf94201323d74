"""The quality gate: a schedule that tests one setting on new data, and stops as soon as it passes or falls short."""

import math
import time
from collections.abc import Sequence

from visual_depth.core.evidence import Collector, Evidence, Round
from visual_depth.core.savings import Goal
from visual_depth.core.schedules.grid import Grid
from visual_depth.core.schedules.schedule import Rounds
from visual_depth.core.subsets import tested_subsets
from visual_depth.stats.noninferiority import Totals, falls_short

# A round adds this share of the images so far. Looking more often costs no error rate, only time for scoring.
ROUND_GROWTH, FEWEST_IN_A_ROUND = 0.05, 4


class Gate(Grid):
    """Each of its two verdicts is wrong at most as often as the confidence allows, however often it looks."""

    evidence: Evidence
    """The evidence at its last look."""

    def __init__(self, goal: Goal, controls: Sequence[str] = (), minutes: float | None = None) -> None:
        """Takes `minutes` after which no further round of images is begun."""
        super().__init__(goal, controls)
        self.has_regressed = False
        self._deadline = math.inf if minutes is None else time.monotonic() + 60 * minutes

    def rounds(self, source: Collector) -> Rounds:  # type: ignore[override]
        (label,) = source.labels
        for count in looks(source.workload.scored_entries):
            self.evidence = evidence = yield Round(dict.fromkeys([label, *self._controls], count))
            subsets = evidence.subsets(label) if self.goal.every_subset else {}
            self.has_regressed = has_regressed(evidence.totals[label], subsets, self.goal)
            is_confirmed = any(each.low >= self.goal.target.retain for each in self.assess(evidence))
            if self.has_regressed or is_confirmed or time.monotonic() >= self._deadline:
                break
        yield Round(timed=[label])


def looks(images: int) -> list[int]:
    """Returns the numbers of images after which the gate looks."""
    counts = [min(FEWEST_IN_A_ROUND, images)]
    while counts[-1] < images:
        counts.append(min(images, counts[-1] + max(FEWEST_IN_A_ROUND, math.floor(ROUND_GROWTH * counts[-1]))))
    return counts


def has_regressed(whole: Totals, subsets: dict[str, Totals], goal: Goal) -> bool:
    """Says whether the whole or any of these subsets is shown to fall short. They share half the error rate."""
    share = 0.5 if subsets else 1
    in_a_subset = any(each.falls_short(goal.target) for each in tested_subsets(subsets, share))
    return in_a_subset or falls_short(whole, share, goal.target)
