"""The search: a schedule that tries the likeliest settings first, races them, and widens as time allows."""

import math
import time
from collections import defaultdict
from collections.abc import Generator, Iterator, Mapping, Sequence
from itertools import pairwise, zip_longest

from visual_depth.core.answer_table import answer_rows
from visual_depth.core.ask import Candidate, LabeledRequest
from visual_depth.core.evidence import Collector, Evidence, Round
from visual_depth.core.latency import (
    FEWEST_ROUNDS,
    LEAST_LATENCY_SAVED,
    USUAL_ROUNDS,
    expected_time_saved,
    replies_in_a_round,
)
from visual_depth.core.savings import Goal, Savings, of_unknown_cost
from visual_depth.core.schedules.race import (
    FEWEST_IN_A_ROUND,
    FIRST_ALPHA,
    OPENING_SHARE,
    Race,
    Trial,
    fewest_to_win,
    pilot_images,
)
from visual_depth.core.schedules.schedule import Assessment, Rounds, Schedule, Size, Status
from visual_depth.core.schedules.search_state import SearchState, StateFile
from visual_depth.core.validity import Check, failed_checks
from visual_depth.core.verdict import Verdict
from visual_depth.core.workload import Workload
from visual_depth.methods.registry import methods_in, runs_own_code
from visual_depth.methods.suits import changes_weights
from visual_depth.names import ANY_ENGINE, BASE, TIMED_AIMS
from visual_depth.stats.noninferiority import (
    AlphaShare,
    QualityTarget,
    Totals,
    fewest_images,
    is_confirmed,
    least_kept,
    most_kept,
)
from visual_depth.store.parquet import Row

# So many settings join the race at a time, and each first answers so many images, which tell its cost.
JOINING_TOGETHER, PROBE_IMAGES = 6, 2
# Settings that are timed in less than this are timed as they join. Others are timed when they lead or are confirmed.
QUICK_TIMING_MS = 60_000
# A failed check that stands on this many images ends the search, since it would withhold any answer.
FUTILE_IMAGES = 40
MOST_BETWEEN = 6
# A setting is probably bad if its probability of keeping enough is under this.
PROBABLY_BAD = 0.2


