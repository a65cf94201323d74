"""Scores boxes and points, and infers from a study's replies and truths how their coordinates are meant."""

import math
import re
from collections.abc import Callable, Sequence
from itertools import product
from typing import NamedTuple

from visual_depth.data.images import read_image, resolution_of, upright_size_of
from visual_depth.methods.baselines import scale_under
from visual_depth.methods.method import Method
from visual_depth.requests import Reply, Request
from visual_depth.scoring.coordinates import coordinates_in, rescaled
from visual_depth.scoring.fields import best_pairing

# Two points are the same if they lie within this share of the image's sides.
POINT_TOLERANCE = 0.02
PIXELS = 0
# What stands for an image's whole side. Of two that explain the replies equally well, the earlier is taken.
EXTENTS = (1, PIXELS, 1000, 100)
# A frame is possible if it suits this share of the regions, since a model may overshoot an edge.
MOST_REGIONS = 0.9
NAMES_A_REGION = re.compile(r"box|point_2d|<point|click|\"coordinate\"|x_?min", re.IGNORECASE)
Size = Sequence[int] | None


class Frame(NamedTuple):
    """How coordinates are meant."""

    extent: int = PIXELS
    """The coordinate of an image's far edge on a grid, or PIXELS."""
    has_sizes: bool = False
    """Whether a box's last two numbers are its width and height, as in COCO, and not its far corner."""
    follows_the_image: bool = False
    """Whether they are pixels of the image as the model got it, which a setting may have shrunk."""


class Frames(NamedTuple):
    replies: Frame
    truths: Frame


class Region(NamedTuple):
    """A box or a point, in shares of the image's sides."""

    xs: Sequence[float]
    ys: Sequence[float]
    labels: frozenset[str]
    """The texts beside it in its JSON object."""


class Said(NamedTuple):
    """A reply as the model wrote it, with the size of its sample's last image and the scale that it was shown at."""

    text: str
    size: Size
    scale: float = 1


def size_and_scale(request: Request, reply: Reply) -> tuple[tuple[int, int] | None, float]:
    """Returns the size of a request's last image, and the scale at which the pass that gave the reply was shown it."""
    if not request.turn.images:
        return None, 1
    image, method = request.turn.images[-1], request.method
    if passes := method.passes:
        method = (passes.second if reply.trace and reply.trace.earlier else passes.first) or Method()
    if isinstance(image, bytes):
        return (size := upright_size_of(image)), scale_under(method, size, read_image(image, resolution_of))
    return image.size, scale_under(method, image.size, resolution_of(image))


def regions_in(text: str, frame: Frame, size: Size) -> list[Region]:
    width, height = (frame.extent,) * 2 if frame.extent else size or (1000, 1000)
    found = []
    for numbers in coordinates_in(text):
        xs, ys, ws, hs = ([float(text[start:end]) for own, start, end in numbers if own == axis] for axis in "xywh")
        if ws or (frame.has_sizes and len(xs) == 2):
            xs, ys = [xs[0], xs[0] + (ws or xs)[-1]], [ys[0], ys[0] + (hs or ys)[-1]]
        labels = _labels_around(text, numbers[0][1])
        found.append(Region([x / width for x in xs], [y / height for y in ys], labels))
    return found


def _labels_around(text: str, place: int) -> frozenset[str]:
    if (start := text.rfind("{", 0, place)) < 0 or "}" in text[start:place]:
        return frozenset()
    values = re.findall(r':\s*"([^"]*)"', text[start:].partition("}")[0])
    return frozenset(" ".join(each.casefold().split()) for each in values if not re.fullmatch(r"[-\d.]*", each))


def without_coordinates(text: str) -> str:
    """Returns JSON with null in place of each coordinate."""
    for start, end in sorted(((start, end) for each in coordinates_in(text) for _, start, end in each), reverse=True):
        text = text[:start] + "null" * (text[start - 1] != '"') + text[end:]
    return text


