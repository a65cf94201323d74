"""Locks that keep processes apart, also on a file system without `flock`, such as many Lustre mounts."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLock, Timeout

from visual_depth.errors import InputError


def acquired(path: Path, seconds: float = 0) -> BaseFileLock | None:
    """Returns the lock on `path`, for the caller to release, or None if another held it for so many `seconds`.

    It ends with its process. Without `flock` it is a file, which only a process on the same machine can tell is stale.
    """
    try:
        # The library's own fallback deletes the file at `path`, even if that is another process's lock.
        return _taken(FileLock(path, thread_local=False, fallback_to_soft=False), seconds)
    except OSError:  # A stale file is removed by the first attempt, so there must be time for a second.
        return _taken(SoftFileLock(soft_path(path), thread_local=False), max(seconds, 0.2))


def _taken(lock: BaseFileLock, seconds: float) -> BaseFileLock | None:
    try:
        lock.acquire(seconds, poll_interval=0.005)
    except Timeout:
        return None
    return lock


@contextmanager
def held(path: Path, if_taken: str, seconds: float = 0) -> Iterator[None]:
    """Holds the lock on `path`, or raises the error `if_taken`."""
    if not (lock := acquired(path, seconds)):
        stale = f". If none is, delete {soft_path(path)}" * soft_path(path).exists()
        raise InputError(if_taken + stale)
    try:
        yield
    finally:
        lock.release()


def lock(results: Path) -> AbstractContextManager[None]:
    """Keeps every other writer out of a results folder."""
    advice = "wait for it to end, or give this study other `results`"
    return held(results / ".lock", f"a run is writing to {results}: {advice}")


def soft_path(path: Path) -> Path:
    """Returns the file that stands for the lock on `path` where there is no `flock`."""
    return path.with_name(f"{path.name}.held")
