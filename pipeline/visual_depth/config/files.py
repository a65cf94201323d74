"""Reads a whole study's config from a user's file, and explains what is wrong with an invalid one."""

import json
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

import yaml
from pydantic import Field, NonNegativeInt, PositiveInt, ValidationError, field_serializer, model_validator

from visual_depth.config import sections
from visual_depth.config.entries import Dataset, Model
from visual_depth.config.figures import Figures
from visual_depth.config.metrics import AddedMetric, AddedMetrics
from visual_depth.config.sections import AUTO, MethodEntries, Section, plain_key
from visual_depth.errors import InputError, nearest

Checked = TypeVar("Checked", bound=Section)


class Config(Section):
    results: str = "results"
    """The output folder, relative to the working folder or absolute."""
    seed: NonNegativeInt = 0
    """The seed for drawing samples, for training, for sampled replies and for the intervals."""
    shard_size: PositiveInt = 64
    """The number of samples that one model job takes."""
    models: Annotated[list[Model], Field(min_length=1)]
    datasets: Annotated[list[Dataset], Field(min_length=1)]
    methods: MethodEntries = None
    """The [methods](ways-to-save.md) to compare: `auto`, or a list such as `[{use: FastV, share: [0.5, 0.25]}]`."""
    metrics: AddedMetrics = None
    """The [metrics to add](extend-the-workflow.md#2-add-a-metric) to the scores: a list, or one for each task."""
    extra: dict[str, Any] = {}  # noqa: RUF012
    """Any settings of your own rules. The study ignores them."""
    search: sections.SearchOptions | None = None
    geometry: sections.Geometry = sections.Geometry()
    truncation: sections.Truncation = sections.Truncation()
    substitution: sections.Substitution = sections.Substitution()
    recovery: sections.Recovery = sections.Recovery()
    decoding: sections.Decoding = sections.Decoding()
    cost: sections.Cost = sections.Cost()
    reasoning: sections.Reasoning = sections.Reasoning()
    scoring: sections.Scoring = sections.Scoring()
    recommendation: sections.Recommendation = sections.Recommendation()
    figures: Figures = Figures()

    def metrics_of(self, task: str) -> list[AddedMetric]:
        """Returns the metrics that are added to a task's scores."""
        by_task: Mapping[Any, list[AddedMetric]] = (
            self.metrics if isinstance(self.metrics, dict) else {task: self.metrics or []}
        )
        return by_task.get(task, [])

    @model_validator(mode="before")
    @classmethod
    def _with_a_search(cls, given: Any) -> Any:
        """Turns the search on if the key `search` is present, with every method unless the config names some."""
        values = {plain_key(key): value for key, value in given.items()} if isinstance(given, Mapping) else {}
        if "looks" in map(plain_key, own if isinstance(own := values.get("recommendation"), Mapping) else ()):
            raise ValueError("recommendation.looks: remove it, since the guarantee now holds however often you look")
        if "search" not in values or values["search"] is False:
            return values | {"search": None} if values else given
        search = {} if values["search"] in (None, True) else values["search"]
        return values | {"search": search, "methods": values.get("methods") or AUTO}

    def compares(self, model: str, dataset: str | None = None) -> bool:
        """Says whether the schedule takes this model, and this dataset if one is named."""
        scope = self.search or sections.SearchOptions()
        return model in (scope.models or [model]) and (not dataset or dataset in (scope.datasets or [dataset]))

    @property
    def auto_ranks_layers(self) -> bool:
        """Whether `auto` includes the methods that need the layers ranked, which takes longer than most searches."""
        return not self.search

    @field_serializer("search")
    def _absent_as_false(self, search: sections.SearchOptions | None) -> sections.SearchOptions | bool:
        return search or False

    @model_validator(mode="after")
    def _usable_as_paths(self) -> Self:
        for key, entries in (("models", self.models), ("datasets", self.datasets)):
            name, count = Counter(entry.name.casefold() for entry in entries).most_common(1)[0]
            if count > 1:
                raise ValueError(f"{key}: {count} entries are named '{name}'")
            names = [entry.name for entry in entries]
            for name in set(getattr(self.search, key, None) or ()) - set(names):
                raise ValueError(f"search.{key}: none is named '{name}'; the nearest is '{nearest(name, names)}'")
        if not self.results.strip() or set("{}") & set(self.results):
            raise ValueError("results: name a folder, without { or }, which Snakemake reads as wildcards")
        return self


def json_schema() -> str:
    schema = Config.model_json_schema()
    del schema["required"]  # The demo's config fills in what a user's file leaves out.
    for section in (schema, *schema["$defs"].values()):
        section["additionalProperties"] = False
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return json.dumps(dialect | schema | {"title": "A study of visual-depth"}, indent=2)


def parse_config(values: Mapping[str, Any], origin: str = "config") -> Config:
    return checked(Config, values, origin)


def checked(section: type[Checked], values: Mapping[str, Any], origin: str) -> Checked:
    try:
        return section.model_validate(values)
    except ValidationError as invalid:
        faults = "".join(f"\n  {_describe(error)}" for error in invalid.errors())
        raise InputError(f"{origin}:{faults}") from None


def _describe(error: Mapping[str, Any]) -> str:
    where = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in error["loc"]).lstrip(".")
    cause = error["msg"].removeprefix("Value error, ")
    if error["type"] not in ("value_error", "missing"):
        cause += f", not {error['input']!r}"
    return f"{where}: {cause}" if where else cause


class _NoRepeatedKeys(yaml.SafeLoader):
    """A YAML loader that rejects a repeated key, where YAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            values = yaml.load(file, _NoRepeatedKeys)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(values, dict):
        raise InputError(f"{path}: expected keys such as `models:` and `datasets:`")
    return values


_PACKAGE = Path(__file__).parents[1]
BUNDLE = _PACKAGE / "bundle" if (_PACKAGE / "bundle").is_dir() else _PACKAGE.parents[1]
DEMO = BUNDLE / "config.yaml"
SNAKEFILE = str(BUNDLE / "Snakefile")
PAPER = BUNDLE / "workflow" / "configs" / "paper.yaml"


def load_config(path: Path | None) -> Config:
    return parse_config(over_the_demo(read_yaml(path or DEMO)), origin=str(path or DEMO))


def over_the_demo(own: Mapping[str, Any]) -> dict[str, Any]:
    """Fills in the demo's models or datasets where a config has none, except those of the demo's search.

    Nothing else is taken from the demo.
    """
    demo, given = read_yaml(DEMO), set(map(plain_key, own))
    lacking = (key for key in ("models", "datasets") if key not in given)
    return {key: [each for each in demo[key] if each["name"] not in demo["search"][key]] for key in lacking} | dict(own)
