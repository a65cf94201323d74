"""What a results folder holds that today's config no longer needs. A file that we did not write is never among it."""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from visual_depth.errors import InputError
from visual_depth.experiments import reuse
from visual_depth.experiments.shard import Shard
from visual_depth.spec.jobs import OnModel
from visual_depth.store import parquet, replies
from visual_depth.store.job import Job
from visual_depth.store.replies import ReplyStore, model_key
from visual_depth.store.versions import NAMED_BY_VERSION, is_superseded
from visual_depth.study.jobs import Jobs
from visual_depth.study.stock import Foresight

DAMAGED = "cache/damaged"
RESULT_FOLDERS = ("models", "samples", "activations", "measurements", "generations", "adapters", "scores", "costs")


@dataclass(frozen=True)
class Leftover:
    kind: str
    path: Path
    bytes: int
    kept_keys: frozenset[str] = frozenset()
    """Of a file of replies, those that are still asked for."""

    def free(self) -> None:
        if self.kept_keys:
            replies.keep_only(self.path, self.kept_keys)
        else:
            self.path.unlink(missing_ok=True)


def leftovers(jobs: Jobs, scratch: Path) -> list[Leftover]:
    foresight = Foresight(jobs, scratch)
    shards = [foresight.shard(job) for job in foresight.generating() if _has_replies(job)]
    for job in (shard.job for shard in shards):
        if not job.input("models").exists():  # Without its pinned revision, none of a model's replies would be known.
            raise InputError(f"{job.input('models')} is missing: run the study before you clean it")
    return [*_results(jobs), *_replies(jobs.root, shards), *_features(jobs, foresight), *_remains(jobs, foresight)]


def _has_replies(job: Job[OnModel]) -> bool:
    return (job.root / replies.FOLDER / job.settings.model / job.settings.dataset).is_dir()


def _ours(root: Path, *folders: str) -> Iterator[tuple[Path, dict[str, Any]]]:
    for path in sorted(path for folder in folders for path in (root / folder).rglob("[!.]*.parquet")):
        with suppress(InputError):
            yield path, parquet.read_footer(path).provenance


def _whole(kind: str, path: Path) -> Leftover:
    return Leftover(kind, path, path.stat().st_size)


def _results(jobs: Jobs) -> Iterator[Leftover]:
    for path, provenance in _ours(jobs.root, *RESULT_FOLDERS, "tables", "cache/receipts"):
        if path.relative_to(jobs.root).as_posix() not in jobs.by_output:
            attached = (Path(os.path.normpath(path.parent / name)) for name in provenance.get("attachments", ()))
            yield from (_whole("results that it does not make", file) for file in (path, *attached) if file.exists())


def _replies(root: Path, shards: list[Shard]) -> Iterator[Leftover]:
    stores: dict[Path, ReplyStore] = {shard.store.folder: shard.store for shard in shards}
    wanted: dict[Path, set[str]] = defaultdict(set)
    for shard in shards:
        wanted[shard.store.folder].update(shard.keys())
    for path, provenance in _ours(root, replies.FOLDER):
        with suppress(OSError, ValueError):  # A damaged file is for `audit`.
            keys = pq.read_table(path, columns=["key"])["key"].to_pylist()
            is_ours = path.parent in stores and stores[path.parent].holds(provenance)
            kept = wanted[path.parent].intersection(keys) if is_ours else set()
            if unwanted := sum(key not in kept for key in keys):
                size = path.stat().st_size * unwanted // len(keys)
                yield Leftover("replies that it does not ask for", path, size, frozenset(kept))


def _features(jobs: Jobs, foresight: Foresight) -> Iterator[Leftover]:
    on_model = [job for job in jobs.by_output.values() if isinstance(job.settings, OnModel)]
    in_use = {
        (job.settings.dataset, model_key(foresight.pinned(job), job.settings.loading)): job.settings.loading
        for job in on_model
    }
    for path, provenance in _ours(jobs.root, *(f"cache/{kind}" for kind in NAMED_BY_VERSION)):
        (facts,) = provenance["models"].values()
        datasets = {name.removesuffix(" (training)") for name in provenance["datasets"]}
        if is_superseded(provenance) or not any(
            dataset in datasets and facts["processor"] == loading.processor and model_key(facts, loading) == key
            for (dataset, key), loading in in_use.items()
        ):
            yield _whole("image features and self-checks that it does not read", path)


def _remains(jobs: Jobs, foresight: Foresight) -> Iterator[Leftover]:
    """Checkpoints and results that were set aside stay until the jobs that may want them have run."""
    root, pending = jobs.root, (job for job in jobs.by_output.values() if job.rule in reuse.RULES)
    finished = all(map(foresight.freshness.is_settled, pending))
    folders = [root / name for name in (DAMAGED, *((reuse.FOLDER, reuse.UNFINISHED) if finished else ()))]
    for path in [*folders, *root.rglob(".*.draft")]:
        for file in [path, *path.rglob("*")]:
            if file.is_file():
                yield _whole("remains of damaged files and interrupted jobs", file)
