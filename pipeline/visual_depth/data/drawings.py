"""The demo's pictures: plain enough for a very small model to read."""

from __future__ import annotations

import math
from dataclasses import dataclass
from io import BytesIO
from random import Random
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from PIL import Image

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
    """One to four copies of a shape, on white."""

    shape: str
    colour: str
    radius: int
    centres: tuple[tuple[int, int], ...]

    @classmethod
    def random(cls, random: Random) -> Scene:
        count = random.choice((1, 1, 2, 3, 4))
        if count == 1:
            radius, places, play = random.randint(120, 170), [(256, 256)], 40
        else:
            quarters = [(x, y) for x in (136, 376) for y in (136, 376)]
            radius, places, play = random.randint(70, 90), random.sample(quarters, count), 14
        centres = sorted((x + random.randint(-play, play), y + random.randint(-play, play)) for x, y in places)
        return cls(random.choice(list(SHAPES)), random.choice(list(COLOURS)), radius, tuple(centres))

    def png(self) -> bytes:
        from PIL import Image, ImageDraw

        # Pillow's polygons have jagged edges, so draw at twice the size and reduce.
        image = Image.new("RGB", (2 * SIDE, 2 * SIDE), "white")
        outline = [(math.radians(angle), share * self.radius) for angle, share in SHAPES[self.shape]]
        for x, y in self.centres:
            corners = [(2 * (x + r * math.sin(angle)), 2 * (y - r * math.cos(angle))) for angle, r in outline]
            ImageDraw.Draw(image).polygon(corners, fill=COLOURS[self.colour])
        return _encoded(image.reduce(2))


@dataclass(frozen=True)
class Chart:
    """Three bars, each with its value above it and its name below."""

    title: str
    colour: str
    bars: tuple[tuple[str, int], ...]

    @classmethod
    def random(cls, random: Random) -> Chart:
        title = random.choice(list(TOPICS))
        # Far enough apart that the tallest and the shortest are plain to see.
        values = [random.randint(low, low + 15) for low in random.sample((15, 48, 80), 3)]
        bars = zip(random.sample(TOPICS[title], 3), values, strict=True)
        return cls(title, random.choice(("red", "blue", "green", "purple", "orange")), tuple(bars))

    def png(self) -> bytes:
        from PIL import Image, ImageDraw, ImageFont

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


def _encoded(image: Image.Image) -> bytes:
    file = BytesIO()
    image.save(file, "PNG")
    return file.getvalue()
