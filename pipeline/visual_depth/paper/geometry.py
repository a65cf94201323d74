"""Stores and measures every hidden state of the prompt, to see where image and text tokens each stabilise."""

import math
from collections.abc import Iterator
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl
import pyarrow.parquet as pq

from visual_depth.figures.looks import MODALITIES
from visual_depth.figures.sheet import EVERYTHING, Lineup, Sheet, Shown, block, groups, wrapped_rows
from visual_depth.scoring.geometry import LARGEST, SMALLEST, measure, stabilisation_layer
from visual_depth.stats.summaries import NOT_NEGATIVE, PAIR, summarise
from visual_depth.store import parquet
from visual_depth.study import layout
from visual_depth.study.experiment import Shard
from visual_depth.study.job import Rule
from visual_depth.study.model import OnPair
from visual_depth.study.reuse import Reusable
from visual_depth.study.samples import subsets_of
from visual_depth.study.stage import Batches, Figure, Stage, Tables, all_rows
from visual_depth.study.study import Pair, Study

if TYPE_CHECKING:
    from visual_depth.backends.engine.vlm import VLM

# Each stored modality, what is measured from it, and how many leading tokens that leaves out.
MEASURED = {"image": {"image": 0}, "text": {"text": 0, "text_without_sink": 1}}

CAPTION = (
    "The geometry of image and text tokens in each state of the decoder, with text also without its first token, an "
    "attention sink. A ring marks the state from which a metric stays settled."
)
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
IN_PAPER = ("entropy", "effective_rank", "intrinsic_dimension", "curvature")
WITHOUT_SINK = "text_without_sink"


class Activations(Shard, Reusable):
    """A job that stores every state of a shard's prompts, with a row group for each sample, modality and state."""

    rule = "activations"
    stage = "geometry"

    def run(self) -> None:
        if not self.indices:
            return self.write(self.output(), "activations", [])
        vlm = self.load(self.drawn_samples[self.indices[0]])
        return self.write(self.output(), "activations", self._states(vlm), **self.made_by(vlm.identity))

    def _states(self, vlm: "VLM") -> Iterator[list[parquet.Row]]:
        for sample in map(self.drawn_samples.__getitem__, self.counted(self.indices, "samples")):
            keys = {"sample": sample.id, "image": sample.image_key}
            for modality, states in vars(vlm.states_of(self.prompt_format.plain_turn(sample))).items():
                for layer, state in enumerate(states if states.shape[1] else []):
                    yield [{**keys, "modality": modality, "layer": layer, **parquet.as_row(state)}]


class Geometry(OnPair):
    """A job that measures a shard of activations, with one state in memory at a time."""

    rule = "geometry"

    keep_activations: bool

    @classmethod
    def plan(cls, study: Study, model: str, dataset: str, shard: str) -> dict[str, Any]:
        inputs = {"activations": [layout.path(layout.ACTIVATIONS, model=model, dataset=dataset, shard=shard)]}
        own = {"keep_activations": study.config.geometry.keep_activations, "inputs": inputs}
        return cls.on(study, Pair(model, dataset)) | own

    def run(self) -> None:
        self.write(self.output(), "geometry_samples", self._measurements(), transient_inputs=not self.keep_activations)

    def _measurements(self) -> Iterator[list[parquet.Row]]:
        file = pq.ParquetFile(self.input("activations"))
        row_groups: dict[tuple[str, ...], list[int]] = {}
        for group, keys in enumerate(file.read(["sample", "image", "modality"]).to_pylist()):
            row_groups.setdefault(tuple(keys.values()), []).append(group)

        for sample, image, stored in self.counted(list(row_groups), "token sets"):
            for modality, skipped in MEASURED[stored].items():
                rows = (file.read_row_group(group).to_pylist()[0] for group in row_groups[sample, image, stored])
                states = (parquet.as_array(row)[skipped:].astype(np.float64) for row in rows)
                keys = {**self.columns, "sample": sample, "image": image, "modality": modality}
                yield [keys | found._asdict() for found in measure(states)]


class GeometryTables(Tables):
    @classmethod
    def names(cls, stage: str) -> list[str]:
        return ["geometry", "geometry_samples", "stabilisation"]

    @classmethod
    def plan(cls, study: Study, stage: Stage) -> dict[str, Any]:
        shards = [path for pair in stage.pairs(study) for path in Activations.files(study, pair, layout.MEASUREMENTS)]
        return super().plan(study, stage) | {
            "tolerance": study.config.geometry.tolerance,
            "inputs": {"results": shards},
        }

    def tables(self) -> list[Batches]:
        assert self.tolerance is not None
        keys, subsets = [*PAIR, "modality", "layer", "metric"], subsets_of(self)
        geometry = pl.concat(
            summarise(subsets.weigh(pl.scan_parquet(list(shards), glob=False)).collect(), keys, self.seed, NOT_NEGATIVE)
            for _, shards in groupby(self.paths("results"), lambda shard: shard.parent)
        )
        # Their limits are too far from their values to serve as a worst case.
        geometry = geometry.with_columns(
            pl.col("high").clip(upper_bound=pl.col("metric").replace_strict(LARGEST, default=math.inf)),
            pl.col("low").clip(lower_bound=pl.col("metric").replace_strict(SMALLEST, default=0.0)),
        )
        return [[geometry.to_arrow()], all_rows(self), [stabilisation(geometry, self.tolerance)]]


def stabilisation(geometry: pl.DataFrame, tolerance: float) -> list[dict[str, object]]:
    """Returns the stabilisation layer of each mean curve.

    The last state is left out: no layer reads it, and it jumps.
    """
    keys = (*PAIR, "modality", "metric")
    read_by_a_layer = geometry.filter(pl.col("layer") < pl.col("layer").max().over("model"))
    return [
        dict(
            zip(keys, names, strict=True),
            layer=stabilisation_layer(dict(curve["layer", "mean"].iter_rows()), tolerance),
        )
        for names, curve in read_by_a_layer.group_by(keys, maintain_order=True)
    ]


def sheet(geometry: pl.DataFrame, layers: pl.DataFrame, shown: Shown = EVERYTHING) -> Sheet:
    lineup = Lineup.of("layer", geometry)
    keys = ["model", "dataset", "modality", "metric", "layer"]
    settled = layers.select(*keys, settled=True)
    table = geometry.join(settled, on=keys, how="left", maintain_order="left")
    blocks, drawn = [], shown.among(list(LABELS), IN_PAPER)
    for rows in groups(table, "dataset"):
        # With several models each kind of token has a row of panels, and the paper has none without the sink.
        parts = [(MODALITIES, drawn)]
        if not lineup.is_single:
            parts = [({name: MODALITIES[name]}, drawn) for name in ("image", "text")]
            parts += [({WITHOUT_SINK: MODALITIES[WITHOUT_SINK]}, list(LABELS))] * shown.further
        lines = []
        for looks, metrics in parts:
            panels = []
            for metric in metrics:
                series = {look: rows.filter(metric=metric, modality=name) for name, look in looks.items()}
                panels += lineup.panels(series, "", LABELS[metric], "free")
            lines += wrapped_rows(panels, 4)
        blocks.append(block(rows, lines))
    return Sheet(blocks)


STAGE = Stage(
    Activations,
    Figure("geometry", sheet, ("geometry", "stabilisation"), CAPTION, has_more=True),
    GeometryTables,
    more_rules=(Rule.of(Activations, layout.ACTIVATIONS), Rule.of(Geometry, layout.MEASUREMENTS)),
)
