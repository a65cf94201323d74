"""Finding a checkpoint, on disk or on the Hub, without loading it."""

import json
import re
from pathlib import Path
from typing import Any

from visual_depth.errors import InputError

# Not the ONNX, TensorFlow and pickled copies that many repositories also hold.
NEEDED_FILES = ["*.json", "*.safetensors", "*.txt", "*.jinja", "*.model"]


def local_folder(source: str) -> Path | None:
    """The folder that `source` names, or None if it is a Hub id."""
    path = Path(source).expanduser()
    if path.is_dir():
        return path
    if path.exists() or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", source):
        raise InputError(f"model '{source}' is neither a folder nor a Hub id such as owner/name")
    return None


def fetch(source: str, revision: str | None, patterns: list[str] = NEEDED_FILES) -> Path:
    """A folder with the checkpoint's files. One from the Hub is named after its commit."""
    if folder := local_folder(source):
        return folder
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(source, revision=revision, allow_patterns=patterns))
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
        raise InputError(f"model '{source}' is not a local folder, and the Hub did not give it: {cause}") from None


def read_config(source: str, revision: str | None) -> dict[str, Any]:
    path = _config_path(source, revision)
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        raise InputError(f"model '{source}' has no config.json: it is not a transformers checkpoint") from None
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None


def _config_path(source: str, revision: str | None) -> Path:
    if folder := local_folder(source):
        return folder / "config.json"
    from huggingface_hub import try_to_load_from_cache

    # The workflow asks at every start, so a copy on disk spares it the network.
    cached = try_to_load_from_cache(source, "config.json", revision=revision)
    return Path(cached) if isinstance(cached, str) else fetch(source, revision, ["config.json"]) / "config.json"
