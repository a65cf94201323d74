"""How much processing a vision-language model's image tokens need."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from visual_depth.errors import InputError
from visual_depth.measures.flops import decoder_flops
from visual_depth.methods.cut import Cut
from visual_depth.methods.dart import Dart
from visual_depth.methods.divprune import DivPrune
from visual_depth.methods.fastv import FastV
from visual_depth.methods.freeze import Freeze
from visual_depth.methods.keep_random import KeepRandom
from visual_depth.methods.keep_top import KeepTop
from visual_depth.methods.merge_similar import MergeSimilar
from visual_depth.methods.method import Method, Step
from visual_depth.methods.pool import Pool
from visual_depth.methods.pyramid_drop import PyramidDrop
from visual_depth.methods.resolution import Resolution
from visual_depth.methods.shortv import ShortV
from visual_depth.methods.substitute import Substitute
from visual_depth.methods.then import Then
from visual_depth.methods.tokens import Tokens
from visual_depth.methods.visionzip import VisionZip

if TYPE_CHECKING:
    from visual_depth.engine.loading import load_model
    from visual_depth.engine.shipping import load_cut

__all__ = [
    "Cut",
    "Dart",
    "DivPrune",
    "FastV",
    "Freeze",
    "InputError",
    "KeepRandom",
    "KeepTop",
    "MergeSimilar",
    "Method",
    "Pool",
    "PyramidDrop",
    "Resolution",
    "ShortV",
    "Step",
    "Substitute",
    "Then",
    "Tokens",
    "VisionZip",
    "decoder_flops",
    "load_cut",
    "load_model",
]

# Imported on first use: the workflow, the figures and the audit start without torch.
_NEED_TORCH = {"load_model": "visual_depth.engine.loading", "load_cut": "visual_depth.engine.shipping"}


def __getattr__(name: str) -> Any:
    if name not in _NEED_TORCH:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_NEED_TORCH[name]), name)
