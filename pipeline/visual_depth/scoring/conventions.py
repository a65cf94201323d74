"""Infers what no single reply shows: the order of a dataset's dates, and how its coordinates are meant."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from visual_depth.names import BASE
from visual_depth.scoring.answers import final_answer
from visual_depth.scoring.coordinates import rescaled
from visual_depth.scoring.regions import Frames, Said, frames_of, holds_regions
from visual_depth.scoring.values import Order, order_of
from visual_depth.store.parquet import Row

# The key, in a footer of scores and in an export, that says whether coordinates were mapped back.
FOLLOWS = "coordinates_follow_the_image"
CONVENTION_COLUMNS = ("sample", "form", "control", "text", "truth", "asks_for", "image_size", "image_scale")
# So many replies of each kind settle the frames.
MOST_READ = 200


class Conventions(NamedTuple):
    date_order: Order | None = None
    frames: Frames | None = None
    """The frames of the coordinates, or None if the dataset has none."""

    @classmethod
    def of(cls, rows: Sequence[Row], follows_the_image: bool | None = None) -> Self:
        """Infers them from base's rows and those of shrunk images, unless `follows_the_image` is stated."""
        bases = {row["sample"]: row for row in rows if row.get("control") == BASE}
        order = order_of(text for row in bases.values() for text in row["truth"] or [row["text"]])
        located = [
            row
            for row in bases.values()
            if row["form"] in ("short", "open", "caption")
            and any(holds_regions(text, row.get("asks_for") == "coordinates") for text in [row["text"], *_truths(row)])
        ]
        if not located:
            return cls(order)
        shrunk = [row for row in rows if (row.get("image_scale") or 1) != 1][:MOST_READ]
        pairs = [(_said(row), _said(bases[row["sample"]])) for row in shrunk]
        answered = [(_said(row), _truths(row)) for row in located[:MOST_READ]]
        return cls(order, frames_of(answered, pairs, follows_the_image))

    @property
    def follows_the_image(self) -> bool:
        return bool(self.frames and self.frames.replies.follows_the_image)

    def in_own_pixels(self, text: str, row: Row) -> str:
        """Returns a row's text with its coordinates in the pixels of the sample's own image, if they were not."""
        return rescaled(text, row.get("image_scale") or 1) if self.follows_the_image else text


def _truths(row: Row) -> Sequence[str]:
    return row["truth"] or ()


def _said(row: Row) -> Said:
    return Said(final_answer(row["text"]) or "", row.get("image_size"), row.get("image_scale") or 1)
