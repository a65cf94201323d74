"""Loads the user's own code, which a config names as `file.py:name` or `module:name`."""

import ast
import hashlib
import importlib
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from visual_depth.config import reads
from visual_depth.errors import InputError


def load(source: str) -> ModuleType:
    """Imports a file or a module. A file gives the same module until it is edited, so its classes compare equal."""
    try:
        if source.endswith(".py"):
            return _run(Path(source).expanduser().resolve())
        _add_to_path(Path.cwd())
        if (spec := find_spec(source)) and spec.origin:
            _watch(Path(spec.origin), spec.parent)
        return importlib.import_module(source)
    except (Exception, SystemExit) as error:
        raise InputError(f"cannot load '{source}': {type(error).__name__}: {error}") from error


def _run(file: Path) -> ModuleType:
    """Executes a file from its source, since a cached .pyc can miss an edit that was made within the same second."""
    text = file.read_bytes()
    name = f"{file.stem}_{hashlib.sha256(bytes(file) + text).hexdigest()[:12]}"
    if name not in sys.modules:
        _add_to_path(file.parent)
        _watch(file, None)
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(file)
        try:
            exec(compile(text, file, "exec", dont_inherit=True), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _watch(file: Path, package: str | None) -> None:
    reads.watch([file, *(files := _with_imports(file, package))])
    for each in files:
        reads.note_named(each.read_text("utf-8", "replace"), each.parent)


def _add_to_path(folder: Path) -> None:
    """Adds a folder to the end of `sys.path`, so that a user's file never hides a library."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def source_hash(module: ModuleType) -> str:
    """Hashes a module's file and the user's files beside it that it imports, regardless of where they are."""
    digests = sorted(hashlib.sha256(each.read_bytes()).digest() for each in source_files(module))
    return hashlib.sha256(b"".join(digests)).hexdigest()[:20]


def source_files(module: ModuleType) -> set[Path]:
    if not module.__file__:
        raise InputError(f"'{module.__name__}' has no source file")
    return _with_imports(Path(module.__file__), module.__package__)


def _with_imports(file: Path, package: str | None) -> set[Path]:
    file, packages = file.resolve(), package.split(".") if package else []
    root, found, pending = file.parents[len(packages)], set[Path](), [file]
    # Beside an installed module lie other people's libraries.
    within = root.joinpath(*packages[:1] or [file.name]) if root.name in ("site-packages", "dist-packages") else root
    while pending:
        if (file := pending.pop()) not in found and file.is_relative_to(within) and file.is_file():
            found.add(file)
            pending += _imported_files(file, root)
    return found


def _imported_files(file: Path, root: Path) -> Iterator[Path]:
    with suppress(SyntaxError, ValueError):  # A compiled module, or one that would fail if it were ever imported.
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (each for alias in node.names for each in _files_along(root, alias.name))
            elif isinstance(node, ast.ImportFrom):
                start = file.parents[node.level - 1] if node.level else root
                yield from (each for alias in node.names for each in _files_along(start, node.module, alias.name))


def _files_along(place: Path, *names: str | None) -> Iterator[Path]:
    for part in ".".join(filter(None, names)).split("."):
        place /= part
        yield from filter(Path.is_file, (place.with_name(f"{part}.py"), place / "__init__.py"))
