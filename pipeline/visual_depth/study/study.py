"""Which model meets which dataset in which stage, at which cuts, in how many shards."""

from collections.abc import Iterator
from typing import NamedTuple

from visual_depth.errors import InputError
from visual_depth.spec.config import Config
from visual_depth.spec.cuts import resolve_cuts
from visual_depth.spec.names import STAGES
from visual_depth.study.sources import StudyDataset, StudyModel


class Pair(NamedTuple):
    model: str
    dataset: str


class Study:
    """Asks its sources as late as it can: every cluster job parses the Snakefile again, for one pair."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.models = {entry.name: StudyModel(entry) for entry in config.models}
        self.datasets = {entry.name: StudyDataset(entry, config.seed) for entry in config.datasets}

    def takes_part(self, pair: Pair, stage: str) -> bool:
        dataset = self.datasets[pair.dataset]
        chosen = (self.models[pair.model].entry.stages, dataset.entry.stages)
        return all(stages is None or stage in stages for stages in chosen) and not dataset.unsuited(stage)

    def pairs(self, *stages: str) -> list[Pair]:
        """Those that take part in any of `stages`."""
        every = (Pair(model, dataset) for model in self.models for dataset in self.datasets)
        return [pair for pair in every if any(self.takes_part(pair, stage) for stage in stages)]

    @property
    def stages(self) -> list[str]:
        return [stage for stage in STAGES if self.pairs(stage)]

    @property
    def left_out(self) -> list[str]:
        return [stage for stage in STAGES if not self.pairs(stage)]

    def cuts(self, model: str, stage: str) -> list[int]:
        section = "recovery" if stage in ("decoding", "cost") else stage
        try:
            return resolve_cuts(getattr(self.config, section).cuts, self.models[model].layers)
        except InputError as error:
            raise InputError(f"{section}.cuts, for model '{model}': {error}") from None

    def adapter_cuts(self, model: str, stage: str) -> list[int]:
        """Recovery also has the control at cut 0."""
        return sorted({*self.cuts(model, stage), *([0] if stage == "recovery" else [])})

    def shards(self, dataset: str, stage: str) -> list[range]:
        """The indices of each shard's samples."""
        count, size = self.datasets[dataset].count(stage), self.config.shard_size
        return [range(start, min(start + size, count)) for start in range(0, count, size)]

    def notices(self) -> Iterator[str]:
        for name, dataset in self.datasets.items():
            yield dataset.survey.describe(name)
            for stage in dataset.entry.stages or ():
                if reason := dataset.unsuited(stage):
                    yield f"Dataset '{name}' is left out of {stage}: {reason}."
        if self.left_out:
            yield f"Left out, since no model and dataset take part in them: {', '.join(self.left_out)}."
