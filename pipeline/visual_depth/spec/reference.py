"""The config reference: `python -m visual_depth.spec.reference > docs/config.md`."""

import json

from visual_depth.spec.config import Config
from visual_depth.spec.entries import Dataset, Model
from visual_depth.spec.names import STAGES
from visual_depth.spec.section import Section

INTRODUCTION = f"""# Config reference

<!-- Generated: python -m visual_depth.spec.reference > docs/config.md -->

Your file needs only the keys that it changes. Its `models` and `datasets` replace the demo's whole. Relative
paths start at the folder that you run from. The stages are {", ".join(f"`{stage}`" for stage in STAGES)}.
[Your own model and data](own-data.md) explains the formats.
"""


def reference() -> str:
    sections = {
        name: type(field.default) for name, field in Config.model_fields.items() if isinstance(field.default, Section)
    }
    tables: dict[str, type[Section]] = {
        "Top level": Config,
        "An entry of `models`": Model,
        "An entry of `datasets`": Dataset,
    }
    tables |= {f"`{name}`": section for name, section in sections.items()}
    return INTRODUCTION + "".join(_table(title, section) for title, section in tables.items())


def _table(title: str, section: type[Section]) -> str:
    lines = ["", f"## {title}", "", "| key | default | meaning |", "|---|---|---|"]
    for name, field in section.model_fields.items():
        if field.description:
            default = "required" if field.is_required() else f"`{json.dumps(field.default)}`"
            lines.append(f"| `{name}` | {'' if field.default is None else default} | {field.description} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(reference(), end="")
