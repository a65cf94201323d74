"""What a search has done. A later run goes on from it, since a second race would give luck a second chance."""

import random
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic import BaseModel

from visual_depth.backends.backend import Timing
from visual_depth.core.race import Race
from visual_depth.data.sample import Sample
from visual_depth.files import digest_of
from visual_depth.store import parquet
from visual_depth.store.parquet import Row

LEDGERS = "ledgers"


class Ledger(BaseModel):
    race: Race
    order: list[str] = []
    """The images that the race has seen."""
    controls: dict[str, int] = {}
    """How many of them each control has answered."""
    between: list[tuple[str, str]] = []
    """The settings between which one was added."""
    metric: str | None = None
    """The default, once base's replies have chosen it."""
    split: Timing | None = None
    """One timing of base."""
    times: dict[str, Row] = {}
    timed_on: str = ""
    seconds: float = 0
    rounds: list[Row] = []
    answers: list[Row] = []
    """The best so far."""

    @classmethod
    def read(cls, path: Path) -> Self | None:
        if not path.exists():
            return None
        parquet.verified(path)
        return cls.model_validate_json(next(parquet.row_groups(path))["json"][0].as_py())

    def write(self, path: Path, provenance: Mapping[str, Any]) -> None:
        footer = {"models": {}, "datasets": {}, **provenance, **parquet.of_cache("ledger")}
        parquet.write(path, "ledger", [[{"json": self.model_dump_json()}]], footer)

    def on(self, images: Iterable[str]) -> Self:
        """Without the images that have left the data. If most have, these are other data, which get a new race."""
        present = set(images)
        before = [0]
        for image in self.order:
            before.append(before[-1] + (image in present))
        if 2 * before[-1] < len(self.order):
            return type(self)(race=Race(target=self.race.target, seed=self.race.seed))
        for trial in self.race.trials.values():
            trial.n = before[trial.n]
            trial.alphas = [stake._replace(start=before[stake.start]) for stake in trial.alphas]
        self.controls = {control: before[count] for control, count in self.controls.items()}
        self.order = [image for image in self.order if image in present]
        return self


class _Drawn(NamedTuple):
    place: int
    id: str
    subset: str


def images_in_order(draw: Iterable[Sample], seed: int) -> dict[str, Sequence[int]]:
    """The places in a random `draw` of each image's samples. Where some have a truth, only those take part.

    Any stretch of the images is a fair sample. An image stands where a random one of its samples does, since one with
    many would otherwise come early. Each subset is then spread evenly, since the draw takes subsets in turn.
    """
    groups: dict[str, str] = {}
    found: dict[bool, dict[str, list[_Drawn]]] = defaultdict(lambda: defaultdict(list))
    for place, sample in enumerate(draw):
        image = groups.setdefault(sample.group, sample.image_key) if sample.group else sample.image_key
        found[bool(sample.truth or sample.doc)][image].append(_Drawn(place, sample.id, sample.subset))
    images, subsets = found[True] or found[False], defaultdict(list)
    chosen = {image: min(own, key=lambda each: digest_of([seed, each.id])) for image, own in images.items()}
    for image in sorted(chosen, key=chosen.__getitem__):
        subsets[chosen[image].subset].append(image)
    spread: dict[str, float] = {}
    for subset, own in subsets.items():
        offset = random.Random(f"{seed}/{subset}").random()
        spread |= {image: (index + offset) / len(own) for index, image in enumerate(own)}
    return {image: [each.place for each in images[image]] for image in sorted(spread, key=spread.__getitem__)}
