"""Writes the manual's references from the code: `python docs/write_references.py`."""

import argparse
import inspect
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import visual_depth
from visual_depth.backends.engine.vlm import VLM
from visual_depth.cli import parser
from visual_depth.config.entries import Dataset, Model
from visual_depth.config.files import Config, json_schema
from visual_depth.config.metrics import AddedMetric
from visual_depth.config.sections import SearchOptions, Section
from visual_depth.core.compare import Comparison
from visual_depth.export.exported import CutModel
from visual_depth.methods.method import Method, Step, TowerStep
from visual_depth.methods.patches import Patches, SeenInTower
from visual_depth.methods.tokens import Seen, Tokens
from visual_depth.paper.stages import STAGES

DOCS = Path(__file__).parent
GENERATED = "<!-- Generated from the code: python docs/write_references.py -->"

CONFIG = f"""# Config reference

{GENERATED}

Your YAML file needs only the keys that it changes, whose defaults stand in brackets. Relative paths start at the
folder that you run from. The stages are {", ".join(f"`{stage.name}`" for stage in STAGES)}.
`visual-depth schema` prints [a JSON schema](config.schema.json), with which an editor can complete the keys.
"""
COMMANDS = f"""# Command reference

{GENERATED}

`visual-depth COMMAND --help` prints the same text.
"""
PYTHON = f"""# Python reference

{GENERATED}

Import these names from `visual_depth`. They keep working in later releases, as do the commands, the config keys, the
targets and the columns. The package's submodules are not public.
"""

# Users are handed objects of these classes under the given name, and may call these of their members.
MEMBERS: dict[type, tuple[str, tuple[str, ...]]] = {
    VLM: ("vlm", ("sweep", "states", "layer_order")),
    Comparison: ("result", ("table", "best", "note", "replies", "rounds")),
    CutModel: ("model", ("answer", "answer_batch", "generate", "generate_batch", "reply_to")),
    Method: ("method", ("steps", "tower_steps", "settings", "halfway_to", "unsuited", "label")),
    Step: ("step", ("reads",)),
    Tokens: ("tokens", ("is_image", "keep", "merge", "replace")),
    Seen: (
        "seen",
        (
            *("attention", "next_attention", "keys", "tower_attention", "tower_keys"),
            *("tower_features", "embeddings", "state", "grid", "image_tokens", "pixels", "final_norm"),
        ),
    ),
    TowerStep: ("step", ("acts_at",)),
    Patches: ("patches", ("is_class", "keep", "merge", "replace")),
    SeenInTower: ("seen", ("after", "layers", "block", "pixels", "keys")),
}


def references() -> dict[Path, str]:
    return {
        DOCS / "config.md": _page(CONFIG, _config_keys()),
        DOCS / "config.schema.json": json_schema() + "\n",
        DOCS / "commands.md": _page(COMMANDS, _commands()),
        DOCS / "python-reference.md": _page(PYTHON, _python_names()),
    }


def _page(introduction: str, blocks: Iterator[str]) -> str:
    return "\n\n".join([introduction.strip(), *blocks]) + "\n"


def _config_keys() -> Iterator[str]:
    sections: dict[str, type[Section]] = {
        "Top level": Config,
        "An entry of `models`": Model,
        "An entry of `datasets`": Dataset,
        "An entry of `metrics`": AddedMetric,
    }
    for name, field in Config.model_fields.items():
        if name == "search":
            sections["`search`"] = SearchOptions
        elif isinstance(field.default, Section):
            sections[f"`{name}`"] = type(field.default)
    for title, section in sections.items():
        yield f"## {title}"
        yield _listed(_key(name, field) for name, field in section.model_fields.items() if field.description)


def _key(name: str, field: Any) -> tuple[str, str]:
    if isinstance(field.default, Section):
        return f"`{name}` and the other figures", _one_line(field.description)
    default = (
        " (required)"
        if field.is_required()
        else f" (`{json.dumps(field.default)}`)" * (field.default not in (None, {}, ""))
    )
    return f"`{name}`{default}", _one_line(field.description)


def _commands() -> Iterator[str]:
    (commands,) = (action for action in parser()._actions if isinstance(action, argparse._SubParsersAction))
    for name, command in commands.choices.items():
        actions = [action for action in command._actions if action.dest != "help"]
        places = (each.metavar or each.dest.upper() for each in actions if not each.option_strings)
        yield f"## `{' '.join([name, *places])}`"
        yield f"{command.description[0].upper()}{command.description[1:]}."
        if lines := [
            f"- `{(each.option_strings or [each.dest.upper()])[0]}`: {each.help}" for each in actions if each.help
        ]:
            yield "\n".join(lines)


def _python_names() -> Iterator[str]:
    named = {name: getattr(visual_depth, name) for name in visual_depth.__all__ if name != "SNAKEFILE"}

    def kinds_of(base: type) -> list[Any]:
        return [each for each in named.values() if isinstance(each, type) and base in each.__mro__[1:]]

    methods, steps = kinds_of(Method), kinds_of(Step)
    yield "## Functions, samples and errors"
    yield _listed(_entry(each.__name__, each) for each in named.values() if each not in {*MEMBERS, *methods, *steps})
    yield "`SNAKEFILE` is the path of the study's Snakefile, [to include or to import](extend-the-workflow.md)."
    yield "## Methods"
    yield "[Ways to save](ways-to-save.md) and [servers](servers.md) describe these."
    yield ", ".join(_entry(each.__name__, each)[0] for each in methods)
    yield "## Steps"
    yield _listed(_entry(each.__name__, each) for each in steps)
    for kind, (name, members) in MEMBERS.items():
        yield f"## `{kind.__name__}`"
        yield inspect.getdoc(kind) or ""
        yield _listed(_member(kind, name, member) for member in members)


def _listed(entries: Iterable[tuple[str, str]]) -> str:
    return "\n".join(f"- {name}: {meaning}" for name, meaning in entries)


def _member(kind: type, name: str, member: str) -> tuple[str, str]:
    if hasattr(kind, member):
        return _entry(f"{name}.{member}", getattr(kind, member))
    # A dataclass's field, whose docstring only the source holds.
    (found,) = re.findall(rf'^    {member}: .*\n    """(.*)"""', inspect.getsource(kind), re.MULTILINE)
    return f"`{name}.{member}`", found


def _entry(name: str, documented: Any) -> tuple[str, str]:
    if not documented.__doc__:
        raise ValueError(f"{name} is public, so it needs a docstring")
    if callable(documented) and documented is not visual_depth.InputError:
        given = inspect.signature(documented).parameters.values()
        bare = [each.replace(annotation=each.empty) for each in given if each.name != "self" and each.name[0] != "_"]
        name += str(inspect.Signature(bare))
    return f"`{name}`", _one_line(documented.__doc__)


def _one_line(text: str) -> str:
    return " ".join(text.split())


if __name__ == "__main__":
    for path, text in references().items():
        path.write_text(text, encoding="utf-8")
