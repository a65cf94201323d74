"""The tuned path on a CPU: stock layers, whose products, MLPs, norms and attention run on the kernels of `kernels.py`.

A module is recognised by its parts, so every family whose layers have the usual ones is tuned. The tuned code runs only
inside `tuned()`. Anywhere else the model is the stock one, which is what the self-check compares it with.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from copy import copy
from functools import partial
from types import MappingProxyType
from typing import Any
from unittest.mock import patch
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.activations import GELUActivation, GELUTanh, SiLUActivation

from visual_depth.backends.engine.kernels import Activation, Int8Product, Product, computed_in, this_cpu, tile_attention
from visual_depth.errors import InputError
from visual_depth.families.family import Family
from visual_depth.machine import available_memory

IMPLEMENTATION = "visual_depth_tuned"
TUNED_DTYPES = (torch.float32, torch.bfloat16)
ACTIVATIONS: dict[type, Activation] = {
    GELUTanh: ("gelu", "tanh"),
    GELUActivation: ("gelu", "none"),
    SiLUActivation: ("swish", ""),
}
# The parts of the MLPs that are fused: the activated layer, the activation, any gated layer, and the last layer.
MLPS = (
    ("fc1", "activation_fn", "fc2"),
    ("linear_fc1", "act_fn", "linear_fc2"),
    ("gate_proj", "act_fn", "up_proj", "down_proj"),
)

Forward = Callable[[Tensor], Tensor]
_is_tuned = ContextVar("is_tuned", default=False)
_int8_forwards = ContextVar[Mapping[nn.Module, Forward]]("int8_forwards", default=MappingProxyType({}))
_int8_towers = WeakKeyDictionary[nn.Module, Mapping[nn.Module, Forward]]()


@contextmanager
def tuned() -> Iterator[None]:
    """Runs the modules that have been tuned on their fast kernels. They pass no gradient to their weights."""
    token = _is_tuned.set(True)
    try:
        yield
    finally:
        _is_tuned.reset(token)


@contextmanager
def in_int8(model: Any, family: Family) -> Iterator[None]:
    """Has the layers of a tuned tower multiply in int8 inside `tuned()`. Their own weights stay as they are."""
    token = _int8_forwards.set(int8_tower(model, family))
    try:
        yield
    finally:
        _int8_forwards.reset(token)


def int8_tower(model: Any, family: Family) -> Mapping[nn.Module, Forward]:
    """Returns the int8 forward pass of the modules in a tower's layers. It quantises a model's weights only once."""
    if model not in _int8_towers:
        if not (_can_be_tuned(model) and this_cpu().has_int8):
            raise InputError("the int8 tower needs an x86 CPU with AVX2, and a build of torch with oneDNN")
        forwards: dict[nn.Module, Forward] = {}
        for module in (module for layer in family.tower(model).layers for module in layer.modules()):
            if type(module) is nn.Linear:
                forwards[module] = Int8Product(module)
            elif any(dict(module.named_children()).keys() == set(names) for names in MLPS):
                forwards[module] = partial(type(module).forward, module)  # A fused MLP would bypass its first layer.
        _int8_towers[model] = forwards
    return _int8_towers[model]


def residual_dtype(model: Any) -> torch.dtype:
    """Returns the dtype of the decoder's residual stream, attention and logits.

    In bfloat16 on a CPU they are float32, or another shape of batch would be enough to change many replies.
    """
    return torch.float32 if _can_be_tuned(model) else model.dtype


def tune_decoder(model: Any, family: Family) -> None:
    """Tunes a model's decoder and its output head for good."""
    if not _can_be_tuned(model):
        return
    layers, head = family.decoder(model).layers, model.get_output_embeddings()
    for module, forward in _forwards(layers, _has_room_for_a_copy(model)).items():
        _replace(module, forward)
    for norm in (module for module in layers.modules() if type(module).__name__.endswith("RMSNorm")):
        _replace(norm, _narrowing_norm(norm, model.dtype))
    _replace(head, Product(head, torch.float32, packs=True))


