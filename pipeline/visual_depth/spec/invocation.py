"""How a run was started. The report shows it; no result depends on it."""

import os
import re
import shlex
import sys
from pathlib import Path
from typing import Any, Self

from visual_depth.config.sections import Section

# `visual-depth run` becomes Snakemake, and leaves its own words here.
COMMAND_VARIABLE = "VISUAL_DEPTH_COMMAND"


class Invocation(Section):
    command: str
    config: dict[str, Any]
    """With every default filled in."""

    @classmethod
    def of_this_process(cls, config: Section) -> Self:
        command = os.environ.get(COMMAND_VARIABLE) or shlex.join(["snakemake", *sys.argv[1:]])
        return cls(command=_without_home(command), config=_without_home(config.model_dump(mode="json")))


def _without_home(value: Any) -> Any:
    """A report is passed on, and a home folder names its owner."""
    if isinstance(value, dict):
        return {key: _without_home(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_without_home, value))
    return re.sub(rf"(?<![^ ]){re.escape(str(Path.home()))}/", "~/", value) if isinstance(value, str) else value
