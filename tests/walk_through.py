"""The files and commands of the manual's walk-throughs."""

import re
import shlex
import shutil

import yaml

from visual_depth.config.files import BUNDLE

EXTENDING = "docs/extend-the-workflow.md"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (BUNDLE / page).read_text(), re.DOTALL)


def commands(page):
    lines = (line for block in blocks(page, "sh") for line in block.splitlines() if line.startswith("visual-depth"))
    return [shlex.split(line, comments=True)[1:] for line in lines]


def save_the_extension(folder, model=None):
    """Saves each block of "Extend the workflow" under its name, with a tiny model in place of SmolVLM."""
    for text in blocks(EXTENDING, "(?:yaml|python|text)"):
        path = folder / text.splitlines()[0].removeprefix("# ")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    config = yaml.safe_load((folder / "my.yaml").read_text())
    if model:
        shutil.copytree(model, folder / "tiny")
        config["models"][0]["source"] = "./tiny"
        (folder / "my.yaml").write_text(yaml.safe_dump(config))
    return config
