"""What every part of the config has in common."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, model_validator

from visual_depth.errors import nearest

AnyCase = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
OneOrMany = BeforeValidator(
    lambda value: [part.strip() for part in str(value).split(",")] if isinstance(value, str | int) else value
)


def plain_key(key: object) -> str:
    return str(key).strip().lower().replace("-", "_")


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True, use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        values = {plain_key(key): value for key, value in given.items()}
        unknown = [
            f"unknown key '{key}'; the nearest valid key is '{nearest(key, cls.model_fields)}'"
            for key in values
            if key not in cls.model_fields
        ]
        if unknown:
            raise ValueError("; ".join(unknown))
        # A key left empty in YAML means its default.
        return {key: value for key, value in values.items() if value is not None}
