"""Methods that spare the vision tower the patches which repeat others."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from visual_depth.errors import InputError
from visual_depth.methods.method import Method, TowerStep, check_count, check_share
from visual_depth.methods.patches import Patches, SeenInTower

if TYPE_CHECKING:
    from torch import Tensor


# PixelPrune (arXiv 2604.00886). Its authors run it on Qwen3-VL alone, and have no `merge`.
@dataclass(frozen=True)
class PixelPrune(Method):
    """An image token's pixels enter neither tower nor decoder if they repeat a neighbour's, within `tolerance` of 1.

    With `merge`, single patches are compared, and those that repeat pass the tower as one. The decoder gets them all.
    """

    tolerance: float = 0.0
    merge: bool = False

    def __post_init__(self) -> None:
        check_share(self, self.tolerance, "tolerance")
        if not isinstance(self.merge, bool):
            raise InputError(f"{self}: `merge` is true or false")

    @classmethod
    def settings(cls, layers: int) -> list[Method]:
        return [cls(tolerance, merge) for merge in (False, True) for tolerance in (0.0, 0.05)]

    def tower_steps(self) -> list[TowerStep]:
        return [(MergeRepeats if self.merge else DropRepeats)(0, self.tolerance)]


@dataclass(frozen=True)
class DropRepeats(TowerStep):
    tolerance: float

    trusted = True

    def __call__(self, patches: Patches, seen: SeenInTower) -> Patches:
        import torch

        sources = _sources(patches, seen.pixels(), seen.block, self.tolerance)
        return patches.keep(sources == torch.arange(len(patches)), sources)


@dataclass(frozen=True)
class MergeRepeats(DropRepeats):
    drops = False

    def __call__(self, patches: Patches, seen: SeenInTower) -> Patches:
        return patches.merge(_sources(patches, seen.pixels(), 1, self.tolerance, within_windows=True))


def _sources(patches: Patches, pixels: Tensor, block: int, tolerance: float, within_windows: bool = False) -> Tensor:
    """Returns the row that each row repeats, or itself. Blocks that an earlier step has broken up repeat nothing."""
    import torch

    sources, placed = torch.arange(len(patches)), (~patches.is_class).nonzero()[:, 0]
    cells = patches.cell[placed]
    height, width = (cells.amax(0) // block + 1).tolist()
    rows = torch.full((height * block, width * block), -1).index_put_(tuple(cells.T), placed)
    rows = rows.view(height, block, width, block).transpose(1, 2).reshape(height * width, -1)
    groups = patches.window[rows[:, 0]] if within_windows else torch.zeros(len(rows), dtype=torch.long)
    groups = groups.where((rows >= 0).all(1), -1 - torch.arange(len(rows)))
    predicted = _predicted(pixels.cpu()[rows].flatten(1).numpy(), groups.tolist(), width, 255 * tolerance)
    sources[rows[groups >= 0]] = rows[predicted][groups >= 0]
    return sources


def _predicted(blocks: Any, groups: list[int], width: int, tolerance: float) -> list[int]:
    """Returns each block, row by row, or the kept one that stands for it. Blocks of different groups never match."""
    import numpy as np

    numbers: dict[bytes, int] = {}
    contents = [numbers.setdefault(block.tobytes(), len(numbers)) for block in blocks]

    def match(one: int, other: int) -> bool:
        if groups[one] != groups[other] or contents[one] == contents[other] or tolerance < 1:
            return (groups[one], contents[one]) == (groups[other], contents[other])
        return bool(np.abs(blocks[one].astype(np.int16) - blocks[other]).max() <= tolerance + 1e-6)

    stands = [0]
    for at in range(1, len(blocks)):
        if at < width or not at % width:
            guess = stands[at - 1 if at < width else at - width]
        else:
            left, above, corner = stands[at - 1], stands[at - width], stands[at - width - 1]
            guess = above if match(corner, left) and not match(corner, above) else left
        stands.append(guess if match(at, guess) else at)
    return stands


# ToMe (arXiv 2210.09461), and with a threshold DyMU's tower (arXiv 2504.17040).
#
# The grid is restored before the projector, so only the tower saves. DyMU calibrates a threshold for each layer.
@dataclass(frozen=True)
class ToMe(Method):
    """From the tower's `layer` on, each layer merges the patches whose keys are most alike.

    Either a `share` of them leaves the last layer, or all merge whose cosine exceeds a `threshold`.
    """

    share: float | None = None
    threshold: float | None = None
    layer: int = 1

    def __post_init__(self) -> None:
        if (self.share is None) == (self.threshold is None):
            raise InputError(f"{self}: takes either a `share` or a `threshold`")
        check_share(self, *((self.threshold, "threshold") if self.share is None else (self.share, "share")))
        check_count(self, "layer", self.layer, 1)

    @classmethod
    def settings(cls, layers: int) -> list[Method]:
        return [cls(0.5), cls(0.25), cls(threshold=0.95), cls(threshold=0.9)]

    @property
    def label(self) -> str:
        return super().label.replace("(None, ", "(")

    def tower_steps(self) -> list[TowerStep]:
        return [MergeAlike(self.layer, self.share, self.threshold)]


@dataclass(frozen=True)
class MergeAlike(TowerStep):
    """A step of bipartite matching: each even row may join the odd row of its window with the nearest key."""

    share: float | None
    threshold: float | None

    trusted, repeats, drops = True, True, False

    def __call__(self, patches: Patches, seen: SeenInTower) -> Patches:
        import torch

        has_class = bool(patches.is_class[0])
        count = (len(patches) - has_class) // 2
        if self.share is not None:
            done = (seen.after - self.after + 1) / (seen.layers - self.after + 1)
            left = round((int(patches.size.sum()) - has_class) * (1 - (1 - self.share) * done))
            count = min(count, len(patches) - has_class - left)
        if count <= 0 or self.threshold == 1:
            return patches
        keys, windows = torch.nn.functional.normalize(seen.keys()), patches.window
        likeness = keys[::2] @ keys[1::2].T
        if windows[0] != windows[-1]:
            likeness.masked_fill_((windows[::2, None] != windows[1::2]).to(keys.device), -torch.inf)
        best, partners = (each.cpu() for each in likeness.max(1))
        best = best.masked_fill(patches.is_class[::2], -torch.inf)
        count = min(count, int((best > (-2 if self.threshold is None else self.threshold)).sum()))
        if not count:
            return patches
        joining, unmerged = best.argsort(descending=True, stable=True).tensor_split([count])
        into = torch.arange(len(patches))
        into[2 * joining] = 2 * partners[joining] + 1
        order = torch.cat([2 * (unmerged.sort().values if has_class else unmerged), into[1::2]])
        return patches.merge(into).rows(((into == torch.arange(len(into))).cumsum(0) - 1)[order])
