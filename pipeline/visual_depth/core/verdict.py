"""The verdict as typed data: which setting to use, or why there is none. `wording.py` puts it into words."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, StrEnum, auto

from visual_depth.core.evidence import Coverage, Evidence
from visual_depth.core.latency import LEAST_LATENCY_SAVED
from visual_depth.core.savings import Goal, Savings
from visual_depth.core.schedules.race import FEWEST_TO_REJECT
from visual_depth.core.schedules.schedule import Assessment, Schedule, Status
from visual_depth.core.subsets import weak_subsets
from visual_depth.core.validity import FailedCheck, failed_checks
from visual_depth.names import ANY_ENGINE, NOT_TIMED, OUR_RUNTIME, TIMED_AIMS, Minimise
from visual_depth.stats.noninferiority import fewest_images
from visual_depth.store.parquet import Row


class Outcome(StrEnum):
    """What an evaluation has found for one place to run, from the least to the most that it can tell a user."""

    NOT_TRIED = "not tried"
    KEEP_BASE = "keep base"
    WITHHELD = "withheld"
    UNDECIDED = "undecided"
    CONFIRMED = "confirmed"


class Reason(Enum):
    """Why no setting is confirmed."""

    FAILED_CHECKS = auto()
    NEEDS_MORE_IMAGES = auto()
    """The best estimate keeps enough on average."""
    NOT_TIMED = auto()
    """The best estimate keeps enough, but could not be timed."""
    TOO_FEW_IMAGES = auto()
    NONE_SAVES = auto()
    ALL_FALL_SHORT = auto()
    OUTDONE = auto()
    """They were not asked further, since a setting for the other place saves more."""
    SAVING_UNCLEAR = auto()
    MAY_BE_LUCK = auto()
    """The nearest keeps enough on average, but a costlier setting of its series does not."""
    NONE_IS_SHOWN = auto()


@dataclass(frozen=True)
class Answer:
    """The best setting for one place to run: any engine, or our runtime."""

    runs_in: str
    outcome: Outcome
    reason: Reason | None = None
    best: Assessment | None = None
    """The confirmed setting that saves the most."""
    estimate: Assessment | None = None
    """The setting that saves the most of those that seem to keep enough, confirmed or not."""
    nearest: Assessment | None = None
    """The setting that came nearest, if there is no estimate."""
    is_recommended: bool = False
    no_better_than: Assessment | None = None
    """The setting for any engine that makes this one needless."""


@dataclass(frozen=True)
class Verdict:
    """All that an evaluation has found about one model on one dataset."""

    goal: Goal
    answers: Sequence[Answer]
    """The answers for any engine and for our runtime. At most one is recommended."""
    assessments: Sequence[Assessment]
    failed_checks: Sequence[FailedCheck]
    metric: str
    against: str
    base_score: float | None
    samples: int
    """The most samples that count for any setting."""
    costs: Sequence[Row]
    """Base's row of costs, and then each setting's."""
    coverage: Coverage
    fewest_images: int
    """The fewest images on which the schedule could confirm a setting, or 0 if no number would do."""
    was_busy: bool = False
    untried: Sequence[str] = ()
    earlier: Sequence[str] = ()
    """What differed in earlier searches on the same model and prompts."""
    failures: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """For base and for each setting, the cause of each failure by its sample."""
    weak_subsets: Mapping[str, Sequence[Row]] = field(default_factory=dict)
    """For each setting that an answer names, the subsets in which it is shown to fall short."""

    @property
    def lead(self) -> Answer:
        """The answer that is recommended, or else the one that tells the most."""
        order = list(Outcome)
        return max(self.answers, key=lambda each: (each.is_recommended, bool(each.estimate), order.index(each.outcome)))

    def confirms(self, assessment: Assessment) -> bool:
        """Says whether a setting is confirmed to keep enough of base's quality, whatever it saves."""
        return assessment.passes and not self.failed_checks


def decide(evidence: Evidence, schedule: Schedule) -> Verdict:
    """Tests the settings as the schedule says, and chooses among them."""
    goal, quality, assessments = schedule.goal, evidence.quality, schedule.assess(evidence)
    checks = failed_checks(quality, goal.target.retain, evidence.embedder_warnings)
    first, *_ = schedule.opening_alphas(goal.target, max(1, len({each.savings.series for each in assessments})))
    fewest = fewest_images(goal.target, first.share)
    answers = choose(assessments, goal, evidence.coverage.images, bool(checks), bool(schedule.untried))
    named = filter(None, (each.best or each.estimate or each.nearest for each in answers))
    return Verdict(
        goal,
        answers,
        assessments,
        checks,
        quality.metric,
        quality.against,
        quality.base_score,
        max((each.totals.samples for each in assessments), default=0),
        evidence.costs,
        evidence.coverage,
        first.start + fewest if fewest else 0,
        evidence.was_busy,
        schedule.untried,
        schedule.earlier,
        quality.failures,
        {each.label: weak_subsets(evidence.subsets(each.label), goal.target) for each in named},
    )


