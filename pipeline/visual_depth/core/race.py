"""Which settings answer how many images next, and which of them the error rate is staked on.

The images come in one order, and each setting has answered the first `n`. A little of the error rate is divided among
all the settings at the start. The rest is a purse. Choosing a favourite takes a look at the replies, so what it gets
from the purse is bet only on images that nobody has seen. A confirmed setting gives its stakes back: if it is good they
were never at risk, and if it is not, the promise is broken already.
"""

import math
from collections.abc import Mapping
from typing import Literal

from pydantic import BaseModel, PrivateAttr

from visual_depth.core.latency import LEAST_LATENCY_SAVED
from visual_depth.stats.noninferiority import AlphaShare, Forecast, QualityTarget, Totals, fewest_images, is_confirmed

State = Literal["racing", "confirmed", "dropped", "no effect"]
OPENING_SHARE = 0.2
# Of the purse, for a new favourite.
FAVOURITES_SHARE = 0.75
FIRST_ALPHA = (1 - OPENING_SHARE) * FAVOURITES_SHARE
# A setting answers this share of the fewest images that could confirm one, before it can be the favourite.
PILOT_SHARE, FEWEST_IN_A_ROUND = 0.18, 4
# Of the largest saving that has yet to answer it.
PILOTED_TOGETHER = 0.75
ROUND_GROWTH = 0.2
# With fewer images, nothing is said against all the settings.
FEWEST_TO_REJECT = 10
# The chance of being good under which a setting is dropped.
HOPELESS = 0.01
# A setting's worth is what it would save beyond the best so far, times its chance. These compare worths.
TO_OUST_THE_FAVOURITE, TO_KEEP_UP, MOST_RIVALS = 1.5, 0.25, 4
# As a share of the cost that the best so far has left.
LEAST_WORTH = 0.01
# Where the images will not do for any, this lets the likeliest go on, so that the end can say what share holds.
BEYOND_THE_DATA = 0.02


class Trial(BaseModel):
    """A setting in the race."""

    saving: float
    """The share of base's cost that it is expected to save."""
    n: int = 0
    alphas: list[AlphaShare] = []
    state: State = "racing"