class Search(Schedule):
    """Races the settings over the images, and stores its state after each round so that it can be resumed."""

    def __init__(
        self,
        goal: Goal,
        workload: Workload,
        settings: dict[str, Candidate],
        file: StateFile,
        data: str | None = None,
        minutes: float | None = None,
    ) -> None:
        """Takes up the state in `file`, if there is one. That reorders the `workload`, and may add to `settings`.

        `data` is the fingerprint of the samples' source. `minutes` limits the time of all the search's runs together.
        """
        super().__init__(goal)
        self._began, self._workload, self._settings, self._file = time.monotonic(), workload, settings, file
        state = file.read() or SearchState(key=file.key, race=Race(target=goal.target, seed=goal.seed))
        self.state = state.on(workload.order[: workload.scored_entries], data)
        self.race, workload.order = self.state.race, self.state.order
        self._began -= self.state.seconds
        self._deadline = math.inf if minutes is None else self._began + 60 * minutes
        self.history = self.state.history
        self.earlier = [*["data"] * self.state.has_restarted, *dict.fromkeys(file.differences_of_others())]
        if not self.race.trials:
            self.race.enter(dict.fromkeys(_likeliest_first(settings), 0), "untried")
        for good, bad in self.state.between:
            self._add_between(good, bad)

    def requests_so_far(self) -> Iterator[Iterator[LabeledRequest]]:
        """Yields each sample's requests that earlier runs have made."""
        return self._workload.requests(self._settings, {name: range(n) for name, n in self.state.answered.items()})

    def rounds(self, source: Collector) -> Rounds:
        race, images, self._source = self.race, len(self.state.order), source
        self._resume(source)
        evidence = (yield Round(self.state.answered)) if race.seen else (yield from self._admit())
        while not self._is_futile(evidence):
            untried = race.among("untried")
            if timed := self._to_time(evidence):
                evidence = yield Round(timed=timed)
            elif untried and self._needs_more_settings():
                evidence = yield from self._admit()
            elif counts := race.next_round(images) or self._to_settle_their_cost(evidence):
                if not self._to_time(evidence):  # A new leader is timed before any image is spent on it.
                    evidence = yield Round(counts | self._controls(evidence, max(race.seen, *counts.values())))
            elif untried:
                evidence = yield from self._admit()
            elif not race.best_saving and (timed := self._needing_timing(evidence, list(race.among("no effect")))):
                evidence = yield Round(timed=timed)  # Fewer FLOPs are not the only way to be faster.
            else:
                return

    def _resume(self, source: Collector) -> None:
        identity, state = source.backend.identity, self.state
        if state.timed_on != (machine := f"{identity['device']} {identity['dtype']} {source.in_flight}"):
            state.timings, state.timed_on = [], machine
        source.meter.rounds, source.default_metric, source.deadline = state.timings, state.metric, self._deadline

    def _needs_more_settings(self) -> bool:
        """Says whether none in the race looks good, or its leader may use up the images before others have a chance."""
        race, quick = self.race, fewest_to_win(self.goal.target) or math.inf
        is_slow = race.seen >= quick and race.expected_end(len(self.state.order)) - race.seen > quick
        return is_slow or not any(race.p_feasible(label) >= PROBABLY_BAD for label in race.among("racing"))

    def _admit(self) -> Generator[Round, Evidence, Evidence]:
        """Has the next few settings answer the first images, and times them if that is quick."""
        workload, labels = self._workload, list(self.race.among("untried"))[:JOINING_TOGETHER]
        probed = workload.up_to_images(PROBE_IMAGES)
        evidence = yield Round(dict.fromkeys([*labels, "no_image"], probed), [BASE])
        while evidence.quality.failures.get(BASE) and probed < min(FUTILE_IMAGES, len(workload.order)):
            if evidence.totals[labels[0]].images >= PROBE_IMAGES:
                break
            probed += 1  # Base could not answer one of them.
            evidence = yield Round(dict.fromkeys([*labels, "no_image"], probed), [BASE])
        # A limit on images may only have had nothing to act on.
        if ignored := [label for label in labels if evidence.savings[label].ignored]:
            largest = workload.up_to_the_largest(workload.up_to_images(pilot_images(self.goal.target)))
            evidence = yield Round(dict.fromkeys(ignored, largest))
        replies = FEWEST_ROUNDS * len(labels) * replies_in_a_round(self._source.in_flight)
        is_quick = replies * (evidence.costs[0]["latency_ms"] or math.inf) < QUICK_TIMING_MS
        return (yield Round(timed=labels)) if is_quick else evidence

    def _to_time(self, evidence: Evidence) -> list[str]:
        """Returns the settings that could be named and whose saving is not clear yet, and those of unknown cost."""
        leader = [str(self.race.leader)] if self.race.leader in self.race.among("racing") else []
        labels = dict.fromkeys([*leader, *self.race.among("confirmed"), *of_unknown_cost(evidence.costs)])
        return self._needing_timing(evidence, list(labels))

    def _needing_timing(self, evidence: Evidence, labels: Sequence[str]) -> list[str]:
        return [label for label in labels if not evidence.savings[label].ignored and self._source.needs_timing(label)]

    def _to_settle_their_cost(self, evidence: Evidence) -> dict[str, int]:
        """Returns more images for the settings that keep enough, but whose replies vary too much to show a saving."""
        race, images, counts = self.race, len(self.state.order), {}
        for label, trial in race.among("confirmed").items():
            saved, low, _ = evidence.savings[label].gain(self.goal.minimise)
            is_noise = self._source.meter.is_unclear(self._settings[label])
            if low < LEAST_LATENCY_SAVED < saved and saved > race.least_saving and trial.n < images and not is_noise:
                counts[label] = min(images, math.ceil(1.5 * trial.n))
        return counts

    def _controls(self, evidence: Evidence, images: int) -> dict[str, int]:
        """Returns the controls whose question is still open. Base with a wrong image answers none here."""
        target, quality, blind = self.goal.target, evidence.quality, evidence.quality.of_control("no_image")
        is_settled = most_kept(blind, 1, target) < target.retain or is_confirmed(blind, [AlphaShare(1)], target)
        wanted = [] if blind.images and is_settled else ["no_image"]
        floor = quality.scores.filter(control="noise_floor")["value"]
        if quality.against == BASE and (len(floor) < pilot_images(target) or (floor < 1).any()):
            wanted.append("noise_floor")
        return dict.fromkeys(wanted, images)

    def _is_futile(self, evidence: Evidence) -> bool:
        """Says whether a failed check will stand. That the image is needless must itself be confirmed."""
        target, quality = self.goal.target, evidence.quality
        failed = {each.check for each in failed_checks(quality, target.retain, evidence.embedder_warnings)}
        if not is_confirmed(quality.of_control("no_image"), [AlphaShare(1)], target):
            failed.discard(Check.IMAGE_IS_NEEDLESS)
        return not self._workload.images or (bool(failed) and evidence.coverage.images >= FUTILE_IMAGES)

    def assess(self, evidence: Evidence) -> list[Assessment]:
        race, (base, *rows) = self.race, evidence.costs
        for row in rows:
            trial = race.trials[row["setting"]]
            trial.n = self._source.answered[row["setting"]]
            trial.saving, most = self._expected_saving(evidence.savings[row["setting"]], trial, row, base)
            # Every round decides this anew, so no single estimate rules a setting out for good.
            is_idle = most < LEAST_LATENCY_SAVED and row["setting"] not in evidence.quality.failures
            trial.state = "no effect" if is_idle else "racing"
        tested = {label: self.tested(evidence, label, race.trials[label].alphas) for label in evidence.totals}
        race.tell({label: totals for label, (_, totals) in tested.items()})
        for label, trial in race.among("confirmed").items():  # Only a saving that is shown sets a bar for the others.
            own = evidence.savings[label]
            low = own.gain(self.goal.minimise)[1]
            trial.saving = self._ranked(own, low) if low >= LEAST_LATENCY_SAVED else 0
        race.tell({})
        self.untried = list(race.among("untried"))
        return [self._assessment(each, evidence, *tested[each.label]) for each in evidence.savings.values()]

    def _expected_saving(self, own: Savings, trial: Trial, row: Row, base: Row) -> tuple[float, float]:
        """Returns the saving that a setting races with, and the most that it may save."""
        saved, _, most = own.gain(self.goal.minimise)
        if trial.n < min(pilot_images(self.goal.target), len(self.state.order)) and not own.ignored:
            # A few images say little about how long a setting's replies are, or how often a cascade asks again.
            if row["new_tokens"] > base["new_tokens"] and self.goal.minimise in TIMED_AIMS:
                saved = max(saved, expected_time_saved(row, base))
            saved += min(row["asked_again"], max(0, 1 - LEAST_LATENCY_SAVED - saved))
            most = max(most, saved)
        return self._ranked(own, max(saved, min(most, LEAST_LATENCY_SAVED))), most

    def _ranked(self, own: Savings, saved: float) -> float:
        """Returns a saving as the last choice ranks it, in which our runtime must beat plain transformers clearly."""
        if self.goal.minimise == "flops":
            return max(own.work_saved, saved and LEAST_LATENCY_SAVED)
        return saved if own.runs_in == ANY_ENGINE else max(1 - (1 - saved) / (1 - LEAST_LATENCY_SAVED), saved / 2)

    def _assessment(self, own: Savings, evidence: Evidence, subset: str | None, tested: Totals) -> Assessment:
        trial, totals, target = self.race.trials[own.label], evidence.totals[own.label], self.goal.target
        low, keeps_enough = least_kept(tested, trial.alphas, target), tested.retained >= target.retain - 1e-9
        passes = low >= target.retain and not own.ignored
        statuses = {
            "racing": Status.WAITING if trial.n < FEWEST_IN_A_ROUND else Status.OPEN,
            "dropped": Status.OUTDONE if keeps_enough else Status.FELL_SHORT,
            "no effect": Status.SAVES_TOO_LITTLE,
        }
        # Of the unconfirmed settings, only the leader has the images to be judged by its mean.
        is_promising, is_ruled_out = passes or (keeps_enough and own.label == self.race.leader), trial.state != "racing"
        status = statuses.get(trial.state, Status.OPEN)
        judged = (low, passes, is_promising, is_ruled_out)
        return Assessment(
            own, totals, trial.alphas, *judged, trial.alphas, (), status, (subset, tested) if subset else None
        )

    def record(self, verdict: Verdict) -> None:
        """Notes each setting that has moved, adds any that the results suggest, and stores the state."""
        state, target = self.state, self.goal.target
        last = {row["setting"]: (row["n"], row["state"]) for row in state.history}
        number = state.history[-1]["round"] + 1 if state.history else 1
        for each in verdict.assessments:
            trial = self.race.trials[each.label]
            if last.get(each.label) != (each.totals.images, trial.state):
                row = self._settings[each.label].columns | {
                    "round": number,
                    "n": each.totals.images,
                    "state": trial.state,
                }
                row |= {"expected_saving": trial.saving, "staked": sum(alpha.share for alpha in trial.alphas)}
                if each.totals.base.any():
                    high = most_kept(each.totals, 1, target)
                    row |= {"retained": each.retained, "low": each.low, "high": high if high < math.inf else None}
                state.history.append(row | {"retain": target.retain, "tokens_saved": each.savings.tokens_saved})
        if self.race.seen >= pilot_images(target) and not self._source.scorer.metric:
            state.metric = self._source.default_metric = verdict.metric
        state.controls = {name: n for name, n in self._source.answered.items() if name not in self._settings}
        state.answers, state.seconds = answer_rows(verdict), time.monotonic() - self._began
        self._try_between([each.savings for each in verdict.assessments])
        self._file.write(state)

    def _try_between(self, tried: Sequence[Savings]) -> None:
        """Adds the setting halfway from a method's last confirmed one to its first bad one, if it may be worth it."""
        race, series = self.race, defaultdict(list)
        if len(self.state.order) - race.seen < (fewest_images(race.target) or math.inf):
            return
        for each in sorted(tried, key=lambda each: each.work_saved):
            series[each.series].append(each.label)
        for good, bad in (pair for labels in series.values() for pair in pairwise(labels)):
            saving = (race.trials[good].saving + race.trials[bad].saving) / 2
            is_gap = race.trials[good].state == "confirmed" and race.p_feasible(bad) < PROBABLY_BAD
            is_wanted = is_gap and saving > race.least_saving and len(self.state.between) < MOST_BETWEEN
            if is_wanted and (label := self._add_between(good, bad)):
                self.state.between.append((good, bad))
                race.enter({label: saving})

    def _add_between(self, good: str, bad: str) -> str | None:
        """Returns the new setting's label, if there is one. It cannot have an adapter, which would need training."""
        ends = self._settings[good], self._settings[bad]
        method = None if ends[0].adapted else ends[0].method.halfway_to(ends[1].method)
        if not method or method.label in self._settings:
            return None
        self._settings[method.label] = Candidate(method)
        return method.label

    @classmethod
    def opening_alphas(cls, target: QualityTarget, series: int) -> list[AlphaShare]:
        return [AlphaShare(FIRST_ALPHA, pilot_images(target)), AlphaShare(OPENING_SHARE / series)]

    @classmethod
    def size(cls, target: QualityTarget, samples: int, done: int = 0) -> Size:
        """Takes its first leader to be confirmed, with one rival through the pilot."""
        most, pilot = max(0, samples - done), 0 if done else min(samples, pilot_images(target))
        images = min(most, fewest_to_win(target) or most)
        return Size(images, min(pilot, PROBE_IMAGES), images + pilot, min(images, 2 * pilot), USUAL_ROUNDS, most)


def _likeliest_first(settings: Mapping[str, Candidate]) -> list[str]:
    """Orders the settings by where they act, since the tower is most of a reply's cost, with the methods in turns."""

    def tier(setting: Candidate) -> int:
        method, parts = setting.method, list(methods_in(setting.method))
        acts_before_the_tower = [each.image_steps() or each.call_steps() or changes_weights(each) for each in parts]
        if runs_own_code(method) or any(acts_before_the_tower):
            return int(len(parts) > 1)
        return 2 if any(each.tower_steps() for each in parts) else 3

    tiers: dict[int, dict[type, list[str]]] = defaultdict(lambda: defaultdict(list))
    for label, setting in settings.items():
        tiers[tier(setting)][type(setting.method)].append(label)
    in_turns = (turn for number in sorted(tiers) for turn in zip_longest(*tiers[number].values()))
    return [label for turn in in_turns for label in turn if label]
