"""The samples of an evaluation, grouped by image and put in the order in which they are asked. It needs no model."""

import random
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice
from typing import NamedTuple, Self

import polars as pl

from visual_depth.core.ask import (
    Candidate,
    LabeledRequest,
    ModelInfo,
    PromptFormat,
    SampleContext,
    settings_and_controls,
)
from visual_depth.core.score import row_limit
from visual_depth.data.images import size_of
from visual_depth.data.sample import Sample
from visual_depth.data.stored_samples import keys_of
from visual_depth.files import digest_of
from visual_depth.methods.method import Method
from visual_depth.requests import Request
from visual_depth.stats.summaries import UNWEIGHTED


class _SampleKeys(NamedTuple):
    """What the order needs to know of a sample."""

    place: int
    id: str
    subset: str
    image: str
    has_image: bool
    has_truth: bool


class Workload:
    """One dataset's samples as a model will be asked about them. A sample without an image stands as an image would."""

    def __init__(
        self,
        samples: Sequence[Sample],
        weights: pl.DataFrame,
        prompt_format: PromptFormat,
        model: ModelInfo,
        seed: int,
        source: str | None = None,
        is_shuffled: bool = True,
    ) -> None:
        """Takes the samples that have a row in `weights`, which is in their order and comes from `Subsets.weigh`.

        `source` names the data for a reader. Unless the samples are shuffled already, their order follows from `seed`.
        """
        self.samples, self.weights, self.prompt_format, self.model = samples, weights, prompt_format, model
        self.source, self._seed, self._is_shuffled = source, seed, is_shuffled
        self.weight_of: dict[str, float] = dict(weights["sample", "weight"].iter_rows())
        self._place_of = {name: place for place, name in enumerate(self.weight_of)}

    @classmethod
    def of(cls, samples: Sequence[Sample], prompt_format: PromptFormat, model: ModelInfo, seed: int) -> Self:
        """Returns the workload of a user's own list, whose samples count alike and may be sorted in any way."""
        return cls(samples, equal_weights(samples), prompt_format, model, seed, is_shuffled=False)

    def request(self, sample: str, method: Method) -> Request:
        """Returns the request for a sample's reply under `method`, as it would be sent in production."""
        return self.prompt_format.request(self.samples[self._place_of[sample]], method)

    @cached_property
    def _rows(self) -> list[_SampleKeys]:
        groups, rows = dict[str, str](), []
        for place, sample in enumerate(islice(keys_of(self.samples), len(self.weights))):
            image = groups.setdefault(sample.group, sample.image) if sample.group else sample.image
            rows.append(_SampleKeys(place, sample.id, sample.subset, image, sample.has_image, sample.has_truth))
        return rows if self._is_shuffled else sorted(rows, key=lambda row: digest_of([self._seed, "order", row.id]))

    @cached_property
    def _scored(self) -> list[_SampleKeys]:
        """The samples that count as evidence. Where some have a truth, only those do."""
        return [row for row in self._rows if row.has_truth] or self._rows

    @cached_property
    def places(self) -> dict[str, list[int]]:
        """The places of each image's samples. The images that count as evidence come first, in a fair order."""
        scored = {row.place for row in self._scored}
        return _in_fair_order(self._scored, self._seed) | {
            f"without a truth: {row.id}": [row.place] for row in self._rows if row.place not in scored
        }

    @cached_property
    def order(self) -> list[str]:
        """The images in the order in which they are asked. A search that is resumed puts those that it saw first."""
        return list(self.places)

    @cached_property
    def scored_entries(self) -> int:
        """How many of the first entries of the order have scores."""
        return len({row.image for row in self._scored})

    @cached_property
    def images(self) -> set[str]:
        """The entries of the order that have scores and do show an image."""
        return {row.image for row in self._scored if row.has_image}

    @cached_property
    def subsets(self) -> set[str]:
        """The subsets of the samples that count as evidence."""
        return {row.subset for row in self._scored if row.subset and row.has_image}

    @cached_property
    def most_rows(self) -> int:
        """The most samples that one image counts for."""
        return row_limit(row.image for row in self._scored if row.has_image)

    @cached_property
    def heaviest(self) -> float:
        """The most that any image weighs. Bets are sized for it, so that no later image can take all the wealth."""
        weights = self.weights.select(pl.max_horizontal("weight", "undrawn_weight")).to_series().to_numpy()
        return float(max(weights[own].sum() * min(1, self.most_rows / len(own)) for own in self.places.values()))

    def requests(
        self, settings: Mapping[str, Candidate], due: Mapping[str, range]
    ) -> Iterator[Iterator[LabeledRequest]]:
        """Yields each sample's requests for the settings and controls whose range holds its image, and for base."""
        for index, image in enumerate(self.order[: max((own.stop for own in due.values()), default=0)]):
            if names := [name for name, own in due.items() if index in own]:
                asked = [settings[name] for name in names if name in settings]
                for place in self.places[image]:
                    context = SampleContext(self.samples, place, self.prompt_format, self.model)
                    yield settings_and_controls(context, asked, names)

    def up_to_images(self, count: int) -> int:
        """Returns how many entries of the order it takes to reach `count` that show an image, or all that do."""
        ends = [index + 1 for index, image in enumerate(self.order) if image in self.images]
        return ends[:count][-1] if ends else 1

    def up_to_the_largest(self, entries: int) -> int:
        """Returns how many of the first so many entries it takes to reach the image with the longest side."""
        files = (self.samples[self.places[image][0]].images for image in self.order[:entries])
        sides = [max((max(size_of(each)) for each in own), default=0) for own in files]
        return sides.index(max(sides)) + 1


def equal_weights(samples: Sequence[Sample]) -> pl.DataFrame:
    """Returns the weights of samples that all count alike."""
    return pl.DataFrame({"sample": [sample.id for sample in keys_of(samples)]}).with_columns(**UNWEIGHTED)


def _in_fair_order(rows: Sequence[_SampleKeys], seed: int) -> dict[str, list[int]]:
    """Orders the images of shuffled rows so that any stretch of them is a fair sample.

    An image stands where a random one of its samples does, since one with many would otherwise come early. Each subset
    is then spread evenly, since the samples were drawn from the subsets in turn.
    """
    images, subsets, position = defaultdict(list), defaultdict(list), {row: index for index, row in enumerate(rows)}
    for row in rows:
        images[row.image].append(row)
    chosen = [min(own, key=lambda row: digest_of([seed, row.id])) for own in images.values()]
    for row in sorted(chosen, key=position.__getitem__):
        subsets[row.subset].append(row.image)
    spread: dict[str, float] = {}
    for subset, own in subsets.items():
        offset = random.Random(f"{seed}/{subset}").random()
        spread |= {image: (index + offset) / len(own) for index, image in enumerate(own)}
    return {image: [row.place for row in images[image]] for image in sorted(spread, key=spread.__getitem__)}
