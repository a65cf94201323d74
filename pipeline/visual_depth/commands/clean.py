"""Shows, and then frees, what a results folder holds that today's config no longer needs.

A file that we did not write is never among it, nor one that another config in that folder needs. What cannot be shown
to be unwanted stays.
"""

import os
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow.parquet as pq
from tqdm import tqdm

from visual_depth.config.files import DEMO, load_config
from visual_depth.errors import InputError
from visual_depth.locks import lock
from visual_depth.store import parquet, replies
from visual_depth.store.identity import model_key
from visual_depth.study.experiment import Experiment
from visual_depth.study.model import OnModel
from visual_depth.study.reuse import EARLIER, UNFINISHED, Reusable
from visual_depth.study.study import Study
from visual_depth.workflow.jobs import Jobs
from visual_depth.workflow.migrate import migrate
from visual_depth.workflow.preflight import check_config
from visual_depth.workflow.sharing import Needs, needs_of_others, record_needs
from visual_depth.workflow.status import NAMED_BY_VERSION, why_superseded
from visual_depth.workflow.work import WorkLeft

DAMAGED = "cache/damaged"
RESULT_FOLDERS = ("models", "samples", "activations", "measurements", "generations", "adapters", "scores", "costs")
FILES_SHOWN = 10
Pairs = set[tuple[str, ...]]


@dataclass(frozen=True)
class Leftover:
    kind: str
    path: Path
    bytes: int
    kept_keys: frozenset[str] = frozenset()
    """The keys of the replies that are still needed, if this is a file of replies."""

    def free(self) -> None:
        if self.kept_keys:
            replies.keep_only(self.path, self.kept_keys)
        else:
            self.path.unlink(missing_ok=True)


def leftovers(jobs: Jobs, scratch: Path, others: Sequence[Needs]) -> list[Leftover]:
    left, asking = WorkLeft(jobs, scratch), [job for job in jobs.of_kind(Experiment) if job.reply_folder.is_dir()]
    for job in asking:
        if not job.input("models").exists():  # Without its pinned revision, none of a model's replies would be known.
            raise InputError(f"{job.input('models')} is missing: run the study before you clean it")
    files, pairs = {name for each in others for name in each.files}, {pair for each in others for pair in each.pairs}
    return [
        *_results(jobs, files),
        *_replies(left, asking, pairs),
        *_features(left, pairs),
        *_interrupted_and_damaged(left, bool(others)),
    ]


def _ours(root: Path, *folders: str) -> Iterator[tuple[Path, dict[str, Any]]]:
    for path in sorted(path for folder in folders for path in (root / folder).rglob("[!.]*.parquet")):
        with suppress(InputError):
            yield path, parquet.read_footer(path).provenance


def _whole(kind: str, path: Path) -> Leftover:
    return Leftover(kind, path, path.stat().st_size)


def _results(jobs: Jobs, of_others: set[str]) -> Iterator[Leftover]:
    for path, provenance in _ours(jobs.root, *RESULT_FOLDERS, "searches", "tables", "cache/receipts"):
        if (name := path.relative_to(jobs.root).as_posix()) not in jobs.by_output and name not in of_others:
            attached = (Path(os.path.normpath(path.parent / each)) for each in provenance.get("attachments", ()))
            yield from (_whole("results that it does not make", file) for file in (path, *attached) if file.exists())


def _replies(left: WorkLeft, asking: list[Experiment], of_others: Pairs) -> Iterator[Leftover]:
    """Yields the replies that the config will not ask for. A server may come to serve an earlier model again."""
    weights = {job.reply_folder: None if job.served else left.weights(job) for job in asking}
    stores = {job.reply_folder: job.store(known) for job in asking if (known := weights[job.reply_folder])}
    open_ended = {job.reply_folder for job in asking if not left.knows_keys(job)}
    wanted: dict[Path, set[str]] = defaultdict(set)
    for job in (job for job in asking if job.reply_folder not in open_ended):
        wanted[job.reply_folder].update(replies.plain(left.keys(job)))
    for path, provenance in _ours(left.jobs.root, replies.FOLDER):
        may_serve = path.parent in weights and (path.parent not in stores or stores[path.parent].holds(provenance))
        if path.parts[-3:-1] in of_others or (may_serve and path.parent in open_ended):
            continue
        with suppress(OSError, ValueError):  # A damaged file is for `audit`.
            keys = pq.read_table(path, columns=["key"])["key"].to_pylist()
            kept = wanted[path.parent].intersection(keys) if may_serve else set()
            if unwanted := sum(key not in kept for key in keys):
                size = path.stat().st_size * unwanted // len(keys)
                yield Leftover("replies that it does not ask for", path, size, frozenset(kept))


def _features(left: WorkLeft, of_others: Pairs) -> Iterator[Leftover]:
    weights = [(job, left.weights(job)) for job in left.jobs.of_kind(OnModel) if not job.served]
    in_use = {(job.dataset, model_key({**known, **vars(job.loading)})) for job, known in weights if known}
    of_others = of_others | {(job.model, job.dataset) for job, known in weights if not known}
    for path, provenance in _ours(left.jobs.root, *(f"cache/{kind}" for kind in NAMED_BY_VERSION)):
        (identity,) = provenance["models"].values()
        serves = {(name.removesuffix(" (training)"), model_key(identity)) for name in provenance["datasets"]}
        is_shared = any((path.parent.name, dataset) in of_others for dataset, _ in serves)
        if why_superseded(provenance) or not (is_shared or serves & in_use):
            yield _whole("image features and self-checks that it does not read", path)


def _interrupted_and_damaged(left: WorkLeft, is_shared: bool) -> Iterator[Leftover]:
    """Yields damaged files, drafts, checkpoints and results that were set aside.

    The last two stay until the jobs that may want them have run.
    """
    root, finished = left.jobs.root, all(map(left.freshness.is_settled, left.jobs.of_kind(Reusable)))
    folders = [root / name for name in (DAMAGED, *((EARLIER, UNFINISHED) if finished and not is_shared else ()))]
    for path in [*folders, *root.rglob(".*.draft")]:
        for file in [path, *path.rglob("*")]:
            if file.is_file():
                yield _whole("remains of damaged files and interrupted jobs", file)


def clean(config: Path | None, yes: bool) -> None:
    study = Study(load_config(config))
    check_config(study)
    jobs = Jobs(study)
    if not jobs.root.is_dir():
        raise InputError(f"{jobs.root} is not a folder")
    with lock(jobs.root):
        _clean(jobs, config, yes)


def _clean(jobs: Jobs, config: Path | None, yes: bool) -> None:
    migrate(jobs.root)  # A shard that goes may hold replies that are still wanted.
    others = needs_of_others(record_needs(jobs, config or DEMO))
    for other in others:
        print(f"What {other.config} needs is kept. If that study is over, delete {other.record} and clean again.")
    with TemporaryDirectory() as scratch:
        found = leftovers(jobs, Path(scratch), others)
    if not found:
        print(f"{config or 'The demo'} needs all {'else ' * bool(others)}that is in {jobs.root}.")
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
