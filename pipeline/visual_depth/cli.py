"""Defines the `visual-depth` command. A subcommand's module is imported when it is asked for."""

import argparse
import os
import shlex
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from io import TextIOWrapper
from pathlib import Path

from visual_depth.config.files import BUNDLE, DEMO, SNAKEFILE, json_schema, load_config
from visual_depth.errors import InputError
from visual_depth.files import atomic, digest_of
from visual_depth.names import COMMAND_VARIABLE, CONFIG_VARIABLE

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def parser() -> argparse.ArgumentParser:
    whole = argparse.ArgumentParser(
        prog="visual-depth", description="How much processing do a vision-language model's image tokens need?"
    )
    whole.add_argument("--version", action="version", version=version("visual-depth"))
    subcommands = whole.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, function: str, text: str, with_config: bool = False) -> argparse.ArgumentParser:
        subparser = subcommands.add_parser(name, help=text, description=text, allow_abbrev=False)
        subparser.set_defaults(function=function)
        if with_config:
            subparser.add_argument("--config", type=Path, help="your study's config; by default, the demo's")
        return subparser

    run = command("run", "cli:run", "run a study: all of it, or the named targets", with_config=True)
    run.add_argument("--profile", help="`slurm`, or a Snakemake profile of your own")
    run.add_argument(
        "--snakefile", "-s", type=Path, default=SNAKEFILE, help="a Snakefile of your own that includes the study's"
    )
    run.usage = "%(prog)s [--config FILE] [--profile NAME] [--snakefile FILE] [TARGET ...] [Snakemake's options]"

    init = command(
        "init", "commands.init:init", "write a config: a short one for your model and data, or else the demo's"
    )
    init.add_argument("path", type=Path, nargs="?", default=Path("config.yaml"), help="by default, config.yaml")
    init.add_argument("--model", help="a Hub id or a folder, or the name that --endpoint serves")
    init.add_argument("--endpoint", metavar="URL", help="an OpenAI-compatible server")
    init.add_argument("--api-key-env", metavar="NAME", help="the environment variable that holds its key")
    init.add_argument("--data", help="a table of questions, a folder, or a name such as pope or chartqa")
    init.add_argument("--fields", nargs="+", metavar="NAME", help="the fields to read from each document")
    init.add_argument(
        "--ask",
        choices=("json", "each"),
        help="all fields as JSON, or each in turn; by default, by the model's size",
    )
    init.add_argument("--labels", help="a folder with a label file for each image, or `subfolders`, one for each class")
    init.add_argument("--paper", action="store_true", help="write the config of the paper's whole study")
    command("schema", "cli:schema", "print the config's JSON schema, for an editor")
    plan = command(
        "plan", "commands.plan:plan", "print the work, disk, memory, GPU hours and time of a study", with_config=True
    )
    plan.add_argument("--no-timing", action="store_true", help="load no model, and so give no expected time")
    preview = command(
        "preview", "commands.plan:preview", "print the first samples as the model will get them", with_config=True
    )
    preview.add_argument("--dataset", help="by default, each of them")
    preview.add_argument("--samples", type=int, default=3, help="how many of each dataset; by default, 3")
    command(
        "prefetch",
        "commands.plan:prefetch",
        "download a study's models, datasets and metrics, for offline nodes",
        with_config=True,
    )

    audit = command("audit", "commands.audit:audit", "verify every stored file; exit 1 if one is damaged")
    audit.add_argument("results", type=Path)
    audit.add_argument("--json", action="store_true", dest="as_json", help="print a list of objects")
    audit.add_argument("--config", type=Path, help="also compare with this config, and its data and weights today")
    audit.add_argument("--strict", action="store_true", help="exit 1 on anything that is not sound")
    audit.add_argument("--repair", action="store_true", help="set damaged files aside, for the next run to remake")
    clean = command(
        "clean", "commands.clean:clean", "show, and then free, what a study no longer needs", with_config=True
    )
    clean.add_argument("--yes", action="store_true", help="free it without asking")
    pack = command("pack", "commands.pack:pack", "copy a study's replies, scores and tables, without its data")
    pack.add_argument("results", type=Path)
    pack.add_argument("folder", type=Path)
    show = command("show", "commands.audit:show", "print a stored file's provenance, lineage and first rows")
    show.add_argument("file", type=Path)
    table = command(
        "table", "commands.table:table", "print a table; for `methods`, each method on each dataset at equal budgets"
    )
    table.add_argument("results", type=Path)
    table.add_argument("name", help="such as methods, truncation or recommendation")
    table.add_argument("--format", choices=("text", "csv", "markdown", "latex"), default="text", dest="style")
    table.add_argument("--where", action="append", metavar="COLUMN=VALUE", help="only these rows; may repeat")
    table.add_argument("--long", action="store_true", help="print `methods` as it is stored")
    table.add_argument("--budgets", type=float, nargs="+", help="shares of base's cost; by default, 0.75 0.5 0.25")
    table.add_argument(
        "--of",
        choices=("decoder", "flops", "latency", "tokens"),
        help="the cost that the budgets limit; by default, the FLOPs outside the vision tower",
    )

    export = command("export", "commands.export:export", "write a folder that runs one setting, with its card")
    export.add_argument("results", type=Path)
    export.add_argument("folder", type=Path)
    export.add_argument("--model", help="needed if the study has several")
    export.add_argument("--dataset", help="whose recommendation and adapter to take; by default, all tasks'")
    which = export.add_mutually_exclusive_group()
    which.add_argument("--best", action="store_true", help="the best confirmed setting of any method")
    which.add_argument("--setting", metavar="LABEL", help="any setting that was tried, such as 'FastV(0.5)'")
    which.add_argument("--cut", type=int, help="a cut; with none of these three, the study's answer")
    export.add_argument("--no-adapter", action="store_true", help="leave out the adapter even if there is one")

    verify = command(
        "verify",
        "commands.verify:verify",
        "check an export beside base on new data; exit 1 if its quality has regressed, or it is ignored or slower",
    )
    verify.add_argument("folder", type=Path, metavar="EXPORT")
    verify.add_argument("--data", required=True, help="as for `init`, or a config, whose first dataset is used")
    verify.add_argument("--labels", help="as for `init`")
    verify.add_argument("--limit", type=int, help="the most samples; by default 200, or as many for each field")
    verify.add_argument("--minutes", type=float, help="after so long, end the round of images and report")
    verify.add_argument("--json", action="store_true", dest="as_json", help="print one object")
    verify.add_argument("--strict", action="store_true", help="also exit 1 if the quality is undecided")
    verify.add_argument("--in-flight", type=int, metavar="N", help="also measure throughput with N requests at once")
    for key in ("retain", "confidence", "hourly-rate"):
        verify.add_argument(f"--{key}", type=float, help="as in a config's `recommendation`; by default, the study's")
    verify.add_argument("--metric", help="a built-in metric or file.py:function; by default, the study's")
    verify.add_argument(
        "--endpoint", action="append", dest="moved", metavar="[OLD=]NEW", help="where a server has moved; may repeat"
    )
    verify.add_argument(
        "--key", action="append", dest="keys", metavar="VARIABLE=ENDPOINT", help="where a key may go; may repeat"
    )
    verify.add_argument("--source", help="where a local model has moved")
    verify.add_argument("--device", default="auto", help="as in a model's config entry")
    verify.add_argument("--code", action="append", help="the file of your own method; may repeat")

    check = command(
        "check",
        "commands.model:check",
        "compare the engine with the stock model, layer by layer; exit 1 if they differ",
    )
    check.add_argument("model", help="a Hub id or a folder")
    check.add_argument("--image", type=Path, action="append", dest="images", help="a picture to use; may repeat")
    for key, default in (("revision", None), ("dtype", "auto"), ("device", "auto"), ("quantization", None)):
        check.add_argument(f"--{key}", default=default, help="as in a model's config entry")

    trial = command("try", "commands.model:try_cuts", "print a model's answer at every cut")
    trial.add_argument("image", type=Path)
    trial.add_argument("prompt")
    trial.add_argument("--model", default=DEFAULT_MODEL, help="a Hub id or a folder; by default, SmolVLM-256M")
    trial.add_argument("--max-new-tokens", type=int, default=32, help="the longest reply; by default, 32")
    return whole


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A terminal may lack a name's or a reply's letters.
    command_line = parser()
    known, others = command_line.parse_known_args(argv)
    arguments = vars(known)
    module, function = arguments.pop("function").split(":")
    if function == "run":
        arguments["for_snakemake"] = others
    elif others:
        command_line.error(f"unrecognized arguments: {' '.join(others)}")
    try:
        return getattr(import_module(f"visual_depth.{module}"), function)(**arguments) or 0
    except BrokenPipeError:  # Piped into `head`.
        return 1
    except (InputError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1


def run(config: Path | None, profile: str | None, snakefile: Path, for_snakemake: list[str]) -> None:
    """Replaces this process with Snakemake, which runs the study."""
    if os.name != "posix":
        raise InputError("a study runs on Linux or macOS. On Windows use WSL, or `compare` in Python")
    # Cluster jobs read the config again when they start. They get a copy, which later edits cannot change.
    settled = load_config(config).model_dump_json(indent=2)
    copy = Path(".snakemake", "configs", f"{digest_of(settled)}.json")
    with atomic(copy) as draft:
        draft.write_text(settled, encoding="utf-8")

    if profile == "slurm" and not Path("slurm", "config.yaml").exists():
        profile = str(BUNDLE / "slurm")
    command = [sys.executable, "-m", "snakemake", *for_snakemake, "--snakefile", str(snakefile)]
    command += ["--workflow-profile", str(BUNDLE / "profiles" / "default"), "--configfile", str(copy)]
    os.environ[COMMAND_VARIABLE] = shlex.join(["visual-depth", *sys.argv[1:]])
    os.environ[CONFIG_VARIABLE] = str(config or DEMO)
    os.execv(sys.executable, command + (["--profile", profile] if profile else []))


def schema() -> None:
    print(json_schema())
