"""What a search takes each setting to save: what its work lets one expect, until it has been timed."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, field

from visual_depth.backends.backend import Backend, Disturbed
from visual_depth.core.course import Course
from visual_depth.core.latency import FEWEST_ROUNDS, LEAST_LATENCY_SAVED
from visual_depth.core.price import UNCHANGED, counted, expected_time_saved, requests_to_time, timed_beside, work_saved
from visual_depth.core.race import pilot_images
from visual_depth.methods.method import Passes
from visual_depth.names import ANY_ENGINE, BASE, Minimise
from visual_depth.store.parquet import Row

# If timing all the settings takes less, it is done first. Otherwise a setting is timed when it is to be named.
QUICK_TIMING_MS = 60_000


@dataclass
class RaceCosts:
    backend: Backend
    course: Course
    minimise: Minimise
    timed_samples: int
    _counted: list[Row] = field(default_factory=list)

    def count(self, replies: Iterable[Row], answered: Mapping[str, int]) -> None:
        """After each round."""
        tried = [setting for label, setting in self.course.settings.items() if answered.get(label)]
        self._counted = counted(self.backend, self.course.draw, self.course.prompt_format, replies, tried)

    @property
    def rows(self) -> list[Row]:
        """Base's, and then each setting's. Only those that were timed have times."""
        return [row | self.course.ledger.times.get(row["setting"], {}) for row in self._counted]

    def to_time_first(self, images: int) -> list[str]:
        """All that may save, if that is quick. In any case, those of which nothing else tells."""
        ledger, (_, *rows) = self.course.ledger, self._counted
        with suppress(Disturbed):
            request, *_ = requests_to_time(self.course.samples(images), self.course.prompt_format, 1)
            (ledger.split,) = self.backend.time(request, [UNCHANGED.method]).values()
        is_quick = ledger.split is not None and FEWEST_ROUNDS * len(rows) * sum(astuple(ledger.split)) < QUICK_TIMING_MS
        return [
            row["setting"]
            for row in rows
            if not self.passes(row)
            and (
                (is_quick and work_saved(row) > 0)
                or (row.get("runs_otherwise") and work_saved(row) < LEAST_LATENCY_SAVED)
            )
        ]

    def time(self, labels: Sequence[str]) -> bool:
        """Whether the machine let it."""
        course, times, (base, *rows) = self.course, self.course.ledger.times, self._counted
        methods = {label: course.settings[label].method for label in labels}
        requests = requests_to_time(course.samples(len(course.order)), course.prompt_format, self.timed_samples)
        priced = {methods[row["setting"]]: row for row in rows if row["setting"] in methods}
        if found := timed_beside(self.backend, requests, base, priced):
            # On the scale of base's first timing, so that all the times can be compared.
            now = found[UNCHANGED.method]
            scale = times.setdefault(BASE, now)["latency_ms"] / now["latency_ms"]
            for label, method in methods.items():
                times[label] = {key: value * scale if "_ms" in key else value for key, value in found[method].items()}
        return bool(found)

    def time_saved(self, row: Row) -> float:
        if (measured := row["latency_saved_low"]) is not None:
            return float(measured)
        ledger, passes = self.course.ledger, self.passes(row)
        expected = expected_time_saved(row, self._counted[0], ledger.split)
        if passes and row.get("runs_otherwise") and (first := ledger.times.get(passes.first.label)):
            return self._with_benefit_of_the_doubt(row, first["latency_saved"] - row["asked_again"])
        return expected + self._with_benefit_of_the_doubt(row, work_saved(row)) - work_saved(row)

    def gain(self, row: Row) -> float:
        """The share that it saves of what must go down."""
        if row.get("ignored"):
            return 0
        if self.minimise in ("latency", "flops"):
            return self.time_saved(row)
        return self._with_benefit_of_the_doubt(row, row[f"{self.minimise}_saved"])

    def saving(self, row: Row) -> float:
        """That it races with. Our runtime must earn its place, as in the last choice."""
        if self.minimise == "flops":
            return self._with_benefit_of_the_doubt(row, work_saved(row))
        saved = self.gain(row)
        return saved if row["runs_in"] == ANY_ENGINE else max(1 - (1 - saved) / (1 - LEAST_LATENCY_SAVED), saved / 2)

    def passes(self, row: Row) -> Passes | None:
        return self.course.settings[row["setting"]].method.passes

    def _with_benefit_of_the_doubt(self, row: Row, saved: float) -> float:
        """Before the pilot's end, a cascade is priced as if its first reply always stood."""
        is_early = row["images"] < min(pilot_images(self.course.ledger.race.target), len(self.course.order))
        return float(saved + is_early * min(row["asked_again"], max(0, 1 - LEAST_LATENCY_SAVED - saved)))
