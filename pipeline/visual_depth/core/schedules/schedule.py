"""What every schedule has: its rounds, its assessment of each setting, and what it is expected to take."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, NamedTuple

from visual_depth.core.evidence import Evidence, Round
from visual_depth.core.savings import Goal, Savings
from visual_depth.core.subsets import hardest
from visual_depth.stats.noninferiority import AlphaShare, QualityTarget, Totals, least_kept, samples_needed
from visual_depth.store.parquet import Row

if TYPE_CHECKING:
    from visual_depth.core.verdict import Verdict

# It yields a round, and is sent all the evidence once that has run.
Rounds = Generator[Round, Evidence, None]


class Status(Enum):
    """Why a schedule has stopped asking a setting, if it has."""

    OPEN = auto()
    WAITING = auto()
    """It has answered only the few images that tell its cost."""
    FELL_SHORT = auto()
    OUTDONE = auto()
    """It saves no more than a setting that is confirmed."""
    SAVES_TOO_LITTLE = auto()


@dataclass(frozen=True)
class Assessment:
    """The result of one setting's test, with the share of the error rate that its schedule gave it."""

    savings: Savings
    totals: Totals
    alphas: Sequence[AlphaShare]
    low: float
    """The lower bound on the share that it keeps. In a series it is the least of its own and the costlier settings'."""
    passes: bool
    """Whether it is shown to keep enough of base's quality."""
    is_promising: bool
    """Whether it passes, or is the kind of setting that more images would probably confirm."""
    is_ruled_out: bool
    """Whether there is evidence against it, and not only a lack of evidence for it."""
    own_alphas: Sequence[AlphaShare]
    """The share of the error rate that holds for it alone, whatever the other settings' results."""
    costlier: Sequence[Totals] = ()
    """The scores of the settings that must pass before it can."""
    status: Status = Status.OPEN
    hardest_subset: tuple[str, Totals] | None = None
    """Where every subset must pass, the one that is furthest from it, unless the whole is further."""

    @property
    def label(self) -> str:
        return self.savings.label

    @property
    def retained(self) -> float:
        return self.totals.retained

    @property
    def tested(self) -> Totals:
        return self.hardest_subset[1] if self.hardest_subset else self.totals

    def guaranteed_share(self, target: QualityTarget) -> float:
        """Returns the share that it is shown to keep, allowing for its having been picked for its scores."""
        return least_kept(self.tested, self.own_alphas, target)

    def samples_needed(self, goal: Goal) -> int | None:
        """Returns about how many samples in all would confirm it, or None if that cannot be told."""
        needs = [samples_needed(each, self.alphas, goal.target, goal.seed) for each in (self.tested, *self.costlier)]
        # A forecast from one subset's samples says little about how many of all there must be.
        return max(filter(None, needs)) if all(needs) and not self.hardest_subset else None


class Size(NamedTuple):
    """The work that a schedule is expected to take, in the number of samples that each part answers."""

    base: int
    every_setting: int
    one_setting: int
    """How many more replies the settings give between them."""
    controls: int
    """How many replies the controls give between them."""
    timed_rounds: int
    """How many timed replies base and one setting each give."""
    most: int
    """The most samples that it could go on to."""

    def replies(self, settings: int) -> int:
        """Returns the number of replies that are stored."""
        return self.base + settings * self.every_setting + self.one_setting + self.controls


class Schedule:
    """Says which setting answers which images next, and shares the error rate among the settings."""

    untried: Sequence[str] = ()
    """The settings that it has not come to."""
    earlier: Sequence[str] = ()
    """What differed in earlier evaluations of the same model and data, each of which gave luck a chance of its own."""
    history: Sequence[Row] = ()
    """The rows of `tables/search.parquet`."""

    def __init__(self, goal: Goal) -> None:
        self.goal = goal

    def rounds(self, source: Any) -> Rounds:
        """Yields the rounds, for a `Collector` or for evidence that is `Stored`."""
        raise NotImplementedError

    def assess(self, evidence: Evidence) -> list[Assessment]:
        """Tests each setting that has answered."""
        raise NotImplementedError

    def tested(self, evidence: Evidence, label: str, alphas: Sequence[AlphaShare]) -> tuple[str | None, Totals]:
        """Returns the scores that decide on a setting: all of them, or those of the subset that is named beside."""
        subsets = evidence.subsets(label) if self.goal.every_subset else {}
        return hardest(evidence.totals[label], subsets, alphas, self.goal.target)

    def record(self, verdict: "Verdict") -> None:
        """Takes note of the verdict after each round."""

    @classmethod
    def opening_alphas(cls, target: QualityTarget, series: int) -> list[AlphaShare]:
        """Returns the shares of the error rate that the first setting to be confirmed would have."""
        raise NotImplementedError

    @classmethod
    def size(cls, target: QualityTarget, samples: int, done: int = 0) -> Size:
        """Returns the work that is left on so many samples, of which an earlier run has `done` some."""
        raise NotImplementedError
