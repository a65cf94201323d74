"""Our geometry beside the paper's authors' code, on the same states: `python -m benchmarks.authors_geometry CHECKOUT`.

CHECKOUT is a clone of github.com/sambitghsh/VLM-Token-Process, whose code this runs. It needs `dadapy`.
"""

import argparse
import ast
import math
import runpy
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from benchmarks.models import ONE_TILE, SMOLVLM, photos_in, pictures
from benchmarks.workloads import CAPTION
from visual_depth import load_model
from visual_depth.scoring import geometry
from visual_depth.scoring.geometry import Tokens


def their_functions(checkout: Path) -> SimpleNamespace:
    """Loads only the functions of their script, whose top level sets the environment and imports what a GPU needs."""
    from dadapy.data import Data

    folder = checkout / "metric_calculation"
    script = ast.parse((folder / "uncovering_layers_vlm.py").read_text())
    script.body = [each for each in script.body if isinstance(each, ast.FunctionDef)]
    itl = SimpleNamespace(**runpy.run_path(str(folder / "matrix_itl.py")))
    names: dict[str, Any] = {"torch": torch, "np": np, "math": math, "ID_DATA": Data, "itl": itl}
    exec(compile(script, "uncovering_layers_vlm.py", "exec"), names)
    return SimpleNamespace(**names)


def unit(tokens: Tokens) -> Tokens:
    centred = tokens - tokens.mean(0)
    return centred / np.linalg.norm(centred, axis=1, keepdims=True)


def clamped_entropy(tokens: Tokens) -> float:
    spectrum = np.linalg.eigvalsh((unit(tokens) @ unit(tokens).T).clip(0)).clip(0)
    return geometry.entropy(np.diag(np.sqrt(spectrum))) / math.log(min(tokens.shape))


def folded_curvature(tokens: Tokens) -> float:
    steps = np.diff(unit(tokens), axis=0)
    return geometry.mean_angle(steps[:-1], steps[1:] * np.sign((steps[:-1] * steps[1:]).sum(1, keepdims=True)))


def metrics(theirs: SimpleNamespace) -> dict[str, tuple[Callable[[Tokens], float], ...]]:
    """Returns each metric as we compute it, as they do, and as we do when we make their choices."""

    def prepared(tokens: Tokens) -> torch.Tensor:
        return theirs.normalize(torch.from_numpy(tokens))[None]

    return {
        "entropy_normalized": (
            lambda tokens: geometry.entropy_unit(tokens) / math.log(min(tokens.shape)),
            lambda tokens: theirs.compute_entropy(prepared(tokens))["maxEntropy"][0],
            clamped_entropy,
        ),
        "intrinsic_dimension": (
            geometry.intrinsic_dimension,
            lambda tokens: theirs.safe_id(prepared(tokens)),
            lambda tokens: geometry.intrinsic_dimension(unit(tokens)),
        ),
        "token_curvature": (
            geometry.token_curvature,
            lambda tokens: theirs.compute_curvature(prepared(tokens))["raw"][0],
            folded_curvature,
        ),
    }


def table(theirs: SimpleNamespace, states: dict[str, Tokens]) -> Iterator[str]:
    yield "| metric | tokens | ours | theirs | correlation over the states | largest difference with their choices |"
    yield "|---" * 6 + "|"
    for name, ways in metrics(theirs).items():
        for modality, own in states.items():
            ours, reference, alike = (np.array([way(state) for state in own]) for way in ways)
            yield (
                f"| `{name}` | {modality} | {ours.mean():.2f} | {reference.mean():.2f} | "
                f"{np.corrcoef(ours, reference)[0, 1]:.2f} | {abs(alike / reference - 1).max():.2%} |"
            )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.authors_geometry", description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--images", type=Path, help="a folder whose first photo is used; by default, the demo's")
    options = parser.parse_args()
    theirs = their_functions(options.checkout)
    photo = photos_in(options.images, 1) if options.images else pictures("smolvlm", 1)
    states = load_model(SMOLVLM, dtype="float32", device="cpu", processor=ONE_TILE).states(photo, CAPTION)
    # State 0 is left out, since repeated words are duplicates there, which our TwoNN removes.
    print(*table(theirs, {name: own[1:].double().numpy() for name, own in vars(states).items()}), sep="\n")


if __name__ == "__main__":
    main()