def tune_tower(model: Any, family: Family, weights_are_fixed: bool = True) -> ExitStack:
    """Tunes a model's vision tower until the result is closed. Its weights are packed only if they are fixed."""
    changes = ExitStack()
    if family.why_no_tower_steps or not _can_be_tuned(model):
        return changes
    tower = family.tower(model)
    for module, forward in _forwards(tower.module, weights_are_fixed and _has_room_for_a_copy(model)).items():
        changes.callback(_replace(module, forward))
    for module in (module for module in tower.module.modules() if type(module) is nn.Conv2d):
        changes.callback(_replace(module, partial(_patch_by_patch, module.forward)))
    if tower.is_known and tower.attention(0).config._attn_implementation == "sdpa":
        config = copy(tower.attention(0).config)
        config._attn_implementation = IMPLEMENTATION
        for index in range(len(tower.layers)):
            changes.enter_context(patch.object(tower.attention(index), "config", config))
    return changes


def _can_be_tuned(model: Any) -> bool:
    return model.device.type == "cpu" and model.dtype in TUNED_DTYPES


def _has_room_for_a_copy(model: Any) -> bool:
    """Says whether the packed weights would leave at least as much memory as they take."""
    return 2 * model.num_parameters() * computed_in(model.dtype).itemsize < available_memory()


def _replace(module: Any, forward: Forward) -> Callable[[], object]:
    """Makes `forward` the module's own inside `tuned()`, and returns a function that undoes this."""
    replacement = patch.object(module, "forward", partial(_either, module, forward, module.forward))
    replacement.__enter__()
    return partial(replacement.__exit__, None, None, None)


def _either(module: nn.Module, fast: Forward, stock: Forward, rows: Tensor) -> Tensor:
    return _int8_forwards.get().get(module, fast)(rows) if _is_tuned.get() and rows.is_cpu else stock(rows)


def _forwards(root: nn.Module, packs: bool) -> dict[nn.Module, Forward]:
    """Returns the tuned forward pass of each linear layer and each known MLP under `root`."""
    products: dict[nn.Module, Product] = {
        layer: Product(layer, computed_in(layer.weight.dtype), packs)
        for layer in root.modules()
        if type(layer) is nn.Linear
    }
    mlps: dict[nn.Module, Forward] = {}
    for mlp in root.modules():
        parts = dict(mlp.named_children())
        for first, activation, *others in (names for names in MLPS if parts.keys() == set(names)):
            product, fused = products.get(parts[first]), ACTIVATIONS.get(type(parts[activation]))
            if product and product.fuses and fused:
                mlps[mlp] = partial(_fused_mlp, mlp, first, others, partial(product.onednn, activation=fused))
    return {**products, **mlps}


def _fused_mlp(mlp: nn.Module, first: str, others: list[str], activated: Forward, rows: Tensor) -> Tensor:
    """Applies the activation inside the first product. Torch's GELU takes as long as a product in bfloat16."""
    if rows.requires_grad or type(getattr(mlp, first)) is not nn.Linear:  # An adapter has wrapped it.
        return type(mlp).forward(mlp, rows)
    *gated, last = (getattr(mlp, name) for name in others)
    return last(activated(rows) * gated[0](rows) if gated else activated(rows))


def _narrowing_norm(norm: Any, dtype: torch.dtype) -> Forward:
    """Returns a norm that computes in float32, and hands the weights' `dtype` to the products that follow it."""
    stock = norm.forward
    if not hasattr(norm, "variance_epsilon"):  # Gemma's has another formula than Llama's.
        return lambda states: stock(states).to(dtype)
    return lambda states: torch.rms_norm(
        states.float(), norm.weight.shape, norm.weight.float(), norm.variance_epsilon
    ).to(dtype)


def _patch_by_patch(convolution: Forward, pixels: Tensor) -> Tensor:
    """Keeps a tower's residual stream from lying transposed in memory, where every norm and sum must turn it over."""
    return convolution(pixels).contiguous(memory_format=torch.channels_last)


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    if not _is_tuned.get() or attention_mask is not None or query.shape != key.shape:
        return AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **options)
    return tile_attention(query, key, value, scale=options["scaling"]).transpose(1, 2).contiguous(), None


AttentionInterface.register(IMPLEMENTATION, _attend)
