"""Each tower method from its definition, in plain loops, as hooks on the stock tower.

No patch leaves here. A merged patch stays as copies of its group's state, which draw the attention that the engine
gives it by a bias, and a dropped one is hidden from attention.
"""

from contextlib import ExitStack, contextmanager
from itertools import product
from unittest.mock import patch

import torch
from torch.nn import functional

import visual_depth as vd


class TowerOracle:
    def __init__(self, oracle, inputs):
        model, self.oracle, self.inputs = oracle.model.model, oracle, inputs
        self.tower = next(
            getattr(model, name) for name in ("vision_tower", "vision_model", "visual") if hasattr(model, name)
        )
        self.is_qwen, self.kind = hasattr(self.tower, "blocks"), oracle.model.config.model_type
        encoder = getattr(self.tower, "encoder", None)
        self.layers = self.tower.blocks if self.is_qwen else getattr(encoder, "layers", None) or encoder.layer
        self.is_gemma4 = self.kind == "gemma4"
        self.block = (
            3 if self.is_gemma4 else 2 if self.is_qwen or self.kind in ("idefics3", "gemma3", "internvl") else 1
        )
        self.has_class = self.kind in ("llava", "llava_next", "internvl")
        self.methods = []

    @contextmanager
    def applied(self, method):
        """Yields whether each token of the prompt has lost all its patches."""
        self.methods = [each for each in _parts(method) if isinstance(each, vd.PixelPrune | vd.ToMe)]
        with ExitStack() as hooks:
            hooks.enter_context(self.tower.register_forward_pre_hook(self._begin, with_kwargs=True))
            for index, layer in enumerate(self.layers):
                hooks.enter_context(patch.object(layer, "forward", self._wrapped(index, layer, layer.forward)))
            yield self._unseen()

    def _begin(self, _, args, kwargs):
        """Each tile is a dict from (row, column) to its patch's place in the tower and its pixels."""
        pixels, self.tiles, self.window = args[0] if args else kwargs["pixel_values"], [], {}
        processor = self.oracle.processor.image_processor
        deviation = pixels.new_tensor(processor.image_std)[:, None]
        if self.is_qwen:
            token = 0
            for _, height, width in self.inputs["image_grid_thw"].tolist():
                tokens = list(product(range(height // 2), range(width // 2)))
                side = 2 if self.kind == "qwen2_5_vl" else max(height, width)
                tile = {}
                for place, (y, x) in enumerate(sorted(tokens, key=lambda at: (at[0] // side, at[1] // side)), token):
                    for part, (down, right) in enumerate(product((0, 1), (0, 1))):
                        values = pixels[4 * (token + tokens.index((y, x))) + part].view(3, -1) * deviation
                        tile[2 * y + down, 2 * x + right] = 4 * place + part, values
                        self.window[4 * place + part] = y // side, x // side
                self.tiles.append(tile)
                token += len(tokens)
        elif self.is_gemma4:  # One image, without padding.
            places = enumerate(kwargs["pixel_position_ids"][0].tolist())
            self.tiles = [{(y, x): (place, pixels[0, place]) for place, (x, y) in places}]
        else:
            side = pixels.shape[-1] // 8
            for number, image in enumerate(pixels):
                first = number * (side**2 + self.has_class) + self.has_class
                self.tiles.append(
                    {
                        (y, x): (
                            first + y * side + x,
                            image[:, 8 * y : 8 * y + 8, 8 * x : 8 * x + 8].flatten(1) * deviation,
                        )
                        for y, x in product(range(side), repeat=2)
                    }
                )
        # For each tile, its groups in their order. A group's first patch gives it its position.
        places = [sorted(place for place, _ in tile.values()) for tile in self.tiles]
        self.groups = [[[place] for place in [own[0] - 1] * self.has_class + own] for own in places]
        self.stand_ins = {}
        for method in (each for each in self.methods if isinstance(each, vd.PixelPrune)):
            for tile, groups in zip(self.tiles, self.groups, strict=True):
                repeats = self._repeats(tile, method)
                for place, source in repeats.items() if method.merge else ():
                    next(group for group in groups if group[0] == source).append(place)
                self.stand_ins |= {} if method.merge else repeats
                groups[:] = [group for group in groups if group[0] not in repeats]

    def _repeats(self, tile, method):
        side = 1 if method.merge else self.block
        height, width = (max(at[axis] for at in tile) // side + 1 for axis in (0, 1))

        def patches(block):
            return [tile[side * block[0] + y, side * block[1] + x] for y, x in product(range(side), repeat=2)]

        def match(one, other):
            pairs = list(zip(patches(one), patches(other), strict=True))
            is_apart = method.merge and self.window.get(pairs[0][0][0]) != self.window.get(pairs[0][1][0])
            return not is_apart and all((a[1] - b[1]).abs().max() <= method.tolerance + 1e-4 for a, b in pairs)

        shown, repeats = {(0, 0): (0, 0)}, {}
        for y, x in list(product(range(height), range(width)))[1:]:
            left, above, corner = shown.get((y, x - 1)), shown.get((y - 1, x)), shown.get((y - 1, x - 1))
            guess = above if not left or (above and match(corner, left) and not match(corner, above)) else left
            shown[y, x] = guess if match((y, x), guess) else (y, x)
            if shown[y, x] != (y, x):
                repeats |= {own[0]: source[0] for own, source in zip(patches((y, x)), patches(guess), strict=True)}
        return repeats

    def _averaged(self, states):
        flat = states.flatten(0, -2).clone()
        for group in (group for groups in self.groups for group in groups):
            flat[group] = flat[group].mean(0)
        return flat.view_as(states)

    def _wrapped(self, index, layer, stock):
        def forward(states, *args, **kwargs):
            states, found = states if index else self._averaged(states), {}
            if self.is_qwen or self.is_gemma4:
                leader = torch.arange(states.shape[-2])
                for group in (group for groups in self.groups for group in groups):
                    leader[group] = group[0]
                kwargs["position_embeddings"] = tuple(part[..., leader, :] for part in kwargs["position_embeddings"])
            attention = next(
                getattr(layer, name) for name in ("self_attn", "attn", "attention") if hasattr(layer, name)
            )
            norm = next(
                getattr(layer, name)
                for name in ("layer_norm2", "norm2", "layernorm_after", "pre_feedforward_layernorm")
                if hasattr(layer, name)
            )

            def note_keys(_, __, keys):
                keys = keys.chunk(3, -1)[1] if self.is_qwen else keys
                keys = attention.k_norm(keys.unflatten(-1, (2, -1))).flatten(-2) if self.is_gemma4 else keys
                found["keys"] = keys.flatten(0, -2).unflatten(1, (2, -1)).mean(1)

            def merge(_, args):
                for method in self.methods:
                    if isinstance(method, vd.ToMe) and index + 1 >= method.layer:
                        self.groups = [self._merged(own, found["keys"], method, index + 1) for own in self.groups]
                args[0].copy_(self._averaged(args[0]))  # It is the residual too.

            with (
                (attention.qkv if self.is_qwen else attention.k_proj).register_forward_hook(note_keys),
                norm.register_forward_pre_hook(merge),
                self._hiding_dropped_patches(),
            ):
                output = stock(states, *args, **kwargs)
            output.flatten(0, -2)[list(self.stand_ins)] = output.flatten(0, -2)[list(self.stand_ins.values())]
            return output

        return forward

    def _hiding_dropped_patches(self):
        attend, done = functional.scaled_dot_product_attention, 0

        def hiding(query, key, value, attn_mask=None, **options):
            nonlocal done
            places = range(done, done := done + key.shape[0] * key.shape[2])
            shown = torch.tensor([place not in self.stand_ins for place in places], device=key.device)
            shown = shown.view(len(key), 1, 1, -1)
            return attend(query, key, value, shown | ~shown.any(-1, keepdim=True), **options)

        return patch.object(functional, "scaled_dot_product_attention", hiding)

    def _merged(self, groups, keys, method, layer):
        evens, odds, patches = groups[::2], groups[1::2], sum(map(len, groups)) - self.has_class
        count = (len(groups) - self.has_class) // 2
        if method.share is not None:
            done = (layer - method.layer + 1) / (len(self.layers) - method.layer + 1)
            count = min(count, len(groups) - self.has_class - round(patches * (1 - (1 - method.share) * done)))

        def nearest(even):
            allowed = [odd for odd in odds if self.window.get(odd[0]) == self.window.get(even[0])]
            if not allowed or (self.has_class and even is groups[0]):
                return -9, None
            cosines = [float(functional.cosine_similarity(keys[even[0]], keys[odd[0]], 0)) for odd in allowed]
            return max(cosines), allowed[cosines.index(max(cosines))]

        ranked = sorted(((*nearest(even), even) for even in evens), key=lambda each: -each[0])
        joining = [each for each in ranked[: max(count, 0)] if each[0] > (method.threshold or -2)]
        if not joining:
            return groups
        for _, partner, even in joining:
            partner += even
        rest = [even for _, _, even in ranked[len(joining) :]]
        rest = [even for even in evens if even in rest] if self.has_class else rest
        return sorted(rest + odds, key=lambda group: self.window.get(group[0], 0))

    @torch.no_grad()
    def _unseen(self):
        """They are the tokens that do not change when the tower's output for every kept patch does."""
        is_image = self.oracle.is_image(self.inputs)
        if not any(isinstance(each, vd.PixelPrune) and not each.merge for each in self.methods):
            return torch.zeros_like(is_image)
        last = self.layers[-2 if self.kind in ("llava", "llava_next") else -1]

        def embedded(moved):
            def move(_, __, output):
                is_dropped = torch.tensor([place in self.stand_ins for place in range(output.shape[:-1].numel())])
                output.flatten(0, -2)[is_dropped == moved] += torch.arange(output.shape[-1], device=output.device)

            with last.register_forward_hook(move, prepend=True):
                return self.oracle.states(self.inputs)[0]

        plain = self.oracle.states(self.inputs)[0]
        return (embedded(False) == plain).all(1) & (embedded(True) != plain).any(1)


def _parts(method):
    return [*_parts(method.first), *_parts(method.second)] if isinstance(method, vd.Then) else [method]
