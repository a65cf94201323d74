"""The settings that change the weights: another precision, or another model."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from visual_depth.errors import InputError
from visual_depth.families.checkpoint import check_holds_weights, local_folder, read_config, version_of
from visual_depth.families.registry import check_quantization, family_of
from visual_depth.files import without_home
from visual_depth.methods.method import Method, OtherModel, Variant
from visual_depth.methods.on_server import VERBATIM, Fields

CHOICES = {"dtype": ("float32", "bfloat16", "float16"), "tower": ("int8",), "decoder": ("nf4",)}


@dataclass(frozen=True)
class Precision(Method):
    """The model runs in another precision: all of it in a `dtype`, its `tower` in `int8`, or its `decoder` in `nf4`.

    The int8 tower needs an x86 CPU, and `nf4` needs the extra of that name.
    """

    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    tower: Literal["int8"] | None = None
    decoder: Literal["nf4"] | None = None

    def __post_init__(self) -> None:
        if not self._given:
            raise InputError("Precision needs a `dtype`, a `tower` or a `decoder`")
        for name, value in self._given.items():
            if value not in CHOICES[name]:
                raise InputError(f"{self.label}: `{name}` is {' or '.join(CHOICES[name])}")

    @classmethod
    def settings(cls, layers: int) -> list[Method]:
        return [cls(dtype="bfloat16"), cls(tower="int8")]

    @property
    def _given(self) -> dict[str, Any]:
        return {name: value for name in CHOICES if (value := getattr(self, name)) is not None}

    @property
    def label(self) -> str:
        return f"Precision({', '.join(f'{name}={value!r}' for name, value in self._given.items())})"

    def model_variant(self) -> Variant:
        return Variant(**self._given)


@dataclass(frozen=True)
class Model(Method):
    """Another local model answers, in base's dtype and on base's device. `source` is a Hub id or a folder.

    It gets base's `processor` options, unless it is given its own. Making the setting fills in `pinned` and `folder`,
    so that it names the weights as they are then, and no reply of other weights is ever taken for its own.
    """

    source: str
    revision: str | None = None
    processor: Mapping[str, Any] | None = field(default=None, metadata=VERBATIM)
    _: KW_ONLY
    pinned: Mapping[str, str] | None = field(default=None, metadata=VERBATIM)
    """The Hub's commit, or the fingerprint of the folder's files."""
    folder: str | None = field(default=None, repr=False, compare=False)
    """The absolute path of a local model. Its stored replies outlast a move."""

    def __post_init__(self) -> None:
        if not isinstance(self.source, str | Path) or not isinstance(self.revision, str | None):
            raise InputError(f"Model({self.source!r}): `source` and `revision` are texts")
        source, pinned, folder = str(self.source), self.pinned, self.folder
        if pinned is None:
            family_of(read_config(source, self.revision), source)
            check_holds_weights(source)
            pinned = version_of(source, self.revision)
            folder = str(found.resolve()) if (found := local_folder(source)) else None
        vars(self).update(
            source=without_home(source),
            processor=None if self.processor is None else Fields.of(self.processor, "the `processor` of Model"),
            pinned=Fields.of(pinned, "the `pinned` of Model"),
            folder=without_home(folder),
        )

    @property
    def label(self) -> str:
        given = {"revision": self.revision, "processor": self.processor}
        more = "".join(f", {name}={value!r}" for name, value in given.items() if value is not None)
        return f"Model({self.source!r}{more})"

    def model_variant(self) -> Variant:
        return Variant(OtherModel(self.folder or self.source, self.pinned or Fields(), self.processor))


class LoadOptions(NamedTuple):
    """The arguments with which `load_model` loads a local model. Before that, `dtype` and `device` may be `auto`."""

    source: str
    revision: str | None = None
    base_revision: str | None = None
    dtype: str = "auto"
    device: str = "auto"
    processor: Mapping[str, Any] = {}
    quantization: str | None = None

    def under(self, variant: Variant) -> "LoadOptions":
        """Returns the options that load a variant of this model. Another model is quantised only if that is asked."""
        own = self
        if other := variant.model:
            processor = self.processor if other.processor is None else other.processor
            revisions = other.pinned.get("revision"), other.pinned.get("base_revision")
            own = LoadOptions(other.source, *revisions, self.dtype, self.device, processor)
        return own._replace(dtype=variant.dtype or own.dtype, quantization=variant.decoder or own.quantization)


def why_no_variant(variant: Variant, base: LoadOptions) -> str | None:
    """Returns the reason why a variant would equal base, or cannot run as base is loaded, or None if it can run."""
    own = base.under(variant)
    if variant.dtype == base.dtype:
        return f"base runs in {base.dtype} already"
    if variant.dtype in ("float32", "bfloat16") and base.dtype == "auto":
        return f"base's dtype is `auto`, which may come to {variant.dtype} too; give the model a `dtype`"
    if variant.tower and own.device == "cuda":
        return "torch has a fast int8 kernel only for a CPU; give the model `device: cpu`"
    if variant.tower and own.dtype == "float16":
        return "the int8 tower needs a model in float32 or bfloat16"
    if variant.decoder:
        config = read_config(own.source, own.revision)
        if config.get("quantization_config") or (base.quantization and not variant.model):
            return "the decoder's weights are in 4 bits already"
        try:
            check_quantization(config, variant.decoder, own.source)
        except InputError as error:
            return str(error)
    is_loaded_alike = (own.dtype, own.processor, own.quantization) == (base.dtype, base.processor, base.quantization)
    if variant.model and is_loaded_alike and variant.model.pinned == version_of(*base[:3]):
        return "it names base's own weights"
    return None


def with_processor_hint(error: InputError) -> str:
    """Returns the message of another model's error, with the remedy if a processor option caused it."""
    hint = ". It gets base's processor options unless it has its own, which may be `processor: {}`"
    return str(error) + hint * str(error).startswith("processor:")
