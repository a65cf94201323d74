"""Defines the label and the style of everything that figures show."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from typing import Any

from matplotlib.artist import Artist
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

# Okabe and Ito's colours, and Petroff's ten: both stay apart under colour blindness.
BLUE, SKY, GREEN, ORANGE, RED, PURPLE = "#0072b2", "#56b4e9", "#009e73", "#e69f00", "#d55e00", "#cc79a7"
INK, MUTED, GREY, PALE = "#222222", "#555555", "#777777", "#f1f1f1"
MODEL_COLOURS = ["#3f90da", "#ffa90e", "#bd1f01", "#94a4a2", "#832db6"]
MODEL_COLOURS += ["#a96b59", "#e76300", "#b9ac70", "#717581", "#92dadd"]


@dataclass(frozen=True)
class Look:
    label: str
    colour: str = INK
    line: str = "-"
    marker: str = ""
    minor: bool = False
    """Whether the series is drawn faintly and without its controls, so as not to hide its neighbours."""
    filled: bool = False

    @property
    def width(self) -> float:
        return 0.9 if self.minor else 1.6

    def handle(self) -> Artist:
        if self.filled:
            return Patch(color=self.colour)
        mark: dict[str, Any] = {"ms": 9} if self.marker == "*" else {"mfc": "white", "ms": 4.5}
        return Line2D([], [], color=self.colour, ls=self.line, lw=self.width, marker=self.marker, **mark)


def model_looks(models: list[str]) -> dict[str, Look]:
    styles = zip(models, cycle(MODEL_COLOURS), cycle(("-", "--", "-.")))
    return {model: Look(model, colour, line) for model, colour, line in styles}


METRICS = {
    "semantic_similarity": Look("Semantic similarity", BLUE),
    "bleu": Look("BLEU", INK, minor=True),
    "rouge1": Look("ROUGE-1", SKY, minor=True),
    "rouge2": Look("ROUGE-2", SKY, ":", minor=True),
    "rougeL": Look("ROUGE-L", SKY, "--", minor=True),
    "exact_match": Look("Exact match", RED),
    "answer_match": Look("Answer match", RED, ":", minor=True),
    "relaxed_accuracy": Look("Relaxed accuracy", ORANGE, "--"),
    "benchmark_score": Look("Benchmark score", RED),
    "choice_match": Look("Choice match", GREEN),
    "index_answer_match": Look("Index and answer match", PURPLE, "--"),
}
# The further ones are drawn only where a study is decided by them.
METRIC_LABELS = {name: look.label for name, look in METRICS.items()} | {
    "anls": "ANLS",
    "vqa_accuracy": "VQA accuracy",
    "yes_no_accuracy": "Yes-or-no accuracy",
    "json_fields": "JSON fields",
    "edit_similarity": "Edit similarity",
    "box_iou": "Box IoU",
}


def label_of(metric: str) -> str:
    return METRIC_LABELS.get(metric, metric)


def metric_looks(metrics: Sequence[str]) -> dict[str, Look]:
    """Returns a look for each metric. If all would be drawn faintly, none is."""
    spare = zip(cycle((PURPLE, GREEN, ORANGE, RED)), cycle(("-", "-.", ":")))
    looks = {name: METRICS.get(name) or Look(label_of(name), *next(spare)) for name in metrics}
    is_faint = all(look.minor for look in looks.values())
    return {name: replace(look, minor=False) if is_faint else look for name, look in looks.items()}


MODALITIES = {
    "image": Look("Image tokens", BLUE),
    "text": Look("Text tokens", RED),
    "text_without_sink": Look("Text without the sink", ORANGE, "--"),
}
ADAPTED = {True: Look("With the adapter", RED), False: Look("Without the adapter", BLUE, "--")}
AGAINST = {"base": "Against base", "truth": "Against the truth"}

# Levels that a curve is read against. Each takes the colour of the curve that it belongs to.
LEVELS = {
    "no_image": Look("No image", GREY, "", "v"),
    "wrong_image": Look("Wrong image", GREY, "", "s"),
    "style_only": Look("Cut 0: style alone", GREY, "", "v"),
    "noise_floor": Look("Noise floor", GREY, "", "D"),
    "base": Look("Base (unmodified)", GREY, "", "o"),
}
CHANCE = Look("Chance", INK, ":", minor=True)
SETTLED = Look("Stabilisation layer", INK, "", "o")
