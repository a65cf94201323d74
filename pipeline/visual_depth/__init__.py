"""How much processing a vision-language model's image tokens need."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from visual_depth.errors import InputError
from visual_depth.families.flops import decoder_flops
from visual_depth.methods.baselines import KeepRandom, Pool, Resolution
from visual_depth.methods.by_attention import FastV, PyramidDrop, SparseVLM, VisionZip
from visual_depth.methods.by_diversity import SCOPE, CDPruner, Dart, DivPrune
from visual_depth.methods.cascade import Cascade
from visual_depth.methods.cuts import Cut, Substitute
from visual_depth.methods.in_tower import PixelPrune, ToMe
from visual_depth.methods.method import Method, Step, TowerStep
from visual_depth.methods.patches import Patches
from visual_depth.methods.shortv import ShortV
from visual_depth.methods.steps import Freeze, KeepTop, MergeSimilar
from visual_depth.methods.then import Then
from visual_depth.methods.tokens import Tokens

if TYPE_CHECKING:
    from visual_depth.backends.engine.loading import load_model
    from visual_depth.core.compare import compare
    from visual_depth.data.sample import Sample
    from visual_depth.export.applying import apply
    from visual_depth.export.exported import load_cut

__all__ = ["InputError", "Sample", "apply", "compare", "decoder_flops", "load_cut", "load_model"]
# The built-in methods, and what new ones are made of.
__all__ += ["Cut", "Dart", "DivPrune", "FastV", "KeepRandom", "Pool", "PyramidDrop", "Resolution", "ShortV"]
__all__ += ["SCOPE", "CDPruner", "Cascade", "PixelPrune", "SparseVLM", "Substitute", "Then", "ToMe", "VisionZip"]
__all__ += ["Freeze", "KeepTop", "MergeSimilar", "Method", "Patches", "Step", "Tokens", "TowerStep"]

# Imported on first use: the command line and the workflow start without torch, and a method's file without polars.
_LATER = {
    "load_model": "backends.engine.loading",
    "load_cut": "export.exported",
    "apply": "export.applying",
    "compare": "core.compare",
    "Sample": "data.sample",
}


def __getattr__(name: str) -> Any:
    if name not in _LATER:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"visual_depth.{_LATER[name]}"), name)
