"""Writes the demo's config, comments and all."""

from pathlib import Path
from shlex import quote

from visual_depth.errors import InputError
from visual_depth.study.bundle import DEMO


def main(path: Path) -> None:
    if path.exists():
        raise InputError(f"{path} exists already: name another file")
    path.write_bytes(DEMO.read_bytes())
    print(f"Wrote {path}. Edit it, then: visual-depth run --config {quote(str(path))}")