class Race(BaseModel):
    """Ask it for the `next_round`, run that, and `tell` it the scores. As JSON it is all that a later run needs."""

    target: QualityTarget
    seed: int
    trials: dict[str, Trial] = {}
    leader: str | None = None
    _forecasts: dict[str, Forecast] = PrivateAttr(default_factory=dict)

    def enter(self, savings: Mapping[str, float], n: int = 0) -> None:
        """Those that enter first share the opening stake. Later ones were chosen by replies, and start with none."""
        alphas = [] if self.trials else [AlphaShare(OPENING_SHARE / max(len(savings), 1))]
        self.trials |= {label: Trial(saving=saving, n=n, alphas=alphas) for label, saving in savings.items()}

    def among(self, *states: State) -> dict[str, Trial]:
        return {label: trial for label, trial in self.trials.items() if trial.state in states}

    @property
    def seen(self) -> int:
        """How many images have had a part in its choices."""
        return max((trial.n for trial in self.trials.values()), default=0)

    @property
    def best_saving(self) -> float:
        return max((trial.saving for trial in self.among("confirmed").values()), default=0)

    @property
    def alpha_left(self) -> float:
        at_risk = self.among("racing", "dropped", "no effect").values()
        return 1 - sum(stake.share for trial in at_risk for stake in trial.alphas)

    @property
    def least_saving(self) -> float:
        """That is worth a change from the best so far."""
        return (best := self.best_saving) and best + LEAST_LATENCY_SAVED * (1 - best)

    def tell(self, totals: Mapping[str, Totals]) -> None:
        """Of each setting on its `n` images. Those that have not changed may be left out."""
        self._forecasts |= {label: Forecast(each, self.target, self.seed) for label, each in totals.items()}
        contenders = self.among("racing", "confirmed", "dropped")
        for label in contenders.keys() & totals.keys():
            alphas = contenders[label].alphas
            contenders[label].state = "confirmed" if is_confirmed(totals[label], alphas, self.target) else "racing"
        feasibility = {label: self.p_feasible(label) for label in contenders}
        spared = max(feasibility, key=feasibility.__getitem__, default=None) if self.seen < FEWEST_TO_REJECT else None
        least = self.least_saving
        for label, trial in self.among("racing", "dropped").items():
            is_hopeless = feasibility[label] < HOPELESS and label != spared
            trial.state = "dropped" if is_hopeless or trial.saving <= least else "racing"

    def p_feasible(self, label: str) -> float:
        """The chance that it keeps enough."""
        return self._forecasts[label].is_good if label in self._forecasts else 1

    def next_round(self, images: int, most: int | None = None) -> dict[str, int]:
        """The `n` that some settings are to reach, with at `most` so many new `images`. Empty at the end."""
        racing, left, pilot = self.among("racing"), images - self.seen, min(pilot_images(self.target), images)
        gains = self._expected_gains(left, pilot)
        if behind := self._to_pilot(left, pilot, max(gains.values(), default=0)):
            first = min(FEWEST_IN_A_ROUND, pilot)
            return {label: first if racing[label].n < first else pilot for label in behind}
        if not gains or left <= 0 or not (trials := self._choose(gains)):
            return {}
        size = min(left, most or left, max(FEWEST_IN_A_ROUND, math.ceil(ROUND_GROWTH * self.seen)))
        leader, *rivals = trials
        size = self._forecasts[leader].images_needed(racing[leader].alphas, 0.3, size) or size
        # A rival that was left behind catches up by steps, since it may be dropped on the way.
        reach = {label: min(self.seen + size, max(racing[label].n + size, 2 * racing[label].n)) for label in rivals}
        return {leader: self.seen + size} | reach

    def _expected_gains(self, left: int, pilot: int) -> dict[str, float]:
        """Of those that have answered the pilot."""
        best, fresh, gains = self.best_saving, self.next_alpha(), {}
        for label, trial in self.among("racing").items():
            if trial.n >= pilot:
                alphas = trial.alphas if label == self.leader else [*trial.alphas, fresh]
                chance = self._forecasts[label].chance(alphas, left) if left > 0 else 0
                gains[label] = (trial.saving - best) * (chance + BEYOND_THE_DATA * self.p_feasible(label) * (not best))
        return gains

    def _to_pilot(self, left: int, pilot: int, to_beat: float) -> list[str]:
        """The cheapest go first. The others cost the most to try, and wait while even a perfect pilot would lose."""
        best, has_images = self.best_saving, left >= (fewest_images(self.target) or math.inf)
        chance = has_images + BEYOND_THE_DATA * (not best)
        savings = {label: trial.saving for label, trial in self.among("racing").items() if trial.n < pilot}
        savings = {label: saving for label, saving in savings.items() if (saving - best) * chance >= to_beat}
        return [label for label, saving in savings.items() if saving >= PILOTED_TOGETHER * max(0, *savings.values())]

    def _choose(self, gains: Mapping[str, float]) -> list[str]:
        """The favourite, which gets a stake if it is new, and its rivals."""
        racing, best, fresh = self.among("racing"), self.best_saving, self.next_alpha()
        first, *others = sorted(
            gains, key=lambda label: -gains[label] * (TO_OUST_THE_FAVOURITE if label == self.leader else 1)
        )
        if best and gains[first] < LEAST_WORTH * (1 - best):
            return []
        if first != self.leader:
            self.leader, racing[first].alphas = first, [*racing[first].alphas, fresh]
        return [first, *(label for label in others[:MOST_RIVALS] if gains[label] >= TO_KEEP_UP * gains[first])]

    def next_alpha(self) -> AlphaShare:
        return AlphaShare(max(self.alpha_left * FAVOURITES_SHARE, 1e-12), self.seen)

    def expected_end(self, images: int) -> int:
        """How many images it will have seen when its favourite is confirmed."""
        if self.leader not in self.among("racing") or self.leader not in self._forecasts:
            return min(images, self.seen + (fewest_to_win(self.target) or images))
        forecast, left = self._forecasts[self.leader], images - self.seen
        return self.seen + (forecast.images_needed(self.trials[self.leader].alphas, 0.4, left) or left)


def pilot_images(target: QualityTarget) -> int:
    return max(FEWEST_IN_A_ROUND, round(PILOT_SHARE * (fewest_images(target) or 0)))


def fewest_to_win(target: QualityTarget) -> int | None:
    """The images that confirm a first favourite which matches base every time."""
    return (fewest := fewest_images(target, FIRST_ALPHA)) and pilot_images(target) + fewest
