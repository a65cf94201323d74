"""Stock vision towers, split so that patches can leave between the attention and the MLP of a layer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor


class Tile(NamedTuple):
    """An image or a part of one, whose patches attend only to each other. Each field has a row for each patch."""

    cell: Tensor
    """Each patch's row and column, or -1 for a class token."""
    window: Tensor
    pixels: Tensor
    """The pixels as the processor normalised them: [patches, channels, values]. A class token has no row."""


@dataclass(frozen=True)
class Tower:
    """CLIP's and SigLIP's tower, which takes a batch of equal tiles, and adds positions before the first layer."""

    module: Any
    layers: Sequence[Any]
    block: int
    """The number of patches that make one side of an image token."""
    tapped: Sequence[int] = ()
    """The states that the model reads besides the last. State 0 precedes the layers."""

    # Of a layer's attention, and of the norms before and after it.
    names = ("self_attn", "layer_norm1", "layer_norm2")

    @property
    def is_known(self) -> bool:
        return all(hasattr(self.layers[0], name) for name in (*self.names, "mlp"))

    def attention(self, layer: int) -> Any:
        return getattr(self.layers[layer], self.names[0])

    def device(self, layer: int) -> Any:
        """Returns the device of a layer's weights. A tower may span several GPUs."""
        return next(self.layers[layer].parameters()).device

    def norm(self, layer: int, half: int, states: Tensor) -> Tensor:
        return getattr(self.layers[layer], self.names[1 + half])(states)

    def tiles(self, given: Mapping[str, Any], patches: int) -> list[Tile]:
        """Returns the tiles, from the arguments of the tower's call and the number of patches in its first layer."""
        import torch

        if not torch.as_tensor(True if (mask := given.get("patch_attention_mask")) is None else mask).all():
            raise ValueError("the processor padded a tile")
        side = self.module.config.patch_size
        height, width = (side, side) if isinstance(side, int) else side
        pixels = given["pixel_values"].unfold(2, height, height).unfold(3, width, width).permute(0, 2, 3, 1, 4, 5)
        cells = torch.cartesian_prod(torch.arange(pixels.shape[1]), torch.arange(pixels.shape[2]))
        cells = torch.nn.functional.pad(cells, (0, 0, patches // len(pixels) - len(cells), 0), value=-1)
        return [Tile(cells, torch.zeros_like(cells[:, 0]), each.flatten(0, 1).flatten(2)) for each in pixels]

    def has_windows(self, layer: int) -> bool:
        return False

    def attend(self, layer: int, states: Tensor, rotary: Sequence[Tensor]) -> Tensor:
        """Returns what a layer's attention adds to states of [patches, width]."""
        return self.attention(layer)(self.norm(layer, 0, states)[None])[0][0]

    def feed(self, layer: int, states: Tensor) -> Tensor:
        """Returns what a layer's MLP adds to states of [patches, width]."""
        return self.layers[layer].mlp(self.norm(layer, 1, states))

    def unrotated(self, keys: Tensor, rotary: Sequence[Tensor]) -> Tensor:
        return keys


class ScaledTower(Tower):
    """InternVL's tower, InternViT, which scales what each half of a layer adds."""

    names = ("attention", "layernorm_before", "layernorm_after")

    def attend(self, layer: int, states: Tensor, rotary: Sequence[Tensor]) -> Tensor:
        return self.layers[layer].lambda_1 * super().attend(layer, states, rotary)

    def feed(self, layer: int, states: Tensor) -> Tensor:
        return self.layers[layer].lambda_2 * super().feed(layer, states)


class PackedTower(Tower):
    """Qwen's tower, which takes images of any size end to end, with rotary positions.

    Qwen2.5-VL's holds them window by window.
    """

    names = ("attn", "norm1", "norm2")

    def tiles(self, given: Mapping[str, Any], patches: int) -> list[Tile]:
        import torch
        from transformers.vision_utils import get_vision_position_ids, get_vision_window_index

        tower, grids = self.module, given["grid_thw"].cpu()
        cells, windows = get_vision_position_ids(grids, self.block), torch.zeros(patches, dtype=torch.long)
        pixels = given["hidden_states"].unflatten(1, (tower.config.in_channels, -1))
        if hasattr(tower, "window_size"):
            tokens, ends = get_vision_window_index(grids, self.block, tower.window_size, tower.patch_size)
            order = torch.arange(patches).view(len(tokens), -1)[tokens].flatten()
            cells, pixels, windows = cells[order], pixels[order], torch.repeat_interleave(ends.diff().long())
        sizes = grids[:, 1:].prod(1).repeat_interleave(grids[:, 0]).tolist()
        return list(map(Tile, *(field.split(sizes) for field in (cells, windows, pixels))))

    def has_windows(self, layer: int) -> bool:
        return layer not in getattr(self.module, "fullatt_block_indexes", [layer])

    def attend(self, layer: int, states: Tensor, rotary: Sequence[Tensor]) -> Tensor:
        import torch

        return self.attention(layer)(self.norm(layer, 0, states), torch.tensor([0, len(states)]), tuple(rotary))

    def unrotated(self, keys: Tensor, rotary: Sequence[Tensor]) -> Tensor:
        return _unrotated(keys, *rotary)


class SandwichTower(Tower):
    """Gemma 4's tower, for one image of any size, with a norm on both sides of each half and a rotation per axis."""

    names = ("self_attn", "input_layernorm", "pre_feedforward_layernorm")

    def tiles(self, given: Mapping[str, Any], patches: int) -> list[Tile]:
        (places,), (pixels,) = given["pixel_position_ids"].cpu(), given["pixel_values"]
        return [Tile(places.flip(1), places.new_zeros(patches), pixels.unflatten(1, (-1, 3)).mT)]

    def attend(self, layer: int, states: Tensor, rotary: Sequence[Tensor]) -> Tensor:
        # It reads only the number of axes from the positions.
        given = {"position_embeddings": [part[None] for part in rotary], "position_ids": states.new_empty(2)}
        attended = self.attention(layer)(self.norm(layer, 0, states)[None], **given)[0][0]
        return self.layers[layer].post_attention_layernorm(attended)

    def feed(self, layer: int, states: Tensor) -> Tensor:
        return self.layers[layer].post_feedforward_layernorm(super().feed(layer, states))

    def unrotated(self, keys: Tensor, rotary: Sequence[Tensor]) -> Tensor:
        import torch

        return torch.cat(
            [_unrotated(*axis) for axis in zip(*(each.chunk(2, -1) for each in (keys, *rotary)), strict=True)], -1
        )


def _unrotated(keys: Tensor, cosine: Tensor, sine: Tensor) -> Tensor:
    import torch

    first, second = keys.chunk(2, -1)
    return keys * cosine - torch.cat([-second, first], -1) * sine
