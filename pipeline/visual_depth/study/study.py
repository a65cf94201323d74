"""A config's models and datasets, and the cuts and settings that it comes to for each."""

from typing import NamedTuple

from visual_depth.config.files import Config
from visual_depth.config.sections import AUTO, resolve_cuts
from visual_depth.errors import InputError
from visual_depth.study.settings import Tried, settings_to_try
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
        self._methods: dict[Pair, Tried] = {}

    def is_chosen(self, pair: Pair, stage: str) -> bool:
        chosen = (self.models[pair.model].entry.stages, self.datasets[pair.dataset].entry.stages)
        return all(stages is None or stage in stages for stages in chosen)

    @property
    def pairs(self) -> list[Pair]:
        return [Pair(model, dataset) for model in self.models for dataset in self.datasets]

    def methods(self, pair: Pair) -> Tried:
        if pair not in self._methods:
            entries = self.config.methods or ()
            self._methods[pair] = settings_to_try(entries, self.models[pair.model], self.datasets[pair.dataset])
        return self._methods[pair]

    def check_methods(self) -> None:
        """A method that the config names, and that can run nowhere, is a mistake. One of `auto` is only left out."""
        left_out = [self.methods(pair).left_out for pair in self.pairs if self.is_chosen(pair, "methods")]
        for index, name, reason in left_out[0] if left_out else ():
            is_named = self.config.methods and self.config.methods[index]["use"] != AUTO
            if is_named and all(any(each[:2] == (index, name) for each in own) for own in left_out):
                raise InputError(f"methods[{index}]: {name} suits no model and dataset of this study: {reason}")

    def cuts(self, model: str, section: str) -> list[int]:
        try:
            return resolve_cuts(getattr(self.config, section).cuts, self.models[model].layers)
        except InputError as error:
            raise InputError(f"{section}.cuts, for model '{model}': {error}") from None
