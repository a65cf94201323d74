"""The workflow, the profiles and the demo's config: inside an installed package, or around a checkout's."""

from pathlib import Path

from visual_depth.spec.config import Config, parse_config, read_yaml

_PACKAGE = Path(__file__).parents[1]
BUNDLE = _PACKAGE / "bundle" if (_PACKAGE / "bundle").is_dir() else _PACKAGE.parents[1]
DEMO = BUNDLE / "config.yaml"


def load_config(path: Path | None) -> Config:
    """A user's file laid over the demo's, whose sections hold nothing but the defaults."""
    return parse_config(read_yaml(DEMO) | read_yaml(path or DEMO), origin=str(path or DEMO))
