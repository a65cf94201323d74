"""Defines the entries of the config's `metrics`, which are added to the built-in ones."""

import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, model_validator

from visual_depth.config.sections import AnyCase, Section
from visual_depth.names import BUILT_IN_METRICS, Task

EVALUATE = "evaluate:"


class AddedMetric(Section):
    use: str
    """`file.py:function`, `module:function`, or `evaluate:` with the name or folder of a metric of that library."""
    name: str = ""
    """Its name in the tables. By default it is the `key` or the end of `use`, after `evaluate_` if that is taken."""
    key: str | None = None
    """Which of its results to take, if a metric of `evaluate` gives several."""
    options: dict[str, Any] = {}  # noqa: RUF012
    """Further arguments of the function, or of the metric's `compute`."""

    @model_validator(mode="before")
    @classmethod
    def _from_its_source_alone(cls, given: Any) -> Any:
        return {"use": given.strip()} if isinstance(given, str) else given

    @model_validator(mode="after")
    def _with_a_name(self) -> Self:
        if ":" not in self.use:
            raise ValueError(f"'{self.use}' is not of the form file.py:function, module:function or evaluate:NAME")
        name = self.name or self.key or PurePath(self.use.rpartition(":")[2].strip()).stem.replace("-", "_")
        if not self.name and self.of_evaluate and name in BUILT_IN_METRICS:
            name = f"evaluate_{name}"
        if not re.fullmatch(r"[^\W\d]\w*", name) or name.endswith(("_truth", "_before", "_rival")):
            raise ValueError(
                f"'{name}' cannot name a column: give the entry a `name` of letters, digits and underscores"
            )
        object.__setattr__(self, "name", name)
        return self

    @property
    def of_evaluate(self) -> str | None:
        """The name or the folder that `evaluate.load` takes, or None for a function of the user's."""
        return self.use.removeprefix(EVALUATE).strip() if self.use.startswith(EVALUATE) else None


def _as_list(given: Any) -> Any:
    if isinstance(given, str):
        return given.split(",")
    return [given] if isinstance(given, Mapping) and "use" in given else given


Entries = Annotated[list[AddedMetric], BeforeValidator(_as_list, json_schema_input_type=str | list[str | AddedMetric])]
AddedMetrics = Annotated[Entries | dict[Annotated[Task, AnyCase], Entries] | None, BeforeValidator(_as_list)]
