"""Work that is counted and not timed, on a random model of 32 narrow layers: `python -m benchmarks.counts`."""

import csv
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import tiny_models
from in_process import make

LAYERS = 32
SCORES = "scores/truncation/deep/questions.parquet"


def deep_model(folder: Path) -> Path:
    with patch.dict(tiny_models.DECODER, num_hidden_layers=LAYERS):
        return tiny_models.save_tiny_model("llava", folder, 0)


def questions(folder: Path, answer: str) -> Path:
    for index in range(64):
        tiny_models.picture(index).save(folder / f"{index}.png")
    with (folder / "questions.csv").open("w", newline="") as file:
        rows = ([f"{index}.png", f"What is number {index}?", answer] for index in range(64))
        csv.writer(file).writerows([["image", "question", "answer"], *rows])
    return folder / "questions.csv"


def study(results: Path, model: Path, table: Path, limit: int, cuts: Any, new_tokens: int) -> dict[str, Any]:
    dataset = {"name": "questions", "format": "table", "source": str(table), "limit": limit}
    return {
        "results": str(results),
        "models": [{"name": "deep", "source": str(model), "dtype": "float32"}],
        "datasets": [dataset | {"max_new_tokens": new_tokens}],
        "truncation": {"cuts": cuts},
    }


def layer_calls_a_sample(folder: Path, model: Path) -> float:
    """Counts the calls for 64 samples at all cuts, with the controls and the self-check, at 32 tokens each."""
    return make(study(folder / "all cuts", model, questions(folder, "one"), 64, "all", 32), SCORES)["calls"] / 64


def shares_of_a_fresh_study(folder: Path, model: Path, new_tokens: int = 32) -> dict[str, float]:
    """Returns the decoder tokens that each change to a finished study takes, over those of starting afresh."""
    twelve, shares = list(range(2, 26, 2)), {}
    make(study(folder / "grown", model, questions(folder, "one"), 30, twelve, new_tokens), SCORES)
    for change, cuts in (("30 to 36 samples", twelve), ("a 13th cut", [*twelve, 15])):
        grown, fresh = (
            make(study(folder / name, model, folder / "questions.csv", 36, cuts, new_tokens), SCORES)["tokens"]
            for name in ("grown", change)
        )
        shares[change] = grown / fresh
    corrected = make(study(folder / "grown", model, questions(folder, "two"), 36, cuts, new_tokens), SCORES)
    return shares | {"corrected answers": corrected["tokens"] / fresh}


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        deep = deep_model(Path(scratch, "model"))
        print(f"layer calls a sample: {layer_calls_a_sample(Path(scratch), deep):.0f}")
        for name, share in shares_of_a_fresh_study(Path(scratch), deep).items():
            print(f"{name}: {share:.1%} of a fresh study's decoder tokens")
