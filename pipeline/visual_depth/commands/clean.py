"""Shows, and then frees, what a study no longer needs."""

import sys
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from tqdm import tqdm

from visual_depth.config.files import load_config
from visual_depth.errors import InputError
from visual_depth.study.study import Study
from visual_depth.workflow.jobs import Jobs
from visual_depth.workflow.leftovers import Leftover, leftovers
from visual_depth.workflow.migrate import migrate
from visual_depth.workflow.preflight import check_config

FILES_SHOWN = 10


def clean(config: Path | None, yes: bool) -> None:
    study = Study(load_config(config))
    check_config(study)
    jobs = Jobs(study)
    if not jobs.root.is_dir():
        raise InputError(f"{jobs.root} is not a folder")
    migrate(jobs.root)  # A shard that goes may hold replies that are still wanted.
    with TemporaryDirectory() as scratch:
        found = leftovers(jobs, Path(scratch))
    if not found:
        print(f"{config or 'The demo'} needs all that is in {jobs.root}.")
        return
    print(f"Not needed by {config or 'the demo'}, in {jobs.root}:")
    _show(found, jobs.root)
    if yes or (sys.stdin.isatty() and input(f"Free {_size(found)}? [y/N] ").strip().lower() in ("y", "yes")):
        for leftover in found:
            leftover.free()
            _remove_empty_folders(leftover.path, jobs.root)
        print(f"Freed {_size(found)}.")
    else:
        print(f"Nothing was deleted. With --yes, this frees {_size(found)}.")


def _show(found: list[Leftover], root: Path) -> None:
    by_kind = defaultdict(list)
    for leftover in found:
        by_kind[leftover.kind].append(leftover)
    for kind, own in by_kind.items():
        print(f"\n{kind}: {_size(own)} in {len(own):,} file{'s' * (len(own) > 1)}")
        for leftover in own[:FILES_SHOWN]:
            print(f"  {leftover.path.relative_to(root)}{' (part of it)' * bool(leftover.kept_keys)}")
        if len(own) > FILES_SHOWN:
            print(f"  and {len(own) - FILES_SHOWN:,} more")
    print()


def _size(found: list[Leftover]) -> str:
    return tqdm.format_sizeof(sum(leftover.bytes for leftover in found), "B")


def _remove_empty_folders(file: Path, root: Path) -> None:
    with suppress(OSError):
        for folder in file.relative_to(root).parents[:-1]:
            (root / folder).rmdir()
