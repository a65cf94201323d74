"""Turning a turn's inputs into the tokens that the decoder reads, with its images' pass through the vision tower."""

import hashlib
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from visual_depth.backends.engine.decoder import Decoder
from visual_depth.backends.engine.tower import SharedStates, TowerLoop
from visual_depth.backends.engine.vision import TowerPass
from visual_depth.backends.hooks import Hooks, VisionCache, uncached
from visual_depth.errors import InputError
from visual_depth.families.family import Family
from visual_depth.methods.method import STOCK_VIEW, View
from visual_depth.methods.tokens import Tokens

FLOPS_KEY = "-operations"  # Ends the key of a count, which is cached as the features are.
# What the tower has given for a batch's images, by the keys of the vision cache.
TowerOutputs = dict[str, Tensor]
# Token ids, with the key of its features in place of each image token.
Prefix = tuple[int | str, ...]


class TowerAttention(NamedTuple):
    """What the tower attended to, with a row for each token of the prompt, and zeros for text and separators."""

    weights: Tensor
    keys: Tensor
    states: Tensor
    flops: int


@dataclass(frozen=True, eq=False)
class Prompt:
    """The embedded tokens of one turn, ready for the decoder."""

    tokens: Tokens
    prefix: Prefix = ()
    """The tokens before the last, or before unshared images. Prompts have equal states as far as these agree."""
    donor_states: Mapping[int, Tensor] = field(default_factory=dict)
    target_tokens: int = 0
    """The number of tokens that are a reply which follows the prompt in training."""
    vision_flops: int = 0
    tower_attention: TowerAttention | None = None
    pixels: str = ""
    """A digest of the prompt's pixels."""
    unseen: Tensor | None = None
    """For each token, whether all of its patches were dropped in the tower."""

    @cached_property
    def image_tokens(self) -> int:
        return int(self.tokens.is_image.sum())

    @cached_property
    def image_span(self) -> range:
        """The indices from the first image token to the last."""
        places = self.tokens.is_image.nonzero().flatten().tolist()
        return range(places[0], places[-1] + 1) if places else range(0)

    @property
    def text_tokens(self) -> int:
        return len(self.tokens) - self.image_tokens

    @cached_property
    def next_position(self) -> int:
        return int(self.tokens.positions.max()) + 1

    def followed_by(self, reply: Tensor) -> "Prompt":
        """Returns the prompt with a reply's embeddings appended.

        It shares no prefix, since dropout differs by example.
        """
        count, own = torch.arange(len(reply)), self.tokens
        positions = self.next_position + count[:, None].expand(-1, own.positions.shape[1])
        more = _text(reply, positions, own.late.shape[1]).replace(order=len(own) + count)
        return replace(self, tokens=Tokens.joined([own, more]), prefix=(), target_tokens=len(reply))

    def split(self, tokens: Tokens) -> tuple[Tokens, Tokens | None]:
        """Splits tokens into the prompt's own, which are all that a step may see, and those of a training reply."""
        if not self.target_tokens:
            return tokens, None
        return tokens.map(lambda rows: rows[: -self.target_tokens]), tokens.map(
            lambda rows: rows[-self.target_tokens :]
        )


