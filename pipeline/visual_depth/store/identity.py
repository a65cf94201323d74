"""Identifies all of a model that a reply depends on: its weights, how they are loaded, and their dtype and device.

An adapter or an export stores this identity in its record, with the setting that it belongs to.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

from visual_depth.errors import InputError
from visual_depth.families.checkpoint import base_of, checkpoint_files, local_folder, locate
from visual_depth.files import digest_of, fingerprint

# A footer's entry under `models`. The keys of `pinned` say which weights; `processor` and `quantization` how
# they are loaded; `dtype` and `device` how they run. A loaded model adds the `signature` of the weights it holds,
# and under `inputs` the fingerprint of its processor. A served one has its `endpoint`, and under `servers` what is
# known of its own server and of those that its settings ask.
Identity = Mapping[str, Any]
RESIDUAL = "residual"
"""The key of the residual stream's dtype, which a model states if it runs in bfloat16 on a CPU."""
RECORD = "visual_depth.json"
RECORD_VERSION = 2


def pinned(source: str, revision: str | None = None, base_revision: str | None = None) -> Identity:
    """Identifies a Hub model by its commit, and a local one by its files. It downloads the model."""
    checkpoint = locate(source, revision, base_revision)
    folder = checkpoint.adapter or checkpoint.weights
    if local_folder(source):
        weights = {"source": str(folder.resolve()), "revision": None, "fingerprint": weights_fingerprint(source)}
    else:
        weights = {"source": source, "revision": folder.name}
    if (base := base_of(folder)) and not local_folder(base.source):
        weights["base_revision"] = checkpoint.weights.name
    return weights


def weights_fingerprint(source: str) -> str | None:
    """Returns the hash of a local checkpoint's files, or None for a Hub id."""
    return fingerprint(checkpoint_files(source))


def model_key(identity: Identity) -> str:
    """Hashes the weights and how they are loaded, but not the dtype, the device or a local model's path."""
    weights = identity.get("fingerprint") or [identity["source"], identity["revision"]]
    return digest_of([weights, identity.get("base_revision"), identity["processor"], identity.get("quantization")])


def servers_key(identity: Identity, *facts: str) -> list[object]:
    """Returns these facts about each of a served model's servers, to add to a key. It is empty for other models."""
    return [[name, *map(server.get, facts)] for name, server in sorted(identity.get("servers", {}).items())]


class Arithmetic(NamedTuple):
    """The dtype and the kind of device that `auto` resolved to. Replies that differ in these are never mixed."""

    dtype: str
    device: str

    @classmethod
    def of(cls, identity: Identity) -> Self:
        return cls(identity["dtype"], identity["device"] if identity["device"] in ("cpu", "auto") else "cuda")


def is_superseded(identity: Identity) -> bool:
    """Says whether an identity is that of a CPU's bfloat16 from before the tuned path, which rounded differently."""
    return Arithmetic.of(identity) == ("bfloat16", "cpu") and RESIDUAL not in identity


def dtype_name(dtype: object) -> str:
    """Returns a torch dtype's name as a config spells it."""
    return str(dtype).removeprefix("torch.")


def write_record(folder: Path, **fields: Any) -> None:
    (folder / RECORD).write_text(json.dumps({"format_version": RECORD_VERSION, **fields}, indent=2))


def read_record(folder: Path) -> dict[str, Any]:
    try:
        record = json.loads((folder / RECORD).read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{folder} has no readable {RECORD}: {error}") from None
    if record["format_version"] > RECORD_VERSION:
        raise InputError(f"{folder} was written by a newer visual-depth: upgrade to read it")
    return record