def overlap(given: Region, wanted: Region) -> float:
    """Returns the IoU of two boxes. A point scores 1 in a wanted box, or near a wanted point, and otherwise 0."""
    if given.labels and wanted.labels and not (given.labels <= wanted.labels or wanted.labels <= given.labels):
        return 0.0
    axes = [(sorted(given.xs), sorted(wanted.xs)), (sorted(given.ys), sorted(wanted.ys))]
    if len(wanted.xs) == 1:  # A box stands for its centre, or else the largest would always win.
        return float(math.hypot(*(sum(own) / len(own) - other[0] for own, other in axes)) <= POINT_TOLERANCE)
    if len(given.xs) == 1:
        return float(all(other[0] <= own[0] <= other[1] for own, other in axes))
    shared = math.prod(max(0, min(own[1], other[1]) - max(own[0], other[0])) for own, other in axes)
    union = sum(math.prod(sides[which][1] - sides[which][0] for sides in axes) for which in (0, 1)) - shared
    return shared / union if union > 0 else float(all(own == other for own, other in axes))


def total_overlap(given: Sequence[Region], wanted: Sequence[Region]) -> float:
    return best_pairing([[overlap(each, other) for other in wanted] for each in given])


def box_iou(given: Sequence[Region], wanted: Sequence[Region]) -> float:
    """Returns the overlap of the regions, paired in the best way, as an F1: a missing or a spare one costs."""
    return min(1.0, 2 * total_overlap(given, wanted) / (len(given) + len(wanted))) if given or wanted else 1.0


def holds_regions(text: str, is_asked_for: bool) -> bool:
    """Says whether a text's numbers are coordinates. Without a prompt or a key that says so, [2013, 2016] is years."""
    return bool((is_asked_for or NAMES_A_REGION.search(text)) and coordinates_in(text))


def frames_of(
    bases: Sequence[tuple[Said, Sequence[str]]], shrunk: Sequence[tuple[Said, Said]], follows: bool | None = None
) -> Frames:
    """Returns the frames under which base agrees best with its truths, and then replies to shrunk images with base.

    `bases` has each of base's replies with its truths, and `shrunk` each other reply with base's. `follows` may state
    whether the coordinates follow the image.
    """
    of_replies = _possible([said for said, _ in bases])
    of_truths = _possible([Said(truth, said.size) for said, truths in bases for truth in truths])

    def regions(said: Said, frame: Frame) -> list[Region]:
        return regions_in(rescaled(said.text, said.scale if frame.follows_the_image else 1), frame, said.size)

    def agreement(frames: Frames) -> float:
        pairs = (
            (regions(said, frames.replies), regions(Said(truths[0], said.size), frames.truths))
            for said, truths in bases
            if truths
        )
        return round(sum(box_iou(*pair) for pair in pairs), 6)

    best = max((Frames(*each) for each in product(of_replies, of_truths)), key=agreement)
    if follows is None:
        kept, mapped = (
            sum(box_iou(*(regions(said, frame) for said in pair)) for pair in shrunk)
            for frame in (best.replies, best.replies._replace(follows_the_image=True))
        )
        follows = mapped > kept
    return best._replace(replies=best.replies._replace(follows_the_image=follows))


def _possible(texts: Sequence[Said]) -> list[Frame]:
    """Returns the frames under which most of these regions lie inside their images."""

    def share(frame: Frame, holds: Callable[[Region], bool]) -> float:
        regions = [region for said in texts for region in regions_in(said.text, frame, said.size)]
        return sum(map(holds, regions)) / len(regions) if regions else 1

    has_sizes = share(Frame(), lambda each: each.xs[0] <= each.xs[-1] and each.ys[0] <= each.ys[-1]) < MOST_REGIONS
    frames = [Frame(extent, has_sizes) for extent in EXTENTS]
    inside = [each for each in frames if share(each, lambda own: max(*own.xs, *own.ys) <= 1.02) >= MOST_REGIONS]
    return inside or [Frame(PIXELS, has_sizes)]
