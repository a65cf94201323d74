"""Selects evaluation and training samples at random from a seed, so that the two never share an image."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from itertools import chain, islice, zip_longest

from visual_depth.config.entries import Dataset
from visual_depth.data.image_refs import ImageRef, ImageSet
from visual_depth.data.records import Listing, Part, Record
from visual_depth.errors import InputError, nearest


def subset_key(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def chosen_subsets(wanted: list[str] | None, known: Collection[str]) -> list[str]:
    """Returns the known subsets that the config names, in any case and with spaces or underscores."""
    if not wanted:
        return list(known)
    keys = {subset_key(name) for name in wanted}
    names = sorted(filter(None, known))
    if unknown := [name for name in wanted if subset_key(name) not in map(subset_key, names)]:
        hint = f"the nearest is '{nearest(unknown[0], names)}', of {', '.join(names)}" if names else "it has none"
        raise InputError(f"unknown subset {', '.join(map(repr, unknown))}; {hint}")
    return [name for name in known if subset_key(name) in keys]


def shuffled(records: Iterable[Record], seed: str) -> list[Record]:
    """Shuffles the records, interleaving the subsets so that every prefix is spread over them.

    The order comes from hashes, so a new row does not reorder the others of its subset.
    """

    def rank(name: str) -> bytes:
        return sha256(f"{seed}/{name}".encode()).digest()

    groups = defaultdict(list)
    for record in records:
        groups[record.group or record.id].append(record)
    subsets = defaultdict(list)
    for name in sorted(groups, key=rank):
        subsets[groups[name][0].subset].append(groups[name])
    turns = zip_longest(*(subsets[name] for name in sorted(subsets, key=rank)))
    return [record for group in chain.from_iterable(turns) for record in group or ()]


def _whole_groups(records: list[Record], limit: int | None) -> list[Record]:
    """Returns the first `limit` records, without those of a group that the limit would split."""
    parted = records[limit].group if limit and limit < len(records) else ""
    if not (kept := [record for record in records[:limit] if not parted or record.group != parted]):
        raise InputError(f"limit {limit} is less than one group of samples that are drawn together; raise it")
    return kept


def _apart_from(others: list[Record], records: Iterable[Record]) -> Iterator[Record]:
    images = ImageSet(image for other in others for image in other.images)
    same = set(map(id, others))  # a record with no image overlaps only itself
    return (
        record for record in records if id(record) not in same and not any(image in images for image in record.images)
    )


def _image_by_image(records: list[Record]) -> Iterator[Record]:
    """Puts the questions on each image together, so that a prefix takes few images away from evaluation."""
    groups: dict[tuple[ImageRef, ...] | str, list[Record]] = defaultdict(list)
    for record in records:
        groups[record.images or record.id].append(record)
    return chain.from_iterable(groups.values())


@dataclass(frozen=True)
class Draw:
    listing: Listing
    dataset: Dataset
    seed: int

    @cached_property
    def evaluation(self) -> Part:
        records = self.pool
        if self.dataset.train_limit and not self.dataset.limit and not self._own_training.records:
            records = list(_apart_from(self.training.records, records))
            if not records:
                raise InputError(
                    f"train_limit {self.dataset.train_limit} leaves none of the {len(self.pool)} samples "
                    "for evaluation, since the two never share an image; lower it, or set `limit`"
                )
        return Part(_whole_groups(records, self.dataset.limit), self.listing.evaluation.files)

    @cached_property
    def training(self) -> Part:
        limit, train_limit, seed = self.dataset.limit, self.dataset.train_limit, f"{self.seed}/training"
        own, files = self._own_training.records, self.listing.evaluation.files
        if own:
            wanted = set(map(subset_key, self.dataset.subsets or ()))
            own = [record for record in own if not wanted or subset_key(record.subset) in wanted]
            candidates, files = _apart_from(self.pool, shuffled(own, seed)), self._own_training.files
            cause = "every row of the training split shares an image with evaluation or is outside `subsets`"
        elif not train_limit:
            return Part([], [])
        elif limit:
            candidates = _apart_from(self.pool[:limit], shuffled(self.pool, seed))
            cause = f"limit {limit} takes every image of the {len(self.pool)} samples for evaluation; lower it"
        else:
            return Part(list(islice(_image_by_image(shuffled(self.pool, seed)), train_limit)), files)
        records = list(islice(candidates, train_limit))
        if train_limit and not records:
            raise InputError(f"nothing is left for training: {cause}, or remove `train_limit`")
        return Part(records, files if records else [])

    @cached_property
    def _own_training(self) -> Part:
        return self.listing.training()

    @cached_property
    def pool(self) -> list[Record]:
        """Returns every record that could be evaluated, in sampling order."""
        records = self.listing.evaluation.records
        if not records:
            raise InputError(f"{self.dataset.source or 'the source'} has no samples for evaluation")
        subsets = set(chosen_subsets(self.dataset.subsets, {record.subset for record in records}))
        records = [record for record in records if record.subset in subsets]
        if self.dataset.size not in (None, len(records)):
            raise InputError(f"`size` is {self.dataset.size}, but the source has {len(records)} samples")
        return shuffled(records, str(self.seed))
