"""Makes data that needs no download: scikit-image's free photos, and drawings that a very small model can read."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from importlib.util import find_spec
from io import BytesIO
from itertools import chain, islice
from pathlib import Path
from random import Random
from typing import Self, TypeVar

from PIL import Image, ImageDraw, ImageFont

from visual_depth.config.entries import Dataset
from visual_depth.data.records import Record
from visual_depth.errors import InputError
from visual_depth.names import Split, Task

SIDE = 512
COLOURS = {
    "red": "#e01b1b",
    "blue": "#1746e0",
    "green": "#17a02c",
    "yellow": "#f7d708",
    "purple": "#8420c4",
    "orange": "#ff8200",
    "black": "#000000",
}
# Each outline's corners, as (angle from the top in degrees, share of the radius).
SHAPES = {
    "circle": [(angle, 1.0) for angle in range(0, 360, 3)],
    "square": [(angle, 1.15) for angle in range(45, 360, 90)],
    "triangle": [(angle, 1.1) for angle in range(0, 360, 120)],
    "star": [(angle, 0.45 if angle % 72 else 1.1) for angle in range(0, 360, 36)],
}
TOPICS = {
    "Fruit sold": ("Apples", "Pears", "Plums", "Limes", "Figs"),
    "Pets owned": ("Cats", "Dogs", "Birds", "Fish", "Mice"),
    "Visitors": ("Paris", "Rome", "Tokyo", "Cairo", "Lima"),
    "Medals won": ("Spain", "Japan", "Kenya", "Brazil", "Italy"),
}


@dataclass(frozen=True)
class Scene:
    """A drawing of one to four copies of a shape, on white."""

    shape: str
    colour: str
    radius: int
    centres: tuple[tuple[int, int], ...]

    @classmethod
    def random(cls, random: Random) -> Self:
        count = random.choice((1, 1, 2, 3, 4))
        if count == 1:
            radius, places, jitter = random.randint(120, 170), [(256, 256)], 40
        else:
            quarters = [(x, y) for x in (136, 376) for y in (136, 376)]
            radius, places, jitter = random.randint(70, 90), random.sample(quarters, count), 14
        centres = sorted((x + random.randint(-jitter, jitter), y + random.randint(-jitter, jitter)) for x, y in places)
        return cls(random.choice(list(SHAPES)), random.choice(list(COLOURS)), radius, tuple(centres))

    def png(self) -> bytes:
        # Pillow's polygons have jagged edges, so draw at twice the size and reduce.
        image = Image.new("RGB", (2 * SIDE, 2 * SIDE), "white")
        outline = [(math.radians(angle), share * self.radius) for angle, share in SHAPES[self.shape]]
        for x, y in self.centres:
            corners = [(2 * (x + r * math.sin(angle)), 2 * (y - r * math.cos(angle))) for angle, r in outline]
            ImageDraw.Draw(image).polygon(corners, fill=COLOURS[self.colour])
        return _encoded(image.reduce(2))


@dataclass(frozen=True)
class Chart:
    """A chart of three bars, each with its value above it and its name below."""

    title: str
    colour: str
    bars: tuple[tuple[str, int], ...]

    @classmethod
    def random(cls, random: Random) -> Self:
        title = random.choice(list(TOPICS))
        # Far enough apart that the tallest and the shortest are plain to see.
        values = [random.randint(low, low + 15) for low in random.sample((15, 48, 80), 3)]
        bars = zip(random.sample(TOPICS[title], 3), values, strict=True)
        return cls(title, random.choice(("red", "blue", "green", "purple", "orange")), tuple(bars))

    def png(self) -> bytes:
        image = Image.new("RGB", (SIDE, SIDE), "white")
        pen, font, floor = ImageDraw.Draw(image), ImageFont.load_default(36), 440
        pen.text((SIDE // 2, 20), self.title, "black", font, anchor="mt")
        for x, (name, value) in zip((106, 256, 406), self.bars, strict=True):
            top = floor - round(3.3 * value)
            pen.rectangle((x - 50, top, x + 50, floor), fill=COLOURS[self.colour])
            pen.text((x, top - 10), str(value), "black", font, anchor="ms")
            pen.text((x, floor + 44), name, "black", font, anchor="ms")
        pen.line((24, floor, SIDE - 24, floor), "black", 3)
        return _encoded(image)


@dataclass(frozen=True)
class Label:
    """A drawing of a lot number on a strip.

    It is so wide that a model which cuts images into tiles needs only one row of them.
    """

    number: int

    @classmethod
    def random(cls, random: Random) -> Self:
        return cls(random.randint(1000, 9999))

    def png(self) -> bytes:
        image = Image.new("RGB", (1200, 300), "ivory")
        ImageDraw.Draw(image).text((60, 100), f"LOT {self.number}", "black", font_size=72)
        return _encoded(image)


def _encoded(image: Image.Image) -> bytes:
    file = BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


Drawing = TypeVar("Drawing", Scene, Chart, Label)

DEFAULT_SIZE = 8
# The subset that is drawn only when it is asked for, in place of the charts.
LABELS = "labels"
NUMBERS = ("one", "two", "three", "four")
# The captions are model-labelled.
PHOTOS: dict[Split, dict[str, str]] = {
    "evaluation": {
        "chelsea.png": "A close-up of a tabby cat with green eyes.",
        "coffee.png": "A cup of coffee on a red saucer with a spoon, on a wooden table.",
        "astronaut.png": "A smiling astronaut in an orange suit, in front of an American flag.",
        "rocket.jpg": "A rocket stands on its launch pad between four towers at dusk.",
        "camera.png": "A man in a dark coat looks through a camera on a tripod.",
        "coins.png": "Rows of old coins on a dark background.",
        "clock_motion.png": "A blurred photo of a round clock on a wall.",
    },
    "training": {
        "horse.png": "A black silhouette of a horse on a white background.",
        "brick.png": "A black and white photo of a brick wall.",
        "hubble_deep_field.jpg": "Many galaxies and stars in black space.",
        "grass.png": "A black and white close-up of grass.",
        "gravel.png": "A black and white close-up of gravel.",
        "text.png": "Handwritten formulas on lined paper.",
    },
}


def records(dataset: Dataset, task: Task, seed: int, split: Split) -> list[Record]:
    size = (dataset.limit or DEFAULT_SIZE) if split == "evaluation" else (dataset.train_limit or 0)
    stream = {"caption": _captions, "short": _chart_questions, "open": _descriptions, "choice": _shape_questions}[task]
    if dataset.subsets:
        stream = _label_questions
    return list(islice(stream(seed, split), size))


def _drawings(make: Callable[[Random], Drawing], seed: int, split: Split) -> Iterator[tuple[str, Drawing]]:
    """Yields a split's drawings with their names. The splits alternate in one stream, so they share none."""
    random = Random(seed)
    seen: set[Drawing] = set()
    while True:
        if (drawing := make(random)) not in seen:
            number, turn = divmod(len(seen), 2)
            seen.add(drawing)
            if turn == (split == "training"):
                yield f"{split}-{number + 1}", drawing


