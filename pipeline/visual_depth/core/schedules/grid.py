"""The schedules of one round, in which every setting answers every sample: the grid, and the ladder of cuts."""

import math
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from visual_depth.core.ask import CONTROLS
from visual_depth.core.evidence import Collector, Evidence, Round, Stored
from visual_depth.core.savings import Goal, Savings
from visual_depth.core.schedules.schedule import Assessment, Rounds, Schedule, Size
from visual_depth.stats.noninferiority import AlphaShare, QualityTarget, Totals, least_kept, most_kept


class Grid(Schedule):
    """Each series of settings gets an equal share of the error rate, which a setting that passes hands to the next.

    A false confirmation then needs the costliest bad setting of some series to pass, so the settings of one series need
    no correction for their number.
    """

    def __init__(self, goal: Goal, controls: Sequence[str] = CONTROLS) -> None:
        super().__init__(goal)
        self._controls = controls

    def rounds(self, source: Collector | Stored) -> Rounds:
        yield Round(dict.fromkeys([*source.labels, *self._controls], sys.maxsize), source.labels)

    def assess(self, evidence: Evidence) -> list[Assessment]:
        alphas = [AlphaShare(1 / max(1, len({each.series for each in evidence.savings.values()})))]
        tested = {label: self.tested(evidence, label, alphas) for label in evidence.savings}
        found = self.test(evidence.savings.values(), {label: totals for label, (_, totals) in tested.items()})
        return [
            replace(each, totals=evidence.totals[each.label], hardest_subset=(subset, each.totals))
            if (subset := tested[each.label][0])
            else each
            for each in found
        ]

    def test(self, settings: Iterable[Savings], totals: Mapping[str, Totals]) -> list[Assessment]:
        """Tests each series from its costliest setting down, and returns the cheapest of each first."""
        series: dict[str, list[Savings]] = defaultdict(list)
        # By work, so that the noise of a timing cannot change what is confirmed. One that always fails comes last.
        for each in sorted(settings, key=lambda each: (not totals[each.label].kept.any(), each.work_saved)):
            series[each.series].append(each)
        shares = 1 / max(1, len(series)), 1 / max(1, sum(map(len, series.values())))
        return [each for own in series.values() for each in reversed(list(self._in_turn(own, totals, *shares)))]

    def _in_turn(
        self, series: Sequence[Savings], totals: Mapping[str, Totals], share: float, own_share: float
    ) -> Iterator[Assessment]:
        target, low, is_promising, costlier = self.goal.target, math.inf, True, list[Totals]()
        for each in series:
            own, alphas = totals[each.label], [AlphaShare(share)]
            low = min(low, least_kept(own, alphas, target))
            is_promising &= own.retained >= target.retain - 1e-9
            passes = low >= target.retain and not each.ignored
            is_ruled_out = own.retained < target.retain and most_kept(own, own_share, target) < target.retain
            alone = [AlphaShare(own_share)]
            yield Assessment(each, own, alphas, low, passes, is_promising or passes, is_ruled_out, alone, (*costlier,))
            costlier.append(own)

    @classmethod
    def opening_alphas(cls, target: QualityTarget, series: int) -> list[AlphaShare]:
        return [AlphaShare(1 / series)]

    @classmethod
    def size(cls, target: QualityTarget, samples: int, done: int = 0) -> Size:
        return Size(samples, samples, 0, len(CONTROLS) * samples, 0, samples)


class Ladder(Grid):
    """The cuts of the paper's stages as one series. The shallowest that passes is named, whatever time it saves."""

    def __init__(self, goal: Goal) -> None:
        super().__init__(replace(goal, minimise="flops", least_saving=None))
