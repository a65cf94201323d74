"""Which model meets which dataset in which stage, at which cuts, in how many shards."""

from collections.abc import Iterator
from typing import NamedTuple

from visual_depth.config.files import Config
from visual_depth.config.sections import AUTO, resolve_cuts
from visual_depth.errors import InputError
from visual_depth.names import STAGES
from visual_depth.study.methods import Candidates, candidates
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
        self._methods: dict[Pair, Candidates] = {}

    def takes_part(self, pair: Pair, stage: str) -> bool:
        if not self._is_chosen(pair, stage) or self.datasets[pair.dataset].unsuited(stage):
            return False
        return stage != "methods" or bool(self.methods(pair).settings)

    def _is_chosen(self, pair: Pair, stage: str) -> bool:
        chosen = (self.models[pair.model].entry.stages, self.datasets[pair.dataset].entry.stages)
        return all(stages is None or stage in stages for stages in chosen)

    @property
    def _every_pair(self) -> list[Pair]:
        return [Pair(model, dataset) for model in self.models for dataset in self.datasets]

    def pairs(self, *stages: str) -> list[Pair]:
        """Those that take part in any of `stages`."""
        return [pair for pair in self._every_pair if any(self.takes_part(pair, stage) for stage in stages)]

    @property
    def stages(self) -> list[str]:
        return [stage for stage in STAGES if self.pairs(stage)]

    @property
    def left_out(self) -> list[str]:
        return [stage for stage in STAGES if not self.pairs(stage) and (stage != "methods" or self.config.methods)]

    def methods(self, pair: Pair) -> Candidates:
        if pair not in self._methods:
            entries = self.config.methods or ()
            self._methods[pair] = candidates(entries, self.models[pair.model], self.datasets[pair.dataset])
        return self._methods[pair]

    def check_methods(self) -> None:
        """A method that the config names, and that can run nowhere, is a mistake. One of `auto` is only left out."""
        left_out = [self.methods(pair).left_out for pair in self._every_pair if self._is_chosen(pair, "methods")]
        for index, name, reason in left_out[0] if left_out else ():
            is_named = self.config.methods and self.config.methods[index]["use"] != AUTO
            if is_named and all(any(each[:2] == (index, name) for each in own) for own in left_out):
                raise InputError(f"methods[{index}]: {name} suits no model and dataset of this study: {reason}")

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
        for pair in self._every_pair:
            if self._is_chosen(pair, "methods"):
                for name, reason in dict.fromkeys(each[1:] for each in self.methods(pair).left_out):
                    yield f"{name} is left out for model '{pair.model}' on dataset '{pair.dataset}': {reason}."
        named = [entry.stages for entry in self.config.models] + [entry.stages for entry in self.config.datasets]
        if not self.config.methods and any("methods" in stages for stages in named if stages):
            yield "The methods stage is left out, since the config names no methods: add `methods: auto`."
        if self.left_out:
            yield f"Left out, since no model and dataset take part in them: {', '.join(self.left_out)}."
