"""Shares this machine's GPUs among the jobs that run on it. It imports no torch, as CUDA must not have started."""

import logging
import os
import shutil
import subprocess
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path

from filelock import BaseFileLock

from visual_depth.locks import acquired

logger = logging.getLogger(__name__)

FIRST_CAPABILITY_WITH_BFLOAT16 = 8
# A lock ends when nothing refers to it any longer.
_held: dict["Gpu", BaseFileLock] = {}


@dataclass(frozen=True)
class Gpu:
    name: str  # As CUDA_VISIBLE_DEVICES names it.
    uuid: str
    gigabytes: float  # 0 where the driver does not tell.
    has_bfloat16: bool


def visible() -> list[Gpu]:
    """Returns the GPUs that CUDA_VISIBLE_DEVICES allows, whether the user or SLURM set it."""
    cards = _cards()
    allowed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if allowed is None or not cards:
        return cards
    # CUDA reads the list up to the first entry that names no GPU.
    return list(filter(None, takewhile(bool, (_named(name.strip(), cards) for name in allowed.split(",")))))


def claim(count: int) -> None:
    """Narrows this process to `count` GPUs that no other job has, until it ends. Waits for them if need be."""
    gpus = visible() if count else []
    if len(gpus) < 2:
        return
    count = min(count, len(gpus))
    if not (held := _lock(gpus, count)):
        logger.info("Waiting for %d of this machine's %d GPUs, which other jobs hold.", count, len(gpus))
        while not (held := _lock(gpus, count)):
            time.sleep(1)
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpu.name for gpu in held)


def _lock(gpus: list[Gpu], count: int) -> list[Gpu]:
    """Locks `count` GPUs or none, so that two jobs never deadlock. The locks end with the process, even on SIGKILL."""
    for gpu in gpus:
        path = Path(tempfile.gettempdir(), f"visual-depth-{os.getuid()}-{gpu.uuid.replace('/', '-')}.lock")
        if lock := acquired(path):
            _held[gpu] = lock
        if len(_held) == count:
            return list(_held)
    while _held:
        _held.popitem()[1].release()
    return []


def _cards() -> list[Gpu]:
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=uuid,memory.total,compute_cap", "--format=csv,noheader,nounits"]
    answer = subprocess.run(query, capture_output=True, text=True)
    rows = [line.split(", ") for line in answer.stdout.splitlines() if line.startswith("GPU-")]
    return [
        Gpu(uuid, uuid, _number(mebibytes) * 2**20 / 1e9, _number(capability) >= FIRST_CAPABILITY_WITH_BFLOAT16)
        for uuid, mebibytes, capability in rows
    ]


def _named(name: str, cards: list[Gpu]) -> Gpu | None:
    if name.startswith("GPU-"):
        return next((card for card in cards if card.uuid.startswith(name)), None)
    weakest = min(card.gigabytes for card in cards), all(card.has_bfloat16 for card in cards)
    if name.startswith("MIG-"):  # A process can use only one slice, whatever its size.
        return Gpu(name, name, *weakest)
    if not name.isdecimal() or int(name) >= len(cards):
        return None
    card = cards[int(name)]
    # CUDA numbers unlike cards fastest first, and nvidia-smi by their place on the bus.
    same_order = os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    return replace(card, name=name) if same_order else Gpu(name, card.uuid, *weakest)


def _number(field: str) -> float:
    with suppress(ValueError):
        return float(field)
    return 0.0  # "[N/A]"
