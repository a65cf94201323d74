"""What a search has done. A later run goes on from it, since a second race would give luck a second chance."""

import inspect
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel

from visual_depth.core.latency import TimedRound
from visual_depth.core.savings import Goal
from visual_depth.core.schedules.race import Race
from visual_depth.errors import InputError
from visual_depth.files import digest_of
from visual_depth.scoring.metric import Metric
from visual_depth.store import parquet
from visual_depth.store.parquet import Row

# The folder of the states, and the kind of their files.
LEDGERS, KIND = "ledgers", "ledger"


class SearchKey(BaseModel):
    """All that makes a search another one. Its limits on time and samples are no part of it."""

    subject: str
    """A digest of the model and the prompts."""
    bar: tuple[float, float, str]
    """The share to keep, the confidence, and the cost to minimise."""
    metric: str
    """A digest of the metric's name or code."""
    methods: str
    """A digest of the settings."""
    seed: int

    @classmethod
    def of(cls, subject: object, goal: Goal, metric: object, settings: object) -> Self:
        """Returns the key of a search, from anything that JSON can hold and that identifies each part."""
        bar, digests = (
            (goal.target.retain, goal.target.confidence, goal.minimise + " in every subset" * goal.every_subset),
            map(digest_of, (subject, metric, settings)),
        )
        return cls(**dict(zip(("subject", "metric", "methods"), digests, strict=True)), bar=bar, seed=goal.seed)


def metric_identity(metric: Metric | None) -> str:
    """Returns a metric's name, or a digest of a function's code and of the plain values that it closes over."""
    if not (code := getattr(inspect.unwrap(metric), "__code__", None) if callable(metric) else None):
        return str(metric)
    cells = [cell.cell_contents for cell in getattr(metric, "__closure__", None) or ()]
    values = [*code.co_consts, *(getattr(metric, "__defaults__", None) or ()), *cells]
    plain = [repr(each) for each in values if isinstance(each, str | int | float | tuple)]
    return digest_of([code.co_name, code.co_code.hex(), code.co_names, plain])


class SearchState(BaseModel):
    """All that a later run needs in order to go on."""

    version: Literal[2] = 2
    key: SearchKey
    race: Race
    order: list[str] = []
    """All the images of the data, in the order in which the race asks them."""
    data: str | None = None
    """The fingerprint of the source from which they were drawn, if it has one."""
    has_restarted: bool = False
    """Whether a race on earlier data came before this one."""
    controls: dict[str, int] = {}
    """How many entries of the order each control has answered."""
    between: list[tuple[str, str]] = []
    """The pairs of settings halfway between which one was added."""
    metric: str | None = None
    """The default metric, once base's replies have chosen it."""
    timings: list[TimedRound] = []
    timed_on: str = ""
    """The device, the dtype and the load of the timings."""
    seconds: float = 0
    history: list[Row] = []
    answers: list[Row] = []
    """The answer so far, as the rows of `tables/best_setting.parquet`."""

    @property
    def answered(self) -> dict[str, int]:
        """How many entries of the order each setting and control has answered."""
        return {label: trial.n for label, trial in self.race.trials.items() if trial.n} | self.controls

    def on(self, images: Sequence[str], data: str | None) -> Self:
        """Returns the state from which to go on, now that the data hold these `images`.

        What it has seen is still a fair sample if images have left, or if more were drawn from the same source. If the
        source has gained images, or most have left, it is not, and the race starts again.
        """
        present, seen = set(images), self.order[: self.race.seen]
        kept = [image for image in seen if image in present]
        has_grown = not present <= set(self.order) and (data is None or data != self.data)
        if seen and (has_grown or 2 * len(kept) < len(seen)):
            race = Race(target=self.race.target, seed=self.race.seed)
            return type(self)(key=self.key, race=race, order=list(images), data=data, has_restarted=True)
        before = [0, *accumulate(image in present for image in seen)]
        for trial in self.race.trials.values():
            trial.n = before[trial.n]
            trial.alphas = [alpha._replace(start=before[alpha.start]) for alpha in trial.alphas]
        self.controls = {control: before[min(count, len(seen))] for control, count in self.controls.items()}
        self.order, self.data = list(dict.fromkeys([*kept, *images])), data
        return self


@dataclass(frozen=True)
class StateFile:
    """The file of one search's state, in a folder that also holds those of other searches."""

    folder: Path | None
    """The folder, or None if nothing may be written."""
    key: SearchKey
    provenance: Mapping[str, Any] = field(default_factory=dict)

    @property
    def _path(self) -> Path | None:
        return self.folder and self.folder / f"{digest_of(self.key.model_dump())}.parquet"

    def read(self) -> SearchState | None:
        return SearchState.model_validate_json(_text(self._path)) if self._path and self._path.exists() else None

    def write(self, state: SearchState) -> None:
        if self._path:
            footer = {"models": {}, "datasets": {}, **self.provenance, **parquet.of_cache(KIND)}
            parquet.write(self._path, KIND, [[{"json": state.model_dump_json()}]], footer)

    def differences_of_others(self) -> Iterator[str]:
        """Yields the fields of the key in which other searches on the same model and prompts differed."""
        own = self.key.model_dump(mode="json")
        for path in sorted(self.folder.glob("[!.]*.parquet")) if self.folder else ():
            with suppress(InputError):  # A damaged file is for `audit` to report.
                other = _key_in(json.loads(_text(path)), own)
                if other["subject"] == own["subject"]:
                    yield from (name for name in own if other[name] != own[name])


def _key_in(stored: Mapping[str, Any], own: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns a stored state's key. Version 1 held only the bar and the seed, so the rest is taken to be the same."""
    if "key" in stored:
        return stored["key"]
    race = stored["race"]
    return {
        **own,
        "bar": [race["promise"]["retain"], race["promise"]["confidence"], own["bar"][2]],
        "seed": race["seed"],
    }


def _text(path: Path) -> str:
    parquet.verified(path)
    return next(parquet.row_groups(path))["json"][0].as_py()
