"""Each built-in method from its definition, in plain loops, as masks and edits on the stock model.

It takes two things from the engine, which have tests of their own: the tokens' cells and the tower's attention.
"""

import hashlib
import math
import random
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from itertools import product
from unittest.mock import patch

import numpy as np
import torch
from torch.nn import functional

import visual_depth as vd


class MethodOracle:
    def __init__(self, oracle, inputs, prompt):
        self.oracle, self.inputs, self.prompt = oracle, inputs, prompt
        self.layers = len(oracle.decoder.layers)
        self.length = inputs["input_ids"].shape[1]
        self.present = oracle.is_image(inputs).nonzero()[:, 0].tolist()
        self._hooks = ExitStack()

    def reply(self, method, max_new_tokens):
        """Its tokens and its first logits."""
        with self._hooks:
            self._apply(method)
            return self.oracle.generate(self.inputs, None, max_new_tokens), self.oracle.logits(self.inputs)[-1].cpu()

    def _pixels(self):
        digest = hashlib.sha256()
        for name in ("pixel_values", "pixel_attention_mask", "image_sizes", "batch_num_images", "image_grid_thw"):
            if name in self.inputs:
                values = self.inputs[name].cpu()
                digest.update(str(values.shape).encode() + values.numpy().tobytes())
        return digest.hexdigest()[:24]

    def _apply(self, method):
        match method:
            case vd.Cut(layer):
                self._keep([], layer)
            case vd.KeepRandom(share, seed):
                self._keep(
                    random.Random(f"{seed}/{self._pixels()}").sample(self.present, len(self.present))[
                        : self._count(share)
                    ],
                    0,
                )
            case vd.FastV(share, layer):
                self._keep_top(self._attention(layer)[0], share, layer)
            case vd.PyramidDrop(share):
                for after in (self.layers // 4, self.layers // 2, 3 * self.layers // 4):
                    self._keep_top(self._attention(after + 1)[0], share, after)
            case vd.DivPrune(share):
                self._keep(self._diverse(share), 0)
            case vd.Dart(share, layer):
                self._keep(self._unlike_pivots(share, layer), layer)
            case vd.ShortV(frozen, order):
                for layer in order[:frozen]:
                    self._hooks.enter_context(self.oracle.decoder.layers[layer - 1].register_forward_hook(self._undo))
            case vd.Pool(scale):
                self._mix(self._pooled(scale))
            case vd.VisionZip(share):
                self._mix(self._zipped(share))
            case vd.SparseVLM(share):
                self._sparsify(share)
            case vd.CDPruner(share):
                self._keep(self._largest_volume(share), 0)
            case vd.SCOPE(share):
                self._keep(self._covering(share), 0)
            case vd.Then(first, second):
                self._apply(first)
                self._apply(second)
            case _:
                assert isinstance(method, vd.Resolution), "which is in the inputs"

    def _count(self, share):
        return round(share * len(self.present))

    def _keep(self, rows, after):
        hidden = torch.tensor([row in self.present and row not in rows for row in range(self.length)])
        self._hooks.enter_context(self.oracle.hiding(hidden.to(self.oracle.model.device), after))
        self.present = sorted(rows)

    def _keep_top(self, scores, share, after):
        self._keep(sorted(self.present, key=lambda row: -scores[row])[: self._count(share)], after)

    def _undo(self, _, args, output):
        if output.shape[1] == self.length:
            is_image = self.oracle.is_image(self.inputs)
            return torch.where(is_image[:, None], args[0], output)
        return None

    def _attention(self, layer, of=(-1,)):
        """Some tokens' mean weights in `layer`, as what they read from one-hot values, and the keys' L1 norms."""
        with _spying_on_attention() as calls:
            self.oracle.logits(self.inputs)
        (query, key, _), options = calls[layer - 1 - self.layers]
        one_hot = torch.eye(self.length, device=key.device).expand(*key.shape[:2], -1, -1)
        weights = functional.scaled_dot_product_attention(query, key, one_hot, **options)
        return weights[0, :, list(of)].mean((0, 1)).tolist(), key[0].abs().sum((0, 2)).tolist()

    def _diverse(self, share):
        cosine = _cosines(self.oracle.states(self.inputs)[0])

        def farthest(rows, others):
            return max(rows, key=lambda row: min(1 - cosine[row][other] for other in others if other != row))

        chosen = [farthest(self.present, self.present)]
        while len(chosen) < self._count(share):
            chosen.append(farthest([row for row in self.present if row not in chosen], chosen))
        return chosen

    def _unlike_pivots(self, share, layer):
        norms = self._attention(layer)[1]
        cosine = _cosines(self.oracle.decoder.norm(self.oracle.states(self.inputs)[layer]))
        chosen = sorted(self.present, key=lambda row: -norms[row])[: min(4, self._count(share))]
        pivots = chosen + sorted(range(self.present[-1] + 1, self.length), key=lambda row: -norms[row])[:4]
        for turn, pivot in enumerate(pivots):
            quota = math.ceil((self._count(share) - len(chosen)) / (len(pivots) - turn))
            chosen += sorted(set(self.present) - set(chosen), key=cosine[pivot].__getitem__)[:quota]
        return chosen

    def _sparsify(self, share):
        embedded, text, tokens = (
            self.oracle.states(self.inputs)[0],
            range(self.present[-1] + 1, self.length),
            len(self.present),
        )
        likeness = sum((embedded[text.start :] @ embedded[row]).softmax(0) for row in self.present).tolist()
        raters = [row for row, own in zip(text, likeness, strict=True) if own > tokens / len(text)]
        for layer, of_576 in enumerate({1 / 3: (300, 200, 110), 2 / 9: (303, 110, 36)}[share], 1):
            scores, states = self._attention(layer, raters)[0], self.oracle.states(self.inputs)[layer]
            ranked, count = sorted(self.present, key=lambda row: -scores[row]), round(of_576 * tokens / 576)
            clusters = _clusters({row: states[row] for row in ranked[count:][: len(ranked[count:]) * 3 // 10 + 1]})

            def average(_, args, clusters=clusters):
                if args[0].shape[1] == self.length:
                    for centre, members in clusters.items():
                        args[0][0, centre] = args[0][0, members].mean(0)

            def average_late(_, args, kwargs, clusters=clusters, layer=layer):
                rows = self.oracle.is_image(self.inputs).cumsum(0) - 1
                if late := kwargs.get("deepstack_visual_embeds"):
                    kwargs["deepstack_visual_embeds"] = late = [level.clone() for level in late]
                    for level, (centre, members) in product(late[layer:], clusters.items()):
                        level[rows[centre]] = level[rows[members]].mean(0)
                return args, kwargs

            self._hooks.enter_context(self.oracle.decoder.layers[layer].register_forward_pre_hook(average))
            self._hooks.enter_context(self.oracle.decoder.register_forward_pre_hook(average_late, with_kwargs=True))
            self._keep([*ranked[:count], *clusters], layer)

    def _largest_volume(self, share):
        """By determinants themselves."""
        states = self.oracle.states(self.inputs)[0].double().cpu()
        text = states[~self.oracle.is_image(self.inputs).cpu()].mean(0, keepdim=True)
        relevance = functional.cosine_similarity(states, text)
        relevance = (relevance - relevance[self.present].min()) / np.ptp(relevance[self.present].numpy())
        kernel, chosen = relevance[:, None] * torch.tensor(_cosines(states)) * relevance, []
        while len(chosen) < self._count(share):
            volumes = {
                row: kernel[[*chosen, row]][:, [*chosen, row]].det() for row in self.present if row not in chosen
            }
            chosen.append(max(volumes, key=volumes.__getitem__))
        return chosen

    def _covering(self, share):
        salience, cosine = self.prompt.tower_attention.weights.tolist(), _cosines(self.prompt.tower_attention.states)
        kept = [row for row in self.present if self.prompt.tokens.cell[row].isnan().any()]
        for grid in self._tiles():
            rows, chosen = [row for line in grid for row in line], []

            def covered(by, rows=rows):
                return sum(max([0, *(cosine[row][each] for each in by)]) for row in rows)

            while len(chosen) < round(share * len(rows)):
                gains = {
                    row: salience[row] * (covered([*chosen, row]) - covered(chosen))
                    for row in rows
                    if row not in chosen
                }
                chosen.append(max(gains, key=gains.__getitem__))
            kept += chosen
        return kept

    def _tiles(self):
        """Each as its rows, and those rows as lists by row of the grid."""
        tiles = {}
        for row in self.present:
            if not math.isnan(height := float(self.prompt.tokens.cell[row, 0])):
                tiles.setdefault(int(self.prompt.tokens.image[row]), {}).setdefault(height, []).append(row)
        return [list(tile.values()) for tile in tiles.values()]

    def _pooled(self, scale):
        sums = {}
        for grid in self._tiles():
            windows = {}
            for y, line in enumerate(grid):
                for x, row in enumerate(line):
                    place = [
                        Fraction(2 * at + 1, 2 * side) * max(1, math.floor(scale * side + 0.5))
                        for at, side in ((y, len(grid)), (x, len(line)))
                    ]
                    off_centre = sum(abs(at % 1 - Fraction(1, 2)) for at in place)
                    windows.setdefault(tuple(map(int, place)), []).append((off_centre, row))
            for members in windows.values():
                sums[min(members)[1]] = {row: 1 / len(members) for _, row in members}
        return sums

    def _zipped(self, share):
        attention, cosine = self.prompt.tower_attention.weights.tolist(), _cosines(self.prompt.tower_attention.keys)
        sums = {}
        for grid in self._tiles():
            rows = [row for line in grid for row in line]
            contextual = round(round(share * len(rows)) * 10 / 64)
            dominant = sorted(rows, key=lambda row: -attention[row])[: round(share * len(rows)) - contextual]
            rest = [row for row in rows if row not in dominant]
            targets = [rest[index * (len(rest) // contextual)] for index in range(contextual)]
            sums |= {row: {row: 1} for row in dominant}
            for target in targets:
                joining = [r for r in rest if r not in targets and max(targets, key=cosine[r].__getitem__) == target]
                sums[target] = {target: 1} | {row: 1 / len(joining) for row in joining}
        return sums

    def _mix(self, sums):
        """Row `r` of the decoder's input becomes the weighted sum `sums[r]`, and the tiles' other rows are hidden."""
        mixing, is_image = torch.eye(self.length, device=self.oracle.model.device), self.oracle.is_image(self.inputs)
        for row, weights in sums.items():
            mixing[row, list(weights)] = mixing.new_tensor(list(weights.values()))

        def mix(_, args, kwargs):
            if kwargs["inputs_embeds"].shape[1] == self.length:
                kwargs["inputs_embeds"] = mixing @ kwargs["inputs_embeds"]
                if late := kwargs.get("deepstack_visual_embeds"):
                    kwargs["deepstack_visual_embeds"] = [mixing[is_image][:, is_image] @ level for level in late]
            return args, kwargs

        self._hooks.enter_context(self.oracle.decoder.register_forward_pre_hook(mix, with_kwargs=True))
        separators = [row for row in self.present if self.prompt.tokens.cell[row].isnan().any()]
        self._keep([*sums, *separators], 0)


def _clusters(states):
    """By density peaks: each centre's members."""
    count = len(states) // 10 + 1
    apart = {
        a: {b: math.dist(states[a].tolist(), states[b].tolist()) / len(states[a]) ** 0.5 for b in states}
        for a in states
    }
    density = {a: math.exp(-sum(each**2 for each in sorted(apart[a].values())[:count]) / count) for a in states}
    by_density = sorted(sorted(states), key=lambda row: -density[row])
    farthest = max((max(each.values()) for each in apart.values()), default=0)
    peak = {
        a: density[a] * min((apart[a][b] for b in by_density[:at]), default=farthest) for at, a in enumerate(by_density)
    }
    centres = sorted(sorted(states), key=lambda row: -peak[row])[:count]
    return {centre: [row for row in states if min(centres, key=apart[row].__getitem__) == centre] for centre in centres}


def _cosines(rows):
    return functional.cosine_similarity(rows[:, None], rows[None], dim=-1).tolist()


@contextmanager
def _spying_on_attention():
    calls, attend = [], functional.scaled_dot_product_attention

    def spy(*args, **options):
        calls.append((args, options))
        return attend(*args, **options)

    with patch.object(functional, "scaled_dot_product_attention", spy):
        yield calls
