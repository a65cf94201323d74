"""The plain ways to spend less, which any cleverer method must beat."""

from __future__ import annotations

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from visual_depth.families.family import Family, Pictures, Shrunk
from visual_depth.methods.method import ImageStep, Method, ShareMethod, Step, check_count, check_scale
from visual_depth.methods.steps import KeepTop
from visual_depth.methods.tokens import Seen, Tokens

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor


@dataclass(frozen=True)
class KeepRandom(ShareMethod):
    """A random share of the image tokens enters the decoder. The draw follows from `seed` and the pixels."""

    seed: int = 0

    def steps(self, layers: int) -> list[Step]:
        return [KeepTop(0, self.share, RandomRank(self.seed))]


@dataclass(frozen=True)
class RandomRank:
    seed: int
    by_image: bool = True
    """Whether the images are part of the seed. If they are not, each sample must bring a seed of its own."""

    def __call__(self, tokens: Tokens, seen: Seen) -> Tensor:
        rows, scores = tokens.is_image.nonzero()[:, 0].tolist(), tokens.order.new_zeros(len(tokens))
        shuffler = random.Random(f"{self.seed}/{seen.pixels}" if self.by_image else self.seed)
        scores[shuffler.sample(rows, len(rows))] = scores.new_tensor(range(len(rows), 0, -1))
        return scores


# Lower resolution, the baseline of VTC-Bench (github.com/Chenfei-Liao/VTC-Bench).
#
# That study shrinks the file, which a processor may enlarge again.
# We shrink the size at which the processor would have shown the image, in whole tiles or patches.
@dataclass(frozen=True)
class Resolution(Method):
    """The tower sees each side of an image at about `scale` of its usual length."""

    scale: float

    def __post_init__(self) -> None:
        check_scale(self, self.scale)

    @classmethod
    def settings(cls, layers: int) -> list[Method]:
        return [cls(scale) for scale in (0.75, 0.5, 0.25, 0.125)]

    def unsuited(self, family: Family) -> str | None:
        return family.why_fixed_resolution

    def image_steps(self) -> list[ImageStep]:
        return [] if self.scale == 1 else [Shrink(self.scale)]


@dataclass(frozen=True)
class Shrink:
    scale: float

    def __call__(self, pictures: Pictures, family: Family, processor: Any) -> Pictures:
        return family.shrunk(pictures, processor, self.scale)

    def scale_of(self, longest: float, info: Mapping[Any, Any]) -> float:
        return self.scale


@dataclass(frozen=True)
class Downscale(Method):
    """Each image is shrunk to this `longest_edge`, in pixels, before the model gets it. None is enlarged."""

    longest_edge: int

    def __post_init__(self) -> None:
        check_count(self, "longest_edge", self.longest_edge, 1)

    @classmethod
    def settings(cls, layers: int) -> list[Method]:
        return [cls(edge) for edge in (1536, 1024, 768, 512, 384, 256)]

    def image_steps(self) -> list[ImageStep]:
        return [FitInto(self.longest_edge)]


@dataclass(frozen=True)
class FitInto:
    longest_edge: int

    def __call__(self, pictures: Pictures, family: Family, processor: Any) -> Pictures:
        return pictures._replace(images=downscaled(pictures.images, self.longest_edge)[0])

    def scale_of(self, longest: float, info: Mapping[Any, Any]) -> float:
        return min(1, self.longest_edge / longest)


def downscaled(images: Sequence[Image], longest_edge: int) -> Shrunk:
    """Shrinks each image so that its longer side is at most `longest_edge`, and keeps its proportions."""
    resized = []
    for image in images:
        scale = min(1, longest_edge / max(image.size))
        resized.append(image.resize((max(1, round(image.width * scale)), max(1, round(image.height * scale)))))
    return resized, {}


