"""The interface between the engine and a family of models."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate, pairwise
from math import isqrt
from typing import TYPE_CHECKING, Any, NamedTuple

from visual_depth.families.towers import Tower

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor


# Images, and options for the processor.
Shrunk = tuple[Sequence["Image"], dict[str, Any]]


class Features(NamedTuple):
    """What the vision tower gives for a prompt's image tokens, each [image tokens, width]."""

    main: Tensor
    late: Sequence[Tensor] = ()
    """Features that are added to the image tokens after the first decoder layer, the second, and so on."""


class Pictures(NamedTuple):
    """The images and the options that the processor is about to be given."""

    images: Sequence[Image]
    options: Mapping[str, Any]
    attributes: Mapping[str, Any] = {}
    """Attributes to set on the processor itself, since its call cannot set them."""

    def option(self, name: str, processor: Any) -> Any:
        """Returns the value of an option: the one that is given here, or else the processor's own."""
        return self.options.get(name, getattr(processor.image_processor, name))

    def with_options(self, **options: Any) -> Pictures:
        return self._replace(options={**self.options, **options})


class Family:
    """What the engine must know of a family of models.

    The defaults fit a model that puts image features in place of placeholder tokens, and counts positions.
    """

    model_types: tuple[str, ...] = ()
    # The `model_type` of each decoder that it may have. Others could differ in ways that the engine does not know.
    decoders: tuple[str, ...] = ("llama", "mistral", "qwen2", "qwen3")
    decoder_attribute = "language_model"
    # The processor's outputs that `get_image_features` takes.
    vision_inputs: tuple[str, ...] = ("pixel_values",)
    # Whether an image token also sees the later tokens of its own image.
    images_attend_both_ways = False
    # Whether the processor pads an image with patches, which `image_features` must remove before any tower step.
    pads_patches = False
    # A family that defines `shrunk`, `shrinker`, `tower_attention` or `tower` sets the reason for its absence to None.
    why_fixed_resolution: str | None = "its processor scales every image to one size"
    why_no_tower_attention: str | None = "its family does not say where to read the vision tower's attention"
    why_no_tower_steps: str | None = "its family does not say how to take the vision tower apart"
    # These are set for a model that the engine cannot run. Stock `generate` or a server answers for it.
    why_no_decoder_steps: str | None = None
    why_no_token_steps: str | None = None
    is_served = False

    def decoder(self, model: Any) -> Any:
        return getattr(model.model, self.decoder_attribute)

    def image_features(self, model: Any, pixels: Mapping[str, Tensor]) -> Features:
        """Runs the vision tower and the projector on the processor's `vision_inputs`."""
        return Features(one_matrix(model.model.get_image_features(**pixels, return_dict=True).pooler_output))

    def cells(self, model: Any, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        """Returns where the tokens of each image or tile lie, in the prompt's order. By default all are equal squares.

        Each is [tokens, row and column], from 0 to 1, and NaN for a token with no place.
        """
        tokens = int((inputs["input_ids"] == model.config.image_token_id).sum())
        tiles = inputs["pixel_values"].shape[:-3].numel()
        return [square(tokens // tiles)] * tiles

    def shrunk(self, pictures: Pictures, processor: Any, scale: float) -> Pictures:
        """Changes the pictures so that the tower sees each side of an image at about `scale` of its usual length."""
        if not (shrinker := self.shrinker(pictures, processor, scale)):
            raise NotImplementedError(self.why_fixed_resolution)
        images, options = shrinker(pictures.images)
        return pictures._replace(images=images).with_options(**options)

    def shrinker(self, pictures: Pictures, processor: Any, scale: float) -> partial[Shrunk] | None:
        """Returns the function behind `shrunk`, if that depends on the images.

        An export prints it, so it stands alone.
        """
        return None

    def tower_attention(self, model: Any) -> Any:
        """Returns the attention module of the last layer of the tower whose output is used."""
        raise NotImplementedError(self.why_no_tower_attention)

    def tower(self, model: Any) -> Tower:
        raise NotImplementedError(self.why_no_tower_steps)

    def by_prompt(self, model: Any, pixels: Mapping[str, Tensor], tokens: Sequence[int]) -> list[dict[str, Tensor]]:
        """Splits a batch's `vision_inputs` as each prompt would have them alone, given its number of image tokens."""
        tiles = pixels["pixel_values"]
        return [{"pixel_values": own} for own in tiles.split([each * len(tiles) // sum(tokens) for each in tokens])]

    def has_class_token(self, model: Any) -> bool:
        return model.config.vision_config.model_type in ("clip_vision_model", "internvl_vision")

    def per_token(self, model: Any, pixels: Mapping[str, Tensor], tiles: Sequence[Tensor], tokens: int) -> Tensor:
        """Turns each tile's [patches, values] into the means over each image token's patches: [`tokens`, values]."""
        return one_matrix([pooled(tile, tokens // len(tiles)) for tile in tiles])

    def positions(self, model: Any, inputs: Mapping[str, Tensor]) -> Tensor:
        """Returns each prompt token's position: [tokens, axes]."""
        token_ids = inputs["input_ids"][0]
        return token_ids.new_tensor(range(len(token_ids)))[:, None]

    def rotary(self, decoder: Any, layer: int, hidden: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the rotary embedding of `positions`, which are [rows, tokens, axes].

        It may depend on `layer` only through the layer's type.
        """
        return decoder.rotary_emb(hidden, positions[..., 0])


class Unknown(Family):
    """Any other model that transformers can load. If only its decoder is strange, the `known` family shrinks images."""

    why_no_decoder_steps = why_no_token_steps = why_no_tower_steps = "its family is unknown, so it runs only as a whole"

    def __init__(self, known: Family | None = None) -> None:
        self._known = known or Family()
        self.why_fixed_resolution = known.why_fixed_resolution if known else "its knob is unknown; use Downscale"

    def shrunk(self, pictures: Pictures, processor: Any, scale: float) -> Pictures:
        return self._known.shrunk(pictures, processor, scale)

    def shrinker(self, pictures: Pictures, processor: Any, scale: float) -> partial[Shrunk] | None:
        return self._known.shrinker(pictures, processor, scale)


class OnServer(Family):
    why_no_decoder_steps = why_no_token_steps = why_no_tower_steps = "a server does not show its model's insides"
    why_fixed_resolution = "a server's processor is out of reach; use Downscale, Options or Served"
    is_served = True


def one_matrix(features: Sequence[Tensor]) -> Tensor:
    """Joins the features of each image or tile, in the prompt's order, as [image tokens, width]."""
    import torch

    # Some releases of transformers join the images' features themselves.
    return torch.cat([part.flatten(end_dim=-2) for part in ([features] if torch.is_tensor(features) else features)])


def feature_states(model: Any, layers: Sequence[Any]) -> list[int]:
    """Returns the tower's states that the config's `vision_feature_layer` names. State 0 precedes its `layers`."""
    named = model.config.vision_feature_layer
    return [state % (len(layers) + 1) for state in ([named] if isinstance(named, int) else named)]


def feature_layer(model: Any, layers: Sequence[Any]) -> Any:
    return layers[max(feature_states(model, layers)) - 1]


def images_by_prompt(of_images: Sequence[int], of_prompts: Sequence[int]) -> list[int]:
    """Returns how many images each prompt of a batch has, from the numbers of tokens of both."""
    ends = [0, *accumulate(of_images)]
    return [ends.index(last) - ends.index(first) for first, last in pairwise([0, *accumulate(of_prompts)])]


def grid(rows: int, columns: int, separated: bool = False) -> Tensor:
    """Returns the centres of a grid's cells, row by row. If it is `separated`, one more token ends each row."""
    import torch

    centres = torch.cartesian_prod((torch.arange(rows) + 0.5) / rows, (torch.arange(columns) + 0.5) / columns)
    padded = torch.nn.functional.pad(centres.view(rows, columns, 2), (0, 0, 0, int(separated)), value=torch.nan)
    return padded.flatten(0, 1)


def square(tokens: int, after: int = 0) -> Tensor:
    """Returns the cells of one tile and `after` separators.

    Tokens beyond a square come first, as a class token does.
    """
    import torch

    side = isqrt(tokens)
    return torch.nn.functional.pad(grid(side, side), (0, 0, tokens - side**2, after), value=torch.nan)


def pooled(patches: Tensor, tokens: int) -> Tensor:
    """Averages a square tile's [patches, values] down to as many rows as `square(tokens)` has."""
    import torch

    side, fewer = isqrt(len(patches)), isqrt(tokens)
    means = torch.nn.functional.adaptive_avg_pool2d(patches[-(side**2) :].T.unflatten(1, (side, side)), fewer)
    return torch.cat([patches[: tokens - fewer**2], means.flatten(1).T])
