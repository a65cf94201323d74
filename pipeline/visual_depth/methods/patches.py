"""One tile inside the vision tower: its patches, and what a tower step may ask about them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from torch import Tensor

BY_ROW = ("states", "size", "cell", "window", "order")


@dataclass(frozen=True, eq=False)
class Patches:
    """A tile or an image inside the vision tower. These fields have a row for each patch that is still present.

    `states` holds the hidden states, on the model's device. `size` is how many patches were merged into a row, and
    attention weighs it by that. `cell` is its row and column on the tile, or -1 for a class token. `window` tells
    apart the windows of a tower that has some.
    """

    states: Tensor
    size: Tensor
    cell: Tensor
    window: Tensor
    order: Tensor
    """Each row's index in the whole tile, which gives its rotary position."""
    owner: Tensor
    """For each patch of the whole tile, the row whose state it gets when the grid is restored."""
    dropped: Tensor
    """For each patch of the whole tile, whether a step has dropped it."""

    def __len__(self) -> int:
        return self.order.shape[0]

    @property
    def is_class(self) -> Tensor:
        """Whether each row is a class token."""
        return self.cell[:, 0] < 0

    def replace(self, **fields: Any) -> Patches:
        """Returns the patches with other values in some fields, as in `replace(states=...)`."""
        return replace(self, **fields)

    def keep(self, mask: Tensor, stand_ins: Tensor | None = None) -> Patches:
        """Returns only the rows where the boolean `mask` is true, and any class token.

        An image token whose patches have all been dropped does not enter the decoder. In any other token, dropped row
        `i` gets the last state of row `stand_ins[i]`, which by default is the nearest that stays.
        """
        import torch

        if mask.dtype != torch.bool or mask.shape != self.order.shape:
            raise ValueError(
                f"keep takes a boolean for each of {len(self)} patches, not {mask.dtype} {list(mask.shape)}"
            )
        mask = mask.cpu() | self.is_class
        if mask.all():
            return self
        if not (staying := mask & ~self.is_class).any():
            raise ValueError("at least one patch of a tile must stay")
        if stand_ins is None:
            from scipy.spatial import KDTree

            stand_ins = staying.nonzero()[KDTree(self.cell[staying]).query(self.cell)[1], 0]
        into = torch.where(mask, torch.arange(len(self)), stand_ins.cpu())
        if not mask[into].all():
            raise ValueError("a stand-in is itself dropped")
        return self.rows(mask.nonzero()[:, 0], into).replace(dropped=self.dropped | ~mask[self.owner])

    def merge(self, into: Tensor) -> Patches:
        """Returns the patches after row `i` has joined row `into[i]`, which must join itself and holds the group's
        place.

        The group's state is its members' mean, weighted by their sizes. They all get it back after the last layer.
        """
        import torch

        if into.dtype != torch.long or into.shape != self.order.shape or into.min() < 0 or into.max() >= len(self):
            raise ValueError(f"merge takes a row from 0 to {len(self) - 1} for each of {len(self)} patches")
        into = into.cpu()
        if not torch.equal(into[into], into):
            raise ValueError("merge was told to join a row that itself joins another")
        if (stays := into == torch.arange(len(self))).all():
            return self
        kept, group = self.rows(stays.nonzero()[:, 0], into), (stays.cumsum(0) - 1)[into[~stays]]
        size = kept.size.index_add(0, group, self.size[~stays])
        # Each leaving row pulls its group's mean towards itself, so the other rows need not be touched.
        weights, device = (self.size[~stays] / size[group])[:, None], self.states.device
        pulls = (self.states[~stays].float() - kept.states[group].float()) * weights.to(device)
        moved, among = group.unique(return_inverse=True)
        means = kept.states[moved].float().index_put_((among.to(device),), pulls, accumulate=True)
        kept.states[moved] = means.to(self.states.dtype)
        return kept.replace(size=size)

    def rows(self, rows: Tensor, into: Tensor | None = None) -> Patches:
        """Returns these rows, in this order. Row `into[i]` inherits the patches that row `i` owned."""
        import torch

        places = torch.full_like(self.order, -1).index_put_((rows,), torch.arange(len(rows)))
        owner = places[self.owner if into is None else into[self.owner]]
        return self.replace(**{name: getattr(self, name)[rows] for name in BY_ROW}, owner=owner)


class SeenInTower(Protocol):
    """What a tower step may look at besides the patches. Each answer has a row for each patch that is present."""

    @property
    def after(self) -> int:
        """The number of the tower's layers that have attended."""

    @property
    def layers(self) -> int:
        """The number of the tower's layers."""

    @property
    def block(self) -> int:
        """The number of patches that make one side of an image token."""

    def pixels(self) -> Tensor:
        """Returns each patch's own pixels, as bytes from 0 to 255: [patches, values]. A class token has zeros."""

    def keys(self) -> Tensor:
        """Returns the keys of the attention just run, unrotated and averaged over heads: [patches, head width]."""
