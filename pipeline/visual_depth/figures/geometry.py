"""Each geometry metric by state, for image and text tokens."""

import polars as pl

from visual_depth.figures.blocks import Lineup, block, groups
from visual_depth.figures.looks import MODALITIES
from visual_depth.figures.sheet import Sheet, wrapped_rows

LABELS = {
    "entropy": "Entropy (nats)",
    "effective_rank": "Effective rank",
    "intrinsic_dimension": "Intrinsic dimension",
    "curvature": "Curvature (rad)",
    "entropy_unit": "Unit-token entropy (nats)",
    "effective_rank_unit": "Unit-token effective rank",
    "entropy_normalized": "Normalised entropy",
    "token_curvature": "Token curvature (rad)",
}


def sheet(geometry: pl.DataFrame, stabilisation: pl.DataFrame) -> Sheet:
    lineup = Lineup.of("layer", geometry)
    keys = ["model", "dataset", "modality", "metric", "layer"]
    settled = stabilisation.select(*keys, settled=True)
    table = geometry.join(settled, on=keys, how="left", maintain_order="left")
    blocks = []
    for rows in groups(table, "dataset"):
        panels = []
        for metric, label in LABELS.items():
            series = {look: rows.filter(metric=metric, modality=name) for name, look in MODALITIES.items()}
            panels += lineup.panels(series, "", label, "free")
        blocks.append(block(rows, wrapped_rows(panels, 4 if lineup.is_single else 6)))
    return Sheet(blocks)