@dataclass(frozen=True)
class Dpi(Method):
    """Each page of a PDF is shrunk to this `dpi`, and so is any other image whose file states a higher one."""

    dpi: int

    def __post_init__(self) -> None:
        check_count(self, "dpi", self.dpi, 1)

    @classmethod
    def settings(cls, layers: int) -> list[Method]:
        return [cls(dpi) for dpi in (120, 96, 72, 48)]

    def image_steps(self) -> list[ImageStep]:
        return [ToDpi(self.dpi)]


@dataclass(frozen=True)
class ToDpi:
    dpi: int

    def __call__(self, pictures: Pictures, family: Family, processor: Any) -> Pictures:
        return pictures._replace(images=at_dpi(pictures.images, self.dpi)[0])

    def scale_of(self, longest: float, info: Mapping[Any, Any]) -> float:
        return self.dpi / max(self.dpi, round(info.get("dpi", [0])[0]))


def at_dpi(images: Sequence[Image], dpi: int) -> Shrunk:
    """Shrinks each image that states a higher resolution to `dpi`."""
    resized = []
    for image in images:
        scale = dpi / max(dpi, round(image.info.get("dpi", [0])[0]))
        resized.append(image.resize((max(1, round(image.width * scale)), max(1, round(image.height * scale)))))
    return resized, {}


def shrinking_of(method: Method) -> list[tuple[Callable[[Sequence[Image], int], Shrunk], int]]:
    """Returns the functions with which a setting shrinks the images themselves, in order, each with its limit."""
    steps = (step for step in method.image_steps() if isinstance(step, FitInto | ToDpi))
    return [(downscaled, step.longest_edge) if isinstance(step, FitInto) else (at_dpi, step.dpi) for step in steps]


def scale_under(method: Method, size: Sequence[int], info: Mapping[Any, Any]) -> float:
    """Returns the scale at which a setting shows the model an image of this size and with this `info` of Pillow's."""
    scale = 1.0
    for step in method.image_steps():
        scale *= step.scale_of(scale * max(size), info) if isinstance(step, Shrink | FitInto | ToDpi) else 1
    return scale


# Average pooling on the grid, a baseline of VLMUniPruneBench (github.com/TianfanPeng/VLMUniPruneBench).
#
# That pools each tile to a fixed count, in windows that may overlap. We pool to a share of each side, since grids
# differ, and a token joins the one window that holds its centre.
@dataclass(frozen=True)
class Pool(Method):
    """Before the decoder, each side of each tile's grid is averaged down to `scale` of its length."""

    scale: float

    def __post_init__(self) -> None:
        check_scale(self, self.scale)

    @classmethod
    def settings(cls, layers: int) -> list[Method]:
        return [cls(scale) for scale in (0.875, 0.75, 0.5, 0.25)]

    def steps(self, layers: int) -> list[Step]:
        return [PoolGrid(0, self.scale)]


@dataclass(frozen=True)
class PoolGrid(Step):
    """A step that puts each window's mean in the place of the token nearest to its centre. Separators stay."""

    scale: float

    def __call__(self, tokens: Tokens, seen: Seen) -> Tokens:
        import torch

        into = torch.arange(len(tokens))
        for tile, rows in tokens.rows_by_tile().items():
            sides = torch.tensor(seen.grid(tile))
            pooled = (sides * self.scale + 0.5).long().clamp(min=1)
            # In whole numbers, so that a centre on a window's edge falls the same way on every machine.
            centres = (2 * sides * tokens.cell[rows]).round().long() * pooled
            windows, offsets = centres // (2 * sides), (centres % (2 * sides) - sides).abs().sum(1)
            _, window = (windows[:, 0] * pooled[1] + windows[:, 1]).unique(return_inverse=True)
            ranks = offsets * len(tokens) + rows
            nearest = ranks.scatter_reduce(0, window, ranks, "amin", include_self=False)
            into[rows] = nearest[window] % len(tokens)
        return tokens.merge(into)
