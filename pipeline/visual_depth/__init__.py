"""How much processing a vision-language model's image tokens need."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from visual_depth.errors import InputError
from visual_depth.families.flops import decoder_flops
from visual_depth.methods.baselines import Downscale, Dpi, KeepRandom, Pool, Resolution
from visual_depth.methods.by_attention import FastV, PyramidDrop, SparseVLM, VisionZip
from visual_depth.methods.by_diversity import SCOPE, CDPruner, Dart, DivPrune
from visual_depth.methods.cascade import Cascade
from visual_depth.methods.cuts import Cut, Substitute
from visual_depth.methods.in_tower import PixelPrune, ToMe
from visual_depth.methods.method import Method, Step, TowerStep
from visual_depth.methods.on_server import Options, Served
from visual_depth.methods.patches import Patches, SeenInTower
from visual_depth.methods.shortv import ShortV
from visual_depth.methods.steps import Freeze, KeepTop, MergeSimilar
from visual_depth.methods.then import Then
from visual_depth.methods.tokens import Seen, Tokens
from visual_depth.methods.variants import Model, Precision

if TYPE_CHECKING:
    from visual_depth.backends.engine.vlm import VLM
    from visual_depth.backends.loading import load_model
    from visual_depth.backends.server.server import connect
    from visual_depth.config.files import SNAKEFILE
    from visual_depth.core.compare import Comparison, compare
    from visual_depth.data.sample import Sample
    from visual_depth.export.applying import apply
    from visual_depth.export.exported import CutModel, load_cut
    from visual_depth.study.activations import read_activations

__all__ = ["InputError", "Sample", "apply", "compare", "connect", "decoder_flops", "load_cut", "load_model"]
__all__ += ["SNAKEFILE", "read_activations"]
__all__ += ["VLM", "Comparison", "CutModel"]
# The built-in methods, and what new ones are made of.
__all__ += ["Cut", "Dart", "DivPrune", "FastV", "KeepRandom", "Pool", "PyramidDrop", "Resolution", "ShortV"]
__all__ += ["SCOPE", "CDPruner", "Cascade", "PixelPrune", "SparseVLM", "Substitute", "Then", "ToMe", "VisionZip"]
__all__ += ["Downscale", "Dpi", "Model", "Options", "Precision", "Served"]
__all__ += [
    "Freeze",
    "KeepTop",
    "MergeSimilar",
    "Method",
    "Patches",
    "Seen",
    "SeenInTower",
    "Step",
    "Tokens",
    "TowerStep",
]

# Imported on first use: the command line and the workflow start without torch, and a method's file without polars.
_LATER = {
    "VLM": "backends.engine.vlm",
    "load_model": "backends.loading",
    "connect": "backends.server.server",
    "apply": "export.applying",
    "Sample": "data.sample",
    "SNAKEFILE": "config.files",
    "read_activations": "study.activations",
    **dict.fromkeys(("compare", "Comparison"), "core.compare"),
    **dict.fromkeys(("load_cut", "CutModel"), "export.exported"),
}


def __getattr__(name: str) -> Any:
    if name not in _LATER:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"visual_depth.{_LATER[name]}"), name)
