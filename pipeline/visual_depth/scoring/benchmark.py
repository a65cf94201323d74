"""Computes a benchmark's own score of each reply, or of each group of replies that it scores together."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import pyarrow.parquet as pq

from visual_depth.data.benchmarks import benchmark_task, definition
from visual_depth.scoring.answers import final_answer, stopped
from visual_depth.scoring.short_answers import yes_or_no
from visual_depth.store.parquet import Row
from visual_depth.store.schemas import ANY_VARIANT

VARIANT = (*ANY_VARIANT, "repeat")


class BenchmarkScores:
    """A scorer that uses a benchmark's own code.

    A group's score is stored on its first sample, so that a mean over rows is the benchmark's mean over groups.
    """

    def __init__(self, name: str, samples: Path, replies: Iterable[Row]) -> None:
        """Loads the samples and, if the benchmark has groups, scores `replies`, which must hold whole groups."""
        rows = pq.read_table(samples, columns=["sample", "image", "group", "doc"]).to_pylist()
        self._samples = {row["sample"]: row for row in rows}
        self._first = {row["group"]: row for row in reversed(rows) if row["group"]}
        self._sizes = Counter(row["group"] for row in rows)
        self._task = definition(name)
        self._score = cache(self._official_score)
        self._members: dict[tuple, list[float]] = defaultdict(list)
        for row in replies if self._first else ():
            self._members[self._key(row)].append(self._score(row["sample"], row["text"]))

    def answer(self, reply: str) -> str | None:
        """Returns the text that the benchmark's code is given, or None if the reply ends while thinking."""
        answer = final_answer(stopped(reply, self._task.until))
        return answer and ((self._task.traits.yes_or_no and yes_or_no(answer)) or answer.strip())

    def of(self, row: Row) -> Row:
        group = self._samples[row["sample"]]["group"]
        if not group:
            return {"benchmark_score_truth": self._score(row["sample"], row["text"])}
        first, members = self._first[group], self._members[self._key(row)]
        stands_here = row["sample"] == first["sample"] and len(members) == self._sizes[group]
        # Intervals resample `image`, which therefore must not tell a group's rows apart.
        score = self._task.traits.of_group(members) if stands_here else None
        return {"image": first["image"], "benchmark_score_truth": score}

    def _official_score(self, sample: str, reply: str) -> float:
        return benchmark_task(self._task.name).score(self._samples[sample]["doc"], self.answer(reply) or "")

    def _key(self, row: Row) -> tuple:
        return self._samples[row["sample"]]["group"], *map(row.get, VARIANT)