def _photos(split: Split) -> Iterator[Record]:
    package = find_spec("skimage")  # finds the files without the second that importing it takes
    if not package or not package.origin:
        raise InputError("the demo's photos come with scikit-image, which is not installed")
    for name, caption in PHOTOS[split].items():
        path = Path(package.origin).with_name("data") / name
        yield Record(path.stem, str(path), (path,), answers=(caption,), subset="photos")


def _captions(seed: int, split: Split) -> Iterator[Record]:
    scenes = (
        Record(name, name, (scene.png,), answers=(_caption(scene),), subset="scenes")
        for name, scene in _drawings(Scene.random, seed, split)
    )
    return chain(_photos(split), scenes)


def _descriptions(seed: int, split: Split) -> Iterator[Record]:
    return (replace(record, question="What does the picture show?") for record in _captions(seed, split))


def _caption(scene: Scene) -> str:
    if (copies := len(scene.centres)) > 1:
        return f"{NUMBERS[copies - 1].title()} {scene.colour} {scene.shape}s on a white background."
    return f"{'An' if scene.colour[0] in 'aeiou' else 'A'} {scene.colour} {scene.shape} on a white background."


def _chart_questions(seed: int, split: Split) -> Iterator[Record]:
    for index, (name, chart) in enumerate(_drawings(Chart.random, seed, split)):
        label, value = Random(f"{seed}/{name}").choice(chart.bars)
        tallest, highest = max(chart.bars, key=lambda bar: bar[1])
        subset, question, answer = (
            ("value", f"What is the value of {label}?", value),
            ("tallest", "Which category has the highest value?", tallest),
            ("highest", "What is the highest value in the chart?", highest),
        )[index % 3]
        yield Record(name, name, (chart.png,), question, answers=(str(answer),), subset=subset)


def _label_questions(seed: int, split: Split) -> Iterator[Record]:
    for name, label in islice(_drawings(Label.random, seed, split), 4000):
        yield Record(name, name, (label.png,), "What number is shown?", answers=(str(label.number),), subset=LABELS)


def _shape_questions(seed: int, split: Split) -> Iterator[Record]:
    for index, (name, scene) in enumerate(_drawings(Scene.random, seed, split)):
        shapes = f"are the {scene.shape}s" if len(scene.centres) > 1 else f"is the {scene.shape}"
        subset, question, answer, options = (
            ("colour", f"What color {shapes}?", scene.colour, tuple(COLOURS)),
            ("shape", "Which shape is in the image?", scene.shape, tuple(SHAPES)),
            ("count", f"How many {scene.shape}s are in the image?", NUMBERS[len(scene.centres) - 1], NUMBERS),
        )[index % 3]
        choices = Random(f"{seed}/{name}").sample([option for option in options if option != answer], 3)
        # Every four samples use each letter once, so that always saying "A" scores chance.
        place = Random(f"{seed}/{split}/{index // 4}").sample(range(4), 4)[index % 4]
        choices.insert(place, answer)
        yield Record(name, name, (scene.png,), question, tuple(choices), ("ABCD"[place],), subset=subset)
