"""Tracks the files that a user's own code reads, such as its data and the modules that it imports.

Results depend on them.

They are noted as Python opens them, since no reading of the code could find a name that it computes.
"""

import os
import re
import site
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from importlib.util import source_from_cache
from pathlib import Path
from typing import Any

from visual_depth.files import file_digest, stamp

# Libraries, and the system's own files.
NOT_THE_USERS = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
NOT_THE_USERS += [str(Path(__file__).parents[1]), "/proc", "/sys", "/dev", "/etc", "/usr/lib", "/usr/share"]
# Compiled libraries open these without Python's knowing, so they are found by their names.
NATIVELY_READ = re.compile(r"""["']([^"'\n]+\.(?:safetensors|parquet|arrow|h5|onnx))["']""")

_code: set[str] = set()
_read: dict[Path, str] = {}
_written: set[Path] = set()


def watch(files: Iterable[Path]) -> None:
    """Starts recording the files that are opened while the code in these files runs."""
    if not _code:
        sys.addaudithook(_on_event)
    _code.update(map(str, files))


def note_named(text: str, folder: Path) -> None:
    for name in NATIVELY_READ.findall(text):
        for place in (folder, Path()):
            _note(place / os.path.expanduser(name))  # noqa: PTH111 (Path's raises on an unknown user)


def files_read() -> dict[str, str]:
    """Returns each file that was read, with its hash, except the watched code and the files that it wrote.

    The code is hashed separately, and what it writes is not an input.
    """
    return {
        str(path): digest for path, digest in dict(_read).items() if path not in _written and str(path) not in _code
    }


def changed_file(read: Mapping[str, str]) -> str | None:
    return next((name for name, digest in read.items() if _digest_of(Path(name)) != digest), None)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and not isinstance(arguments[0], int) and _is_called_by_watched_code():
        name = os.fsdecode(arguments[0])
        with suppress(ValueError):
            name = source_from_cache(name)
        if arguments[2] & os.O_ACCMODE == os.O_RDONLY:
            _note(Path(name))
        else:
            _written.add(Path(name).resolve())


def _is_called_by_watched_code() -> bool:
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code is _digest_of.__code__:
            return False
        if frame.f_code.co_filename in _code:
            return True
    return False


def _note(path: Path) -> None:
    path = path.resolve()
    if not any(map(path.is_relative_to, NOT_THE_USERS)) and (digest := _digest_of(path)):
        _read[path] = digest


def _digest_of(path: Path) -> str | None:
    with suppress(OSError):
        return _digest(path, stamp(path)) if path.is_file() else None
    return None


@cache
def _digest(path: Path, _stamp: str) -> str:
    return file_digest(path)