def choose(
    assessments: Sequence[Assessment], goal: Goal, images: int, has_failed_checks: bool = False, has_more: bool = False
) -> list[Answer]:
    """Returns the answer for each place to run. `has_more` says whether some settings have not been tried."""
    plain, ours = (_best_in(place, assessments, goal, images, has_more) for place in (ANY_ENGINE, OUR_RUNTIME))
    if has_failed_checks:
        outcome = Outcome.WITHHELD if images >= FEWEST_TO_REJECT else Outcome.UNDECIDED
        return [Answer(each.runs_in, outcome, Reason.FAILED_CHECKS, estimate=each.estimate) for each in (plain, ours)]
    if plain.best and ours.best and not _beats(ours.best.savings, plain.best.savings, goal.minimise):
        return [replace(plain, is_recommended=True), replace(ours, no_better_than=plain.best)]
    return [
        replace(plain, is_recommended=bool(plain.best and not ours.best)),
        replace(ours, is_recommended=bool(ours.best)),
    ]


def _beats(ours: Savings, plain: Savings, minimise: Minimise) -> bool:
    """Says whether a setting for our runtime is clearly better than one that needs nothing of ours."""
    if minimise == "money":
        return ours.gain(minimise) > plain.gain(minimise)
    if minimise in ("flops", "tokens"):
        return ours.work_saved > plain.work_saved
    return 1 - ours.latency_saved_low <= (1 - plain.latency_saved) * (1 - LEAST_LATENCY_SAVED)


def may_save(assessment: Assessment, goal: Goal) -> bool:
    """Says whether a setting could save enough to be named."""
    most = assessment.savings.gain(goal.minimise)[2]
    return goal.least_saving is None or (most >= goal.least_saving and assessment.status is not Status.SAVES_TOO_LITTLE)


def _best_in(place: str, everywhere: Sequence[Assessment], goal: Goal, images: int, has_more: bool) -> Answer:
    if not (tried := [each for each in everywhere if each.savings.runs_in == place]):
        return Answer(place, Outcome.NOT_TRIED)
    possible = [each for each in tried if may_save(each, goal) and not math.isnan(each.retained)]
    saving = [each for each in possible if each.savings.gain(goal.minimise)[1] >= (goal.least_saving or -math.inf)]
    saving.sort(key=lambda each: (each.savings.rank(goal.minimise), each.retained), reverse=True)
    needs_a_clock = goal.least_saving is not None and goal.minimise in TIMED_AIMS
    shown = [each for each in saving if not (needs_a_clock and each.savings.latency_source == NOT_TIMED)]
    estimate = next((each for each in saving if each.is_promising), None)
    if best := next((each for each in shown if each.passes), None):
        return Answer(place, Outcome.CONFIRMED, None, best, estimate)
    if estimate:
        reason = Reason.NOT_TIMED if estimate.passes else Reason.NEEDS_MORE_IMAGES
        return Answer(place, Outcome.UNDECIDED, reason, estimate=estimate)

    if images < FEWEST_TO_REJECT:
        return Answer(place, Outcome.UNDECIDED, Reason.TOO_FEW_IMAGES)
    settled = Outcome.UNDECIDED if has_more else Outcome.KEEP_BASE
    if not possible:
        return Answer(place, settled, Reason.NONE_SAVES)
    is_cut_short = any(each.totals.images < images and each.status is not Status.FELL_SHORT for each in possible)
    if is_cut_short and any(each.passes and each.savings.runs_in != place for each in everywhere):
        return Answer(place, Outcome.UNDECIDED, Reason.OUTDONE)
    nearest = max(possible, key=lambda each: (each.guaranteed_share(goal.target), each.retained))
    if nearest.is_promising:
        return Answer(place, Outcome.UNDECIDED, Reason.SAVING_UNCLEAR, nearest=nearest)
    if all(each.is_ruled_out for each in possible):
        return Answer(place, settled, Reason.ALL_FALL_SHORT, nearest=nearest)
    is_lucky = nearest.costlier and nearest.retained >= goal.target.retain - 1e-9
    return Answer(place, Outcome.UNDECIDED, Reason.MAY_BE_LUCK if is_lucky else Reason.NONE_IS_SHOWN, nearest=nearest)
