"""Finding a checkpoint, on disk or on the Hub, without loading it."""

import json
import math
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from visual_depth.errors import InputError
from visual_depth.files import fingerprint

# Not the ONNX, TensorFlow and pickled copies that many repositories also hold.
NEEDED_FILES = ["*.json", "*.safetensors", "*.txt", "*.jinja", "*.model"]
ADAPTER_CONFIG = "adapter_config.json"
WHOLE_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")


def local_folder(source: str) -> Path | None:
    """Returns the folder that `source` names, or None if it is a Hub id."""
    path = Path(source).expanduser()
    if path.is_dir():
        return path
    if path.exists() or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", source):
        raise InputError(f"model '{source}' is neither a folder nor a Hub id such as owner/name")
    return None


def fetch(source: str, revision: str | None, patterns: list[str] = NEEDED_FILES) -> Path:
    """Returns a folder with the checkpoint's files, downloading if need be.

    One from the Hub is named after its commit.
    """
    if folder := local_folder(source):
        return folder
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class LateBar(tqdm):
        """A progress bar that appears late, so that files which are already here get none."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"delay": 2})

    try:
        return Path(snapshot_download(source, revision=revision, allow_patterns=patterns, tqdm_class=LateBar))
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
        failures = (error, error.__cause__)
        if any(getattr(getattr(each, "response", None), "status_code", None) in (401, 403) for each in failures):
            cause += (
                ". If the name is right, the model is gated or private: accept its terms on its page on the Hub, "
                "and then log in with `hf auth login`, or set HF_TOKEN"
            )
        raise InputError(f"model '{source}' is not a local folder, and the Hub did not give it: {cause}") from None


def has_weights_here(source: str, revision: str | None) -> bool:
    """Returns whether loading the model would download little or nothing."""
    folder = local_folder(source) or _config_path(source, revision).parent
    return any(any(folder.glob(pattern)) for pattern in (*WHOLE_WEIGHTS, "adapter_model.*"))


def count_parameters(source: str, revision: str | None, ask_the_hub: bool) -> int | None:
    """Counts a model's parameters from the headers of its weight files, or of its base's.

    It returns None if they are not here, and the Hub does not tell.
    """
    from huggingface_hub import get_safetensors_metadata, try_to_load_from_cache

    names = ("config.json", ADAPTER_CONFIG)
    cached = () if local_folder(source) else (try_to_load_from_cache(source, name, revision=revision) for name in names)
    if folder := local_folder(source) or next((Path(path).parent for path in cached if isinstance(path, str)), None):
        if (folder / ADAPTER_CONFIG).exists() and not (folder / "config.json").exists():
            return count_parameters(*_named_base(folder / ADAPTER_CONFIG), ask_the_hub)
        with suppress(OSError, ValueError, SafetensorError):  # Loading says what is wrong with them.
            if count := _parameters_in(folder):
                return count
    if ask_the_hub and not local_folder(source):
        with suppress(Exception):  # Its HTTP client's errors share no base class with its own.
            return _with_packed(get_safetensors_metadata(source, revision=revision).parameter_count.items())
    return None


def _parameters_in(folder: Path) -> int:
    """Counts the parameters in a folder's weight files, or returns 0 unless every shard is there."""
    index = folder / "model.safetensors.index.json"
    files = (
        {folder / name for name in _read_json(index)["weight_map"].values()}
        if index.exists()
        else folder.glob(WHOLE_WEIGHTS[0])
    )
    tensors = []
    for file in files:
        with safe_open(file, "numpy") as weights:
            slices = map(weights.get_slice, weights.keys())
            tensors += [(each.get_dtype(), math.prod(each.get_shape())) for each in slices]
    # A pickled file cannot be read without torch. At two bytes a weight, its size errs on the safe side.
    return _with_packed(tensors) or sum(file.stat().st_size for file in folder.glob(WHOLE_WEIGHTS[1])) // 2


def _with_packed(tensors: Iterable[tuple[str, int]]) -> int:
    """Sums the tensors' sizes, and counts each byte of a packed one as two 4-bit weights."""
    return sum(count * (2 if dtype == "U8" else 1) for dtype, count in tensors)


@dataclass(frozen=True)
class Checkpoint:
    """The folders that a model is loaded from."""

    weights: Path
    adapter: Path | None = None

    @property
    def processor(self) -> Path:
        return self.adapter if self.adapter and any(self.adapter.glob("*processor_config.json")) else self.weights


