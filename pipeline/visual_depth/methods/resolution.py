"""Lower resolution, the baseline of VTC-Bench (github.com/Chenfei-Liao/VTC-Bench).

It alone lowers the work of the vision tower. That study shrinks the file, which a processor may enlarge again.
We shrink the size at which the processor would have shown the image, in whole tiles or patches.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from visual_depth.families.family import Family, Pictures
from visual_depth.methods.method import ImageStep, Method
from visual_depth.methods.parameters import check_scale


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