class Encoder:
    """Runs the vision tower through the cache, and puts its features among the text's embeddings."""

    def __init__(
        self, model: Any, processor: Any, family: Family, decoder: Decoder, hooks: Hooks, cache_prefix: str = ""
    ) -> None:
        self._hooks = hooks
        self._cache_prefix = cache_prefix
        self._model = model
        self._processor = processor
        self._family = family
        self._decoder = decoder
        self._known_flops: dict[str, int] = {}

    @torch.inference_mode()
    def __call__(
        self,
        inputs: Mapping[str, Tensor],
        view: View = STOCK_VIEW,
        ran: TowerPass | None = None,
        shared: SharedStates | None = None,
        in_batch: TowerOutputs | None = None,
    ) -> Prompt:
        """Returns the prompt for `inputs` that have had the view's image steps.

        `ran` is what `run_tower` gave for them, and its FLOPs are not counted. Prompts that are made with the same
        `in_batch` share the work on the images that they have in common.
        """
        token_ids = inputs["input_ids"][0]
        is_image = token_ids == self._model.config.image_token_id
        # In some vocabularies the placeholder has no embedding.
        states = self._decoder.embed(token_ids.masked_fill(is_image, 0))
        positions = self._family.positions(self._model, inputs)
        prefix: Prefix = tuple(token_ids[is_image.cumsum(0) == 0][: len(token_ids) - 1].tolist())
        if not is_image.any():
            return Prompt(_text(states, positions, 0), prefix)
        tower, pixels = ran or self._tower(inputs, view, shared), self._digest(inputs)
        cached: VisionCache = self._cached if all(step.trusted for step in view.tower_steps) and not ran else uncached
        if in_batch is not None and cached is not uncached:
            cached, image = partial(_once, in_batch, cached), view.plain.key(pixels)
            placeholder = self._model.config.image_token_id
            prefix = tuple(image if token == placeholder else token for token in token_ids[:-1].tolist())

        def counted(view: View, count: Callable[[], int]) -> int:
            if ran or not self._hooks.counts_flops:
                return 0
            if view.tower_steps:  # What it takes depends on the image.
                return _count(cached, view.key(pixels), count)
            return self._by_layout(view, inputs, count)

        vision_flops = counted(view.plain, tower.features_flops)
        features = cached(view.plain.key(pixels), lambda: tower.features).to(states)
        if features.shape[1] != is_image.sum():
            raise InputError(
                f"the processor made room for {int(is_image.sum()):,} image tokens, and the vision tower gave "
                f"{features.shape[1]:,}: a `processor` option, or the checkpoint's processor, does not suit this model"
            )
        tokens = _text(states, positions, len(features) - 1)
        tokens.states[is_image], tokens.late[is_image] = features[0], features[1:].transpose(0, 1)
        tiles = self._family.cells(self._model, inputs)
        tokens.image[is_image] = torch.repeat_interleave(torch.tensor([len(tile) for tile in tiles]))
        tokens.cell[is_image] = torch.cat(tiles)

        def by_token(key: str, compute: Callable[[], Tensor]) -> Tensor:
            (own,) = cached(key, compute).to(states.device)
            return own.new_zeros(len(tokens), own.shape[1]).index_put_((is_image.to(own.device),), own)

        noted = unseen = None
        if view.records_attention:
            flops, attention = counted(view, tower.attention_flops), by_token(view.key(pixels), lambda: tower.attention)
            in_tower = by_token(view.key(pixels) + "-states", lambda: tower.states)
            noted = TowerAttention(attention[:, 0], attention[:, 1:], in_tower, flops)
        if view.drops:
            unseen = by_token(view.plain.key(pixels) + "-dropped", lambda: tower.dropped)[:, 0].cpu() > 1 - 1e-4
        return Prompt(tokens, prefix, vision_flops=vision_flops, pixels=pixels, tower_attention=noted, unseen=unseen)

    def together(
        self, inputs: Mapping[str, Tensor], views: Collection[View], in_batch: TowerOutputs | None
    ) -> Iterator[tuple[View, Prompt]]:
        """Yields each view's prompt. The views share the tower's layers up to the first in which their steps differ."""
        for int8 in (False, True):  # The two precisions have no state in common.
            alike = [view for view in views if view.int8 == int8]
            steps, shared = {view.tower_steps for view in alike}, None
            if len(steps) > 1:
                shared = SharedStates(steps, len(self._family.tower(self._model).layers))
            for view in sorted(alike, key=lambda view: not view.records_attention):  # A recording pass skips no layer.
                states = shared if shared and shared.forks(view.tower_steps) else None
                yield view, self(inputs, view, shared=states, in_batch=in_batch)

    def _cached(self, key: str, compute: Callable[[], Tensor]) -> Tensor:
        return self._hooks.vision_cache(self._cache_prefix + key, compute)

    def run_tower(self, inputs: Mapping[str, Tensor], view: View = STOCK_VIEW) -> TowerPass:
        """Runs the vision tower, past any cache."""
        tower = self._tower(inputs, view)
        _ = tower.attention if view.records_attention else tower.features
        return tower

    def _tower(self, inputs: Mapping[str, Tensor], view: View, shared: SharedStates | None = None) -> TowerPass:
        model, family, loop = self._model, self._family, None
        if view.tower_steps or shared:
            loop = TowerLoop(family.tower(model), view.tower_steps, self._processor.image_processor, shared)
        return TowerPass(model, family, cache(lambda: self.on_device(self._pixels(inputs))), view, loop)

    def _by_layout(self, view: View, inputs: Mapping[str, Tensor], count: Callable[[], int]) -> int:
        """Returns the stock tower's FLOPs. Counting slows the tower, so it is done once for each layout of images."""
        layout = [part.shape if "pixel" in name else part.tolist() for name, part in self._pixels(inputs).items()]
        key = view.key(hashlib.sha256(str(layout).encode()).hexdigest()[:24])
        if key not in self._known_flops:
            self._known_flops[key] = _count(self._cached, key, count)
        return self._known_flops[key]

    def on_device(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {
            name: tensor.to(self._model.device, self._model.dtype if tensor.is_floating_point() else None)
            for name, tensor in inputs.items()
        }

    def _pixels(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: inputs[name] for name in self._family.vision_inputs if name in inputs}

    def _digest(self, inputs: Mapping[str, Tensor]) -> str:
        """Hashes the pixels as the tower gets them, so that views with the same pixels share their features."""
        digest = hashlib.sha256()
        for given in self._pixels(inputs).values():
            tensor = given.to(self._model.dtype) if given.is_floating_point() else given
            digest.update(str(tensor.shape).encode())
            digest.update(tensor.cpu().contiguous().view(torch.uint8).numpy().data)
        return digest.hexdigest()[:24]


def _once(outputs: TowerOutputs, cached: VisionCache, key: str, compute: Callable[[], Tensor]) -> Tensor:
    if key not in outputs:
        outputs[key] = cached(key, compute)
    return outputs[key]


def _count(cached: VisionCache, key: str, count: Callable[[], int]) -> int:
    return int(cached(key + FLOPS_KEY, lambda: torch.full((1, 1, 1), float(count()))))


def _text(states: Tensor, positions: Tensor, late_levels: int) -> Tokens:
    count, width = states.shape
    return Tokens(
        states=states,
        order=torch.arange(count),
        positions=positions,
        image=torch.full((count,), -1),
        cell=torch.full((count, 2), torch.nan),
        late=states.new_zeros(count, late_levels, width),
        frozen=torch.zeros(count, dtype=torch.bool),
    )
