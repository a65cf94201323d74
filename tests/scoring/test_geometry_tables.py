"""The summary of the geometry's measurements."""

import polars as pl

from visual_depth.paper.geometry import GeometryTables
from visual_depth.stats.summaries import Subsets


def test_the_intervals_stay_within_each_metrics_range(tmp_path, monkeypatch):
    values = {"entropy_normalized": [0.2, 0.2, 0.2, 0.99], "effective_rank": [1.1, 3.0, 3.0, 3.0]}
    keys = {"model": "m", "dataset": "d", "task": "short", "modality": "image", "layer": 0}
    pl.DataFrame(
        keys | {"metric": metric, "sample": str(index), "image": str(index), "value": value}
        for metric, own in values.items()
        for index, value in enumerate(own)
    ).write_parquet(tmp_path / "0.parquet")
    monkeypatch.setattr("visual_depth.paper.geometry.subsets_of", lambda job: Subsets())
    job = GeometryTables(stage="geometry", seed=0, tolerance=0.1, root=tmp_path, inputs={"results": ["0.parquet"]})
    found = pl.DataFrame(job.tables()[0][0])
    assert found.filter(metric="entropy_normalized")["high"].item() == 1
    assert found.filter(metric="effective_rank")["low"].item() == 1
