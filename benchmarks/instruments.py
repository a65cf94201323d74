"""Where the engine's time goes, what memory it takes, and how fast this device multiplies."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import polars as pl
import psutil
import torch

from visual_depth.backends.engine import generate
from visual_depth.backends.engine.encoder import Encoder
from visual_depth.backends.engine.instruments import timed

PHASES = (
    ("vision", Encoder, "__call__"),
    ("prefill", generate, "prefill"),
    ("decode", generate, "decode_replies"),
)


@contextmanager
def phase_times() -> Iterator[Counter]:
    """Milliseconds by phase."""
    spent: Counter = Counter()

    def timing(phase: str, function: Callable) -> Callable:
        def wrapper(*arguments: Any, **options: Any) -> Any:
            result, milliseconds = timed(lambda: function(*arguments, **options))
            spent[phase] += milliseconds
            return result

        return wrapper

    with ExitStack() as patches:
        for phase, owner, name in PHASES:
            patches.enter_context(patch.object(owner, name, timing(phase, getattr(owner, name))))
        yield spent


@contextmanager
def peak_memory(device: str) -> Iterator[list[int]]:
    """Yields a list that, at the end, holds the most bytes in use at once, weights included."""
    peak, done = [0], threading.Event()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        yield peak
        peak[0] = torch.cuda.max_memory_allocated()
        return

    def watch() -> None:
        while not done.wait(0.05):
            peak[0] = max(peak[0], psutil.Process().memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    yield peak
    done.set()


@torch.inference_mode()
def matmul_rate(device: str, dtype: torch.dtype) -> float:
    """Measures the FLOPs a second on large square matrices, with the fastest kernel that the engine has."""
    size = 8192 if device == "cuda" else 2048
    matrix = torch.randn(size, size, device=device, dtype=dtype)
    kernels = [lambda: matrix @ matrix]
    if device == "cpu" and torch.backends.mkldnn.is_available():
        kernels.append(lambda: torch.ops.mkldnn._linear_pointwise(matrix, matrix, None, "none", [], ""))
    return 2 * size**3 / min(timed(kernel)[1] for kernel in kernels for _ in range(5)) * 1000


def usage_by_rule(results: Path) -> pl.DataFrame:
    """Returns the seconds and the CPU time of each rule's jobs, and the peak megabytes of their workers."""
    logs = results / "logs"
    jobs = (
        pl.read_csv(file, separator="\t").with_columns(
            rule=pl.lit(file.relative_to(logs).parts[0].removesuffix(".tsv"))
        )
        for file in logs.rglob("*.tsv")
    )
    totals = {"seconds": pl.sum("s"), "cpu_seconds": pl.sum("cpu_time"), "megabytes": pl.max("max_rss")}
    return pl.concat(jobs).group_by("rule").agg(**totals).sort("seconds", descending=True)
