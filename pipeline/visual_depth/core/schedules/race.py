"""A search's choices: which settings answer how many images next, and which of them the error rate is spent on.

The images come in one order, and each setting has answered the first `n`. A little of the error rate, alpha, is divided
among all the settings at the start. Each new leader gets a share of the rest. Choosing a leader takes a look at the
replies, so its share is bet only on images that nobody has seen. A confirmed setting gives its shares back: if it is
good they were never at risk, and if it is not, the guarantee has failed already.

This module knows only scores and savings, so the simulations run it as it is.
"""

import math
from collections.abc import Mapping
from typing import Literal

from pydantic import BaseModel, PrivateAttr

from visual_depth.core.latency import LEAST_LATENCY_SAVED
from visual_depth.stats.noninferiority import AlphaShare, Forecast, QualityTarget, Totals, fewest_images, is_confirmed

State = Literal["untried", "racing", "confirmed", "dropped", "no effect"]
OPENING_SHARE = 0.2
# A new leader gets this share of the alpha that is left.
LEADERS_SHARE = 0.75
FIRST_ALPHA = (1 - OPENING_SHARE) * LEADERS_SHARE
# A setting answers this share of the fewest images that could confirm one, before it can lead.
PILOT_SHARE, FEWEST_IN_A_ROUND = 0.18, 4
# Settings run their pilot together if they save at least this share of the largest saving among those that have not.
PILOTED_TOGETHER = 0.75
ROUND_GROWTH = 0.2
# With fewer images, nothing is said against all the settings.
FEWEST_TO_REJECT = 10
# A setting is dropped when the probability that it keeps enough falls under this.
LEAST_FEASIBLE = 0.01
# A setting's expected gain is what it would save beyond the best so far, times its chance of being confirmed. A rival
# takes the lead with the first of these multiples of the leader's, and stays in the rounds with the second.
TO_TAKE_THE_LEAD, TO_KEEP_UP, MOST_RIVALS = 1.5, 0.25, 4
# The race ends when no expected gain is this share of the cost that the best so far has left.
LEAST_GAIN = 0.01
# Where the images will not do for any, this lets the likeliest go on, so that the end can say what share holds.
BEYOND_THE_DATA = 0.02


class Trial(BaseModel):
    """A setting in the race."""

    saving: float = 0
    """The share of base's cost that it is expected to save."""
    n: int = 0
    """How many entries of the order it has answered."""
    alphas: list[AlphaShare] = []
    state: State = "racing"


