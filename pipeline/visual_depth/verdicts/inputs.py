"""Stored files as lazy frames: scores hold long texts and geometry many rows, most of them unneeded."""

from pathlib import Path

import polars as pl

from visual_depth.store.schemas import SCHEMAS


def scan(paths: list[Path], kind: str) -> pl.LazyFrame:
    """The files as one frame, which is empty if there are none."""
    return pl.scan_parquet(paths, glob=False) if paths else pl.LazyFrame(SCHEMAS[kind].empty_table())
