"""The search: it prices the settings, races those that can save, and has an answer after every round."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import polars as pl

from visual_depth.backends.backend import Backend
from visual_depth.config.sections import Recommendation
from visual_depth.core.ask import ask
from visual_depth.core.course import Course
from visual_depth.core.decide import Candidate, candidates_of, target_of
from visual_depth.core.latency import LEAST_LATENCY_SAVED
from visual_depth.core.ledger import Ledger
from visual_depth.core.race import Race, Trial, pilot_images
from visual_depth.core.race_costs import RaceCosts
from visual_depth.core.score import Quality, Scorer
from visual_depth.core.validity import doubts, needless_image
from visual_depth.core.verdict import UNTIMED, Verdict, decide, leading
from visual_depth.names import BASE
from visual_depth.stats.noninferiority import AlphaShare, Totals, fewest_images, is_confirmed, most_kept
from visual_depth.store.parquet import Row
from visual_depth.store.replies import ReplyStore
from visual_depth.store.schemas import TIME_SAVED

# Every setting answers this many images, so that its work can be counted.
PRICED_IMAGES = 2
# A doubt that stands on this many images ends the search, since it would withhold any answer.
DOUBTED_IMAGES = 40
MOST_BETWEEN = 6
# A setting under this chance of being good is a method's first bad one.
BAD = 0.2


def new_ledger(bar: Recommendation, seed: int) -> Ledger:
    return Ledger(race=Race(target=target_of(bar), seed=seed))


@dataclass
class Search:
    backend: Backend
    course: Course
    judge: Scorer
    bar: Recommendation
    timed_samples: int
    store: ReplyStore | None = None
    minutes: float | None = None
    on_round: Callable[[int, int, int], object] = lambda first, last, replies: None
    """Is told the images before and after the round that begins, and its number of replies."""

    def __post_init__(self) -> None:
        self.ledger, self.race = self.course.ledger, self.course.ledger.race
        self.replies: dict[str, list[Row]] = defaultdict(list)
        """By sample."""
        self.is_untimed = False
        """Whether the machine was too busy for a timing that the answer needs."""
        self.costs = RaceCosts(self.backend, self.course, self.bar.minimise, self.timed_samples)
        self._scores: list[pl.DataFrame] = []
        self._has = dict[str, int]()

    def rounds(self) -> Iterator[Verdict]:
        """The answer after each round, when the ledger is ready to be stored. The last one is final."""
        began, reach = time.monotonic() - self.ledger.seconds, self.course.reached
        if self.race.trials:
            self._run(reach)
        else:
            self._price_first()
        pace = 0.0
        while True:
            verdict = self._judge()
            self.ledger.seconds = time.monotonic() - began
            left = None if self.minutes is None else 60 * self.minutes - self.ledger.seconds
            if self._is_futile() or (left is not None and left <= 0):
                break
            most = max(1, int(left / pace)) if left and pace else None
            if not (reach := self.race.next_round(len(self.course.order), most)):
                break
            yield verdict
            started, seen = time.monotonic(), self.race.seen
            self._run(reach | self._controls(max(seen, *reach.values())))
            pace = (time.monotonic() - started) / (self.race.seen - seen) if self.race.seen > seen else pace
        yield self._judge(is_final=True)

    def _run(self, reach: Mapping[str, int]) -> None:
        """Asks and scores what it takes to bring each setting and control to its number of images."""
        course, since = self.course, dict(self._has)
        due = {name: range(since.get(name, 0), n) for name, n in reach.items()}
        first, last = max(since.values(), default=0), max(*reach.values(), *since.values(), 0)
        new = (len(course.places[course.order[index]]) for own in (*due.values(), range(first, last)) for index in own)
        self.on_round(first, last, sum(new))
        rows, is_new = [], []
        for own in ask(self.backend, course.asked(reach, since), course.model.layers, self.store):
            kept = self.replies[own[0]["sample"]]
            # Base's reply comes again with each later setting, which is scored against it.
            is_new += [not kept, *[True] * (len(own) - 1)]
            kept += own[bool(kept) :]
            rows += own
        self._scores.append(self.judge.scores(rows, self._bases).filter(is_new))
        self._has |= reach
        self.costs.count((row for own in self.replies.values() for row in own), self._has)
        self.ledger.order = course.order[:last]
        for name, n in reach.items():
            if name in self.race.trials:
                self.race.trials[name].n = n
            elif name not in course.settings:
                self.ledger.controls[name] = n

    @property
    def _bases(self) -> list[Row]:
        return [rows[0] for rows in self.replies.values()]

    @property
    def scores(self) -> pl.DataFrame:
        return pl.concat(self._scores)

    def _controls(self, images: int) -> dict[str, int]:
        """Each control goes on only while its question is open. Base with a wrong image answers none here."""
        target, quality, wanted = self.race.target, self.quality, ["no_image"]
        blind = quality.of_control("no_image")
        if blind.images and (
            most_kept(blind, 1, target) < target.retain or is_confirmed(blind, [AlphaShare(1)], target)
        ):
            wanted.clear()
        floor = quality.scores.filter(control="noise_floor")["value"]
        if quality.against == BASE and (len(floor) < pilot_images(target) or (floor < 1).any()):
            wanted.append("noise_floor")
        return dict.fromkeys(wanted, images)

    def _price_first(self) -> None:
        course = self.course
        pictured = (
            index + 1 for index, image in enumerate(course.order) if course.draw[course.places[image][0]].images
        )
        images = max((n for n, _ in zip(pictured, range(PRICED_IMAGES), strict=False)), default=1)
        self._run(dict.fromkeys([*course.settings, "no_image"], images))
        # A limit may only have had nothing to act on.
        unmoved = [row["setting"] for row in self.costs.rows if row.get("ignored")]
        if unmoved and (more := course.up_to_the_largest(pilot_images(self.race.target))) > images:
            self._run(dict.fromkeys(unmoved, more))
        if first := self.costs.to_time_first(images):
            self._time(first)
        _, *rows = self.costs.rows
        savings = {row["setting"]: self.costs.saving(row) for row in rows}
        idle = {row["setting"] for row in rows if self.costs.gain(row) < LEAST_LATENCY_SAVED}
        self.race.enter({label: saving for label, saving in savings.items() if label not in idle})
        self.race.trials |= {label: Trial(saving=savings[label], state="no effect") for label in sorted(idle)}
        for label, trial in self.race.trials.items():
            trial.n = self._has[label]

    def _time(self, labels: Sequence[str]) -> bool:
        self.on_round(self.race.seen, self.race.seen, 0)
        return self.costs.time(labels)

    def _judge(self, is_final: bool = False) -> Verdict:
        """Tells the race its scores, times what is to be named, and notes where each setting stands."""
        race, ledger = self.race, self.ledger
        self.quality: Quality = self.judge.quality(self.scores, ledger.metric)
        if race.seen >= pilot_images(race.target) and not self.judge.metric:
            ledger.metric = self.quality.metric
        totals = self._totals()
        self._doubts = doubts(self.quality, self.bar.retain, list(self.judge.remarks(self._bases)))
        base, *rows = self.costs.rows
        for row in (row for row in rows if not row["timings"]):  # What some settings cost depends on the images.
            race.trials[row["setting"]].saving = self.costs.saving(row)
        race.tell(totals)
        verdict = self._decide(totals, base, rows)
        named = [] if self._doubts else list(race.among("confirmed"))
        if is_final and not self._doubts:
            named += filter(None, [leading(verdict.answers)["setting"]])
        if untimed := [label for label in dict.fromkeys(named) if label not in ledger.times]:
            # A busy machine is tried once more at the end, and not after every round.
            self.is_untimed = (self.is_untimed and not is_final) or not self._time(untimed)
            base, *rows = self.costs.rows
        for row in rows:
            if self.costs.gain(row) < LEAST_LATENCY_SAVED and (row["timings"] or self.costs.passes(row)):
                race.trials[row["setting"]].state = "no effect"
        race.tell({})
        verdict = self._decide(totals, base, rows)
        self._note(verdict)
        self._try_between(candidates_of(rows))
        return verdict

    def _totals(self) -> dict[str, Totals]:
        """The bets are sized for the heaviest image of the whole draw, so that no later one can break the bank."""
        found = self.quality.totals(order=self.ledger.order)
        nothing = replace(self.quality.of_control(""), heaviest=self._heaviest)
        return {
            label: replace(own := found.get(label, nothing), heaviest=max(own.heaviest, self._heaviest))
            for label, trial in self.race.trials.items()
            if trial.n
        }

    @cached_property
    def _heaviest(self) -> float:
        weights = self.judge.weights.select(pl.max_horizontal("weight", "undrawn_weight")).to_series().to_numpy()
        return float(max(weights[list(places)].sum() for places in self.course.places.values()))

    def _decide(self, totals: Mapping[str, Totals], base: Row, rows: Sequence[Row]) -> Verdict:
        race, candidates = self.race, []
        for row, each in zip(rows, candidates_of(rows), strict=True):
            if not row["timings"] and not each.ignored:
                expected: Row = dict.fromkeys(TIME_SAVED, self.costs.time_saved(row))
                each = replace(each, is_timed=False, **expected)
            candidates.append(replace(each, trial=race.trials[each.label], is_favourite=each.label == race.leader))
        unsure = any(label not in self.ledger.times for label in race.among("confirmed"))
        all_doubts = [*self._doubts, *[UNTIMED] * (unsure and not self._doubts)]
        return decide(self.quality, candidates, totals, base, all_doubts, race.target, self.bar.minimise, race.seed)

    def _note(self, verdict: Verdict) -> None:
        """A row for each setting that has moved."""
        ledger, target = self.ledger, self.race.target
        last = {row["setting"]: (row["n"], row["state"]) for row in ledger.rounds}
        number, assessed = ledger.rounds[-1]["round"] + 1 if ledger.rounds else 1, verdict.by_label
        tokens = {row["setting"]: row["tokens_saved"] for row in self.costs.rows}
        for label, trial in self.race.trials.items():
            if trial.n and last.get(label) != (trial.n, trial.state):
                row = self.course.settings[label].columns | {"round": number, "n": trial.n, "state": trial.state}
                row |= {"expected_saving": trial.saving, "staked": sum(stake.share for stake in trial.alphas)}
                if (own := assessed.get(label)) and own.totals.base.any():
                    high = most_kept(own.totals, 1, target)
                    row |= {"retained": own.retained, "low": own.low, "high": high if high < float("inf") else None}
                ledger.rounds.append(row | {"retain": target.retain, "tokens_saved": tokens[label]})
        ledger.answers = verdict.answers

    def _try_between(self, candidates: Sequence[Candidate]) -> None:
        """Halfway from a method's last confirmed setting to its first bad one, if that would be worth a change."""
        race, series = self.race, defaultdict(list)
        if len(self.course.order) - race.seen < (fewest_images(race.target) or float("inf")):
            return
        for each in sorted(candidates, key=lambda each: each.work_saved):
            series[each.series].append(each.label)
        for good, bad in (pair for labels in series.values() for pair in pairwise(labels)):
            saving = (race.trials[good].saving + race.trials[bad].saving) / 2
            is_gap = (
                race.trials[good].state == "confirmed" and race.p_feasible(bad) < BAD and saving > race.least_saving
            )
            if is_gap and len(self.ledger.between) < MOST_BETWEEN and (label := self.course.add_between(good, bad)):
                self.ledger.between.append((good, bad))
                race.enter({label: saving})

    def _is_futile(self) -> bool:
        """The image may only seem needless on few samples, so that doubt must be confirmed."""
        target, blind = self.race.target, self.quality.of_control("no_image")
        unsettled = (
            [] if is_confirmed(blind, [AlphaShare(1)], target) else list(needless_image(self.quality, target.retain))
        )
        is_doubted = set(self._doubts) - set(unsettled) or not self.quality.bases["value"].sum()
        return bool(is_doubted) and self.race.seen >= DOUBTED_IMAGES
