"""What a cut saves, as shares of the uncut model's cost."""

import numpy as np
import polars as pl

SAVINGS = ("flops_saved", "latency_saved", "cache_saved")


def savings(cost: pl.DataFrame, cut: int) -> dict[str, float | None]:
    """From one model and dataset's cost rows. FLOPs and latency count the vision tower."""
    flops = pl.col("vision_gflops") + pl.col("prefill_gflops") + pl.col("decode_gflops")
    decoding_ms = (pl.col("new_tokens") - 1).clip(0) * pl.col("token_ms").fill_null(0)
    latency = pl.col("vision_ms") + pl.col("first_token_ms") + decoding_ms
    spent = cost.sort("cut").select("cut", flops_saved=flops, latency_saved=latency, cache_saved="cache_bytes")
    return {name: _share_saved(spent.select("cut", name).drop_nulls(), cut) for name in SAVINGS}


def _share_saved(measured: pl.DataFrame, cut: int) -> float | None:
    if measured.is_empty():
        return None
    cuts, spent = measured.to_numpy().T
    # Timing noise can put a deep cut above the uncut model.
    return max(0.0, float(1 - np.interp(cut, cuts, spent) / spent[-1]))
