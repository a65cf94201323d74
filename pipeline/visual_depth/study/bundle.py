"""The workflow, the profiles and the demo's config: inside an installed package, or around a checkout's."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from visual_depth.spec.config import Config, parse_config, read_yaml

_PACKAGE = Path(__file__).parents[1]
BUNDLE = _PACKAGE / "bundle" if (_PACKAGE / "bundle").is_dir() else _PACKAGE.parents[1]
DEMO = BUNDLE / "config.yaml"
PAPER = BUNDLE / "workflow" / "configs" / "paper.yaml"


def load_config(path: Path | None) -> Config:
    """A user's file laid over the demo's, whose sections hold nothing but the defaults."""
    own = read_yaml(path or DEMO)
    return parse_config(without_demo_methods(read_yaml(DEMO) | own, own), origin=str(path or DEMO))


def without_demo_methods(merged: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """Methods run only where the user's `own` file asks for them, so an older file does the work that it did."""
    return {key: value for key, value in merged.items() if key != "methods" or key in own}