class Race(BaseModel):
    """The state of a race. Ask it for the `next_round`, run that, and `tell` it the scores."""

    target: QualityTarget
    seed: int
    trials: dict[str, Trial] = {}
    leader: str | None = None
    _forecasts: dict[str, Forecast] = PrivateAttr(default_factory=dict)

    def enter(self, savings: Mapping[str, float], state: State = "racing") -> None:
        """Adds settings. The first share the opening alpha. Later ones were chosen by replies, so they get none."""
        alphas = [] if self.trials else [AlphaShare(OPENING_SHARE / max(len(savings), 1))]
        self.trials |= {label: Trial(saving=saving, alphas=alphas, state=state) for label, saving in savings.items()}

    def among(self, *states: State) -> dict[str, Trial]:
        return {label: trial for label, trial in self.trials.items() if trial.state in states}

    @property
    def seen(self) -> int:
        """How many entries of the order have had a part in its choices."""
        return max((trial.n for trial in self.trials.values()), default=0)

    @property
    def best_saving(self) -> float:
        return max((trial.saving for trial in self.among("confirmed").values()), default=0)

    @property
    def alpha_left(self) -> float:
        return 1 - sum(
            alpha.share for each in self.trials.values() if each.state != "confirmed" for alpha in each.alphas
        )

    @property
    def least_saving(self) -> float:
        """The saving that is worth a change from the best so far."""
        return (best := self.best_saving) and best + LEAST_LATENCY_SAVED * (1 - best)

    def tell(self, totals: Mapping[str, Totals]) -> None:
        """Takes each setting's scores on its `n` images. Those that have not changed may be left out."""
        self._forecasts |= {label: Forecast(each, self.target, self.seed) for label, each in totals.items()}
        contenders = self.among("racing", "confirmed", "dropped")
        for label in contenders.keys() & totals.keys():
            alphas = contenders[label].alphas
            contenders[label].state = "confirmed" if is_confirmed(totals[label], alphas, self.target) else "racing"
        feasible = {label: self.p_feasible(label) for label in contenders}
        spared = max(feasible, key=feasible.__getitem__, default=None) if self.seen < FEWEST_TO_REJECT else None
        least = self.least_saving
        for label, trial in self.among("racing", "dropped").items():
            falls_short = feasible[label] < LEAST_FEASIBLE and label != spared
            trial.state = "dropped" if falls_short or trial.saving <= least else "racing"

    def p_feasible(self, label: str) -> float:
        """Returns the probability that a setting keeps enough."""
        return self._forecasts[label].is_good if label in self._forecasts else 1

    def next_round(self, images: int) -> dict[str, int]:
        """Returns the `n` that some settings are to reach, of so many `images` in all. It is empty at the end."""
        racing, left, pilot = self.among("racing"), images - self.seen, min(pilot_images(self.target), images)
        gains = self._expected_gains(left, pilot)
        if behind := self._to_pilot(left, pilot, max(gains.values(), default=0)):
            first = min(FEWEST_IN_A_ROUND, pilot)
            return {label: first if racing[label].n < first else pilot for label in behind}
        if not gains or left <= 0 or not (chosen := self._choose(gains)):
            return {}
        leader, *rivals = chosen
        if (n := racing[leader].n) < self.seen:  # Its lead may be luck, and the images that were seen cost no alpha.
            return {leader: min(self.seen, 2 * n)}
        if leader != self.leader:
            self.leader, racing[leader].alphas = leader, [*racing[leader].alphas, self.next_alpha()]
        size = min(left, max(FEWEST_IN_A_ROUND, math.ceil(ROUND_GROWTH * self.seen)))
        size = self._forecasts[leader].images_needed(racing[leader].alphas, 0.3, size) or size
        # A rival that was left behind catches up by steps, since it may be dropped on the way.
        counts = {label: min(self.seen + size, max(racing[label].n + size, 2 * racing[label].n)) for label in rivals}
        return {leader: self.seen + size} | counts

    def _expected_gains(self, left: int, pilot: int) -> dict[str, float]:
        """Returns the expected gain of each setting that has answered the pilot."""
        best, fresh, gains = self.best_saving, self.next_alpha(), {}
        for label, trial in self.among("racing").items():
            if trial.n >= pilot and label in self._forecasts:
                alphas = trial.alphas if label == self.leader else [*trial.alphas, fresh]
                chance = self._forecasts[label].chance(alphas, left) if left > 0 else 0
                gains[label] = (trial.saving - best) * (chance + BEYOND_THE_DATA * self.p_feasible(label) * (not best))
        return gains

    def _to_pilot(self, left: int, pilot: int, to_beat: float) -> list[str]:
        """Returns the cheapest that lack a pilot. The others wait while even a perfect pilot would lose."""
        best, has_images = self.best_saving, left >= (fewest_images(self.target) or math.inf)
        chance = has_images + BEYOND_THE_DATA * (not best)
        savings = {label: trial.saving for label, trial in self.among("racing").items() if trial.n < pilot}
        savings = {label: saving for label, saving in savings.items() if (saving - best) * chance >= to_beat}
        return [label for label, saving in savings.items() if saving >= PILOTED_TOGETHER * max(0, *savings.values())]

    def _choose(self, gains: Mapping[str, float]) -> list[str]:
        """Returns the setting that should lead, and its rivals."""
        best = self.best_saving
        first, *others = sorted(
            gains, key=lambda label: -gains[label] * (TO_TAKE_THE_LEAD if label == self.leader else 1)
        )
        if best and gains[first] < LEAST_GAIN * (1 - best):
            return []
        return [first, *(label for label in others[:MOST_RIVALS] if gains[label] >= TO_KEEP_UP * gains[first])]

    def next_alpha(self) -> AlphaShare:
        """Returns the share of alpha that a new leader would get."""
        return AlphaShare(max(self.alpha_left * LEADERS_SHARE, 1e-12), self.seen)

    def expected_end(self, images: int) -> int:
        """Returns how many images it will have seen when its leader is confirmed."""
        if self.leader not in self.among("racing") or self.leader not in self._forecasts:
            return min(images, self.seen + (fewest_to_win(self.target) or images))
        forecast, left = self._forecasts[self.leader], images - self.seen
        return self.seen + (forecast.images_needed(self.trials[self.leader].alphas, 0.4, left) or left)


def pilot_images(target: QualityTarget) -> int:
    """Returns how many images a setting answers before it can lead."""
    return max(FEWEST_IN_A_ROUND, round(PILOT_SHARE * (fewest_images(target) or 0)))


def fewest_to_win(target: QualityTarget) -> int | None:
    """Returns how many images confirm a first leader that matches base every time."""
    return (fewest := fewest_images(target, FIRST_ALPHA)) and pilot_images(target) + fewest
