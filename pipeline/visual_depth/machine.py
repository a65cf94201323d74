"""Describes this machine, and finds how much memory this process may use.

psutil sees the whole machine, and not the limit of SLURM or a container.
"""

import os
import platform
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

OWN_GROUPS, GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# In cgroups 2 and 1: the folder, the files of the limit and of the use, and the counts of what could be freed.
LAYOUTS = {
    "": ("", "memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": (
        "memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}


def hardware() -> str:
    """Describes the CPU and the memory in words, without the machine's name."""
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    return f"{named[1] if named else platform.machine()}, {os.cpu_count()} cores, {total_memory() / 2**30:.0f} GB"


def total_memory() -> int:
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _limits())])


def available_memory() -> int:
    return max(0, min([psutil.virtual_memory().available, *(limit - used for limit, used in _limits())]))


def _limits() -> Iterator[tuple[int, int]]:
    """Yields each memory limit with the bytes of it that are in use. Some clusters enforce theirs without cgroups."""
    per_node, per_cpu, cpus = (
        int(os.environ.get(f"SLURM_{name}") or 0) for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")
    )
    if megabytes := per_node or per_cpu * cpus:
        yield megabytes << 20, psutil.Process().memory_info().rss
    for line in OWN_GROUPS.read_text().splitlines() if OWN_GROUPS.exists() else ():
        _, controllers, place = line.split(":", 2)
        for root, limit, use, reclaimable in (LAYOUTS[name] for name in controllers.split(",") if name in LAYOUTS):
            own = Path(place.lstrip("/"))
            for folder in (GROUPS / root / each for each in (own, *own.parents)):
                with suppress(OSError, ValueError):  # It is not mounted here, or its limit is "max".
                    most, used = (int((folder / name).read_text()) for name in (limit, use))
                    yield most, used - _cached(folder, reclaimable)


def _cached(folder: Path, names: tuple[str, ...]) -> int:
    with suppress(OSError):
        counts = (line.split() for line in (folder / "memory.stat").read_text().splitlines())
        return sum(int(count) for name, count in counts if name in names)
    return 0
