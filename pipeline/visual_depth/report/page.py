"""Sets the report's parts in the template, which escapes every value."""

from base64 import b64encode
from typing import Any

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined

FORMAT_VERSION = 1
UNKNOWN = "\N{EN DASH}"


def render(**parts: Any) -> str:
    environment = Environment(
        loader=PackageLoader("visual_depth.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: UNKNOWN if value is None else value,
    )
    environment.filters |= {"formatted": _formatted, "data_url": _data_url, "yaml": _yaml}
    return environment.get_template("report.html").render(format_version=FORMAT_VERSION, **parts)


def _formatted(value: float | None, spec: str) -> str:
    return UNKNOWN if value is None else format(value, spec)


def _data_url(file: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{b64encode(file).decode()}"


def _yaml(value: object) -> str:
    return yaml.safe_dump(value, sort_keys=False, allow_unicode=True)
