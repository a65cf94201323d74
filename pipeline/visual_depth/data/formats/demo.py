"""Data that needs no download: the free photos in scikit-image's wheel, and drawings with known answers."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from importlib.util import find_spec
from itertools import chain, islice
from pathlib import Path
from random import Random
from typing import TypeVar

from visual_depth.config.entries import Dataset
from visual_depth.data.drawings import COLOURS, SHAPES, Chart, Scene
from visual_depth.data.records import Record
from visual_depth.errors import InputError
from visual_depth.names import Split, Task

Drawing = TypeVar("Drawing", Scene, Chart)

DEFAULT_SIZE = 8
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
    return list(islice(stream(seed, split), size))


def _drawings(make: Callable[[Random], Drawing], seed: int, split: Split) -> Iterator[tuple[str, Drawing]]:
    """The splits take turns at one stream of distinct drawings, so they share none."""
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