def locate(source: str, revision: str | None, base_revision: str | None = None) -> Checkpoint:
    """Returns a model's folders, and downloads what is not on disk. A peft adapter brings its base."""
    folder = fetch(source, revision)
    if not (base := base_of(folder)):
        return Checkpoint(folder)
    with _as_base_of(source):
        weights = fetch(base.source, base_revision or base.revision)
    return Checkpoint(weights, folder)


def checkpoint_files(source: str) -> list[Path]:
    """Returns a local model's files, with those of an adapter's local base.

    A Hub id has none, since its revision stands for its content.
    """
    if not (folder := local_folder(source)):
        return []
    patterns = [*NEEDED_FILES, "pytorch_model*.bin", "adapter_model.bin"]
    own = sorted(file for pattern in patterns for file in folder.glob(pattern))
    if not (base := base_of(folder)):
        return own
    with _as_base_of(source):
        return own + checkpoint_files(base.source)


def check_holds_weights(source: str) -> None:
    """Refuses a local folder without a file of weights."""
    if local_folder(source) and not any(file.suffix in (".safetensors", ".bin") for file in checkpoint_files(source)):
        raise InputError(f"{source} holds no weights")


def version_of(source: str, revision: str | None, base_revision: str | None = None) -> dict[str, str]:
    """Returns a folder's `fingerprint` or a Hub model's `revision`, and the `base_revision` of an adapter's Hub base.

    It downloads no weights. A branch means the commit that is on disk, if there is one.
    """
    folder, files = _config_path(source, revision).parent, fingerprint(checkpoint_files(source))
    version = {"fingerprint": files} if files else {"revision": folder.name}
    if (folder / ADAPTER_CONFIG).exists() and not (folder / "config.json").exists():
        base = _named_base(folder / ADAPTER_CONFIG)
        if not local_folder(base.source):
            version["base_revision"] = _config_path(base.source, base_revision or base.revision).parent.name
    return version


class Base(NamedTuple):
    source: str
    revision: str | None


def base_of(folder: Path) -> Base | None:
    """Returns the model that the peft adapter in `folder` was trained on, or None for no adapter or a whole model."""
    if not (folder / ADAPTER_CONFIG).exists() or any(any(folder.glob(pattern)) for pattern in WHOLE_WEIGHTS):
        return None
    if (folder / "visual_depth.json").exists():
        raise InputError(f"the adapter in {folder} was trained for one cut: run it with load_cut")
    if not any(folder.glob("adapter_model.*")):
        raise InputError(f"{folder} has an {ADAPTER_CONFIG}, but no adapter_model.safetensors")
    return _named_base(folder / ADAPTER_CONFIG)


def read_config(source: str, revision: str | None) -> dict[str, Any]:
    """Returns the content of a checkpoint's config.json, or for a peft adapter, of its base's."""
    path = _config_path(source, revision)
    if path.exists():
        return _read_json(path)
    if not (adapter := path.with_name(ADAPTER_CONFIG)).exists():
        hint = f", and its adapter's {ADAPTER_CONFIG} is missing" if any(path.parent.glob("adapter_model.*")) else ""
        raise InputError(f"model '{source}' has no config.json{hint}: it is not a transformers checkpoint")
    base = _named_base(adapter)
    with _as_base_of(source):
        if not (path := _config_path(*base)).exists():
            raise InputError(f"'{base.source}' has no config.json")
        return _read_json(path)


def _named_base(path: Path) -> Base:
    config = _read_json(path)
    if not config.get("base_model_name_or_path"):
        raise InputError(f"{path} names no base model: set its base_model_name_or_path")
    return Base(config["base_model_name_or_path"], config.get("revision"))


@contextmanager
def _as_base_of(source: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(
            f"model '{source}' is an adapter without its base: {error}. "
            f"Set base_model_name_or_path in its {ADAPTER_CONFIG}"
        ) from None


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None


def _config_path(source: str, revision: str | None) -> Path:
    if folder := local_folder(source):
        return folder / "config.json"
    from huggingface_hub import try_to_load_from_cache

    # The workflow asks at every start, so a copy on disk spares it the network.
    names = ["config.json", ADAPTER_CONFIG]
    for name in names:
        if isinstance(cached := try_to_load_from_cache(source, name, revision=revision), str):
            return Path(cached).with_name("config.json")
    return fetch(source, revision, names) / "config.json"
