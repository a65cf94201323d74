"""Defines the config's sections, and the spellings that each of them accepts."""

import math
import re
from collections.abc import Mapping
from fractions import Fraction
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveFloat, PositiveInt, model_validator

from visual_depth.errors import InputError, nearest
from visual_depth.names import Minimise, Task

AnyCase = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
OneOrMany = BeforeValidator(
    lambda value: [part.strip() for part in str(value).split(",")] if isinstance(value, str | int) else value
)


def plain_key(key: object) -> str:
    return str(key).strip().lower().replace("-", "_")


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True, use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        values = {plain_key(key): value for key, value in given.items()}
        unknown = [
            f"unknown key '{key}'; the nearest valid key is '{nearest(key, cls.model_fields)}'"
            for key in values
            if key not in cls.model_fields
        ]
        if unknown:
            raise ValueError("; ".join(unknown))
        # A key left empty in YAML means its default.
        return {key: value for key, value in values.items() if value is not None}


def _parse_cut(cut: Any) -> int | str:
    text = str(cut).replace(" ", "")
    if re.fullmatch(r"\d+", text):
        return int(text)
    if re.fullmatch(r"\d+(\.\d+)?%", text) and float(text[:-1]) <= 100:
        return text
    raise ValueError(f"{cut!r} is neither a layer (12) nor a share of depth from '0%' to '100%'")


def _parse_cuts(given: Any) -> str | list[int | str]:
    cuts = given if isinstance(given, list | tuple) else str(given).split(",")
    if [str(cut).strip().lower() for cut in cuts] == ["all"]:
        return "all"
    if not cuts:
        raise ValueError("name at least one cut, or `all`")
    return [_parse_cut(cut) for cut in cuts]


Cuts = Annotated[str | list[int | str], BeforeValidator(_parse_cuts)]


def resolve_cuts(cuts: Cuts, layers: int) -> list[int]:
    """Returns the distinct layers that `cuts` names, in order. Shares round half up."""
    if cuts == "all":
        return list(range(layers + 1))
    resolved = {
        cut if isinstance(cut, int) else math.floor(Fraction(cut[:-1]) * layers / 100 + Fraction(1, 2)) for cut in cuts
    }
    if max(resolved) > layers:
        raise InputError(f"cut {max(resolved)} is beyond the model's depth of {layers} layers")
    return sorted(resolved)


AUTO = "auto"
# The key of an entry that, like `use`, is no parameter of its method.
DISTIL = "distil"


def _parse_entries(given: Any) -> list[dict[str, Any]] | None:
    if given is False or given == []:
        return None
    if isinstance(given, str):
        given = given.split(",")
    return [_parse_entry(entry) for entry in (given if isinstance(given, list) else [given])]


def _parse_entry(given: Any) -> dict[str, Any]:
    entry = {"use": given} if isinstance(given, str) else given
    if not isinstance(entry, Mapping) or not isinstance(entry.get("use"), str):
        raise ValueError(
            f"{given!r} is neither `auto`, a method's name nor an entry such as {{use: FastV, share: 0.5}}"
        )
    entry = {**entry, "use": AUTO if plain_key(entry["use"]) == AUTO else entry["use"].strip()}
    if entry.get(DISTIL) is None:  # A key left empty means its default.
        entry.pop(DISTIL, None)
    elif not isinstance(entry[DISTIL], bool):
        raise ValueError(f"`{DISTIL}` is true or false, not {entry[DISTIL]!r}")
    if entry["use"] == AUTO and (others := entry.keys() - {"use", DISTIL}):
        raise ValueError(f"`auto` takes no parameter such as '{min(map(str, others))}'")
    return entry


MethodEntries = Annotated[
    list[dict[str, Any]] | None,
    BeforeValidator(_parse_entries, json_schema_input_type=str | list[str | dict[str, Any]] | None),
]


Share = Annotated[float, Field(gt=0, le=1)]
QUARTERS: Cuts = ["25%", "50%", "75%"]


class Geometry(Section):
    keep_activations: bool = True
    """If false, each shard of activations is deleted once it is measured."""
    tolerance: Share = 0.1
    """A metric has stabilised once it stays within this share of its median over the remaining states."""


class Truncation(Section):
    cuts: Cuts = "all"
    """The cuts to try: `all`, or a list of layers (12) and shares of depth ("50%", rounded half up)."""


class Substitution(Section):
    step: PositiveInt = 4
    """Every `step`-th state is a source and a target, and the last state always is."""
    controls: bool = True
    """Whether the controls `keep_last`, `keep_sink` and `wrong_donor` run on the grid too."""


class Training(Section):
    loss: Annotated[Literal["cross_entropy", "kl"], AnyCase] = "cross_entropy"
    """`cross_entropy` trains on base's greedy tokens, and `kl` on base's whole distribution at those tokens."""
    rank: PositiveInt = 16
    """The rank of the LoRA adapters."""
    alpha: PositiveInt = 32
    """The scaling factor alpha of the LoRA adapters."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.05
    """The dropout rate of the LoRA adapters."""
    learning_rate: PositiveFloat = 2e-4
    """AdamW's learning rate, held constant."""
    epochs: PositiveInt = 3
    """The number of passes over the training samples."""
    batch_size: PositiveInt = 8
    """The number of samples per optimiser step."""
    micro_batch_size: PositiveInt = 4
    """The number of samples per forward pass. Gradients accumulate up to `batch_size`."""
    gradient_checkpointing: bool = False
    """If true, each layer is computed again in the backward pass, which saves memory. By default only those
    layers are that would exceed the model's `memory_gb`."""


class Recovery(Training):
    cuts: Cuts = QUARTERS
    """One adapter is trained per cut, and one at cut 0 as a control. Decoding and cost use these cuts too."""
    max_target_tokens: PositiveInt = 128
    """An adapter is trained on at most this many tokens of each of base's replies."""


class Decoding(Section):
    repeats: PositiveInt = 3
    """How often each strategy that samples is repeated, with another seed each time."""
    beams: Annotated[int, Field(ge=2)] = 4
    """The width of the beam search."""
    top_p: Share = 0.9
    """The probability mass that nucleus sampling draws from."""
    top_k: PositiveInt = 50
    """The number of tokens that top-k sampling draws from."""
    temperature: PositiveFloat = 0.7
    """The temperature of temperature sampling. The other strategies use 1."""


class Cost(Section):
    timed_samples: PositiveInt = 30
    """The most timed replies for a setting, or four times as many while it is unclear whether it saves enough."""


class Reasoning(Section):
    cuts: Cuts = QUARTERS
    """The cuts at which chains are tried, written as for `truncation`."""
    staged: bool = True
    """If true, we write each section's opening tag. If false, the model writes the whole chain freely."""
    section_tokens: PositiveInt = 32
    """The most tokens that the summary, the caption and the reasoning may each take."""


class Scoring(Section):
    embedder: str = "sentence-transformers/all-MiniLM-L6-v2"
    """The sentence-transformers model behind `semantic_similarity`: a Hub id or a folder."""


class SearchOptions(Section):
    minutes: Annotated[float, Field(ge=0)] | None = None
    """A search stops with its best answer within one reply of this time, over all its runs. By default it has none."""
    models: Annotated[list[str], OneOrMany] | None = None
    """The names of the models whose settings are searched. By default, all of them."""
    datasets: Annotated[list[str], OneOrMany] | None = None
    """The names of the datasets on which the search runs. By default, all of them."""


class Recommendation(Section):
    retain: Share = 0.95
    """The share of base's quality that a cut or a setting must keep."""
    confidence: Annotated[float, Field(ge=0.5, lt=1)] = 0.95
    """The confidence level of a confirmation. At 0.95, a bad setting is confirmed at most 5% of the time."""
    minimise: Annotated[Minimise, AnyCase] = "latency"
    """The cost that the best setting minimises: `latency`, `throughput` or `flops`, or on a server `tokens` or `money`.

    `throughput` seeks the most replies a second with the model's `in_flight` requests at once.
    """
    every_subset: bool = False
    """If true, a setting must be confirmed to keep `retain` in each subset and each field, as well as overall."""
    hourly_rate: PositiveFloat | None = None
    """The cost of an hour of the machine that runs the model, from which the cost of 1,000 requests follows."""
    metric: str | dict[Annotated[Task, AnyCase], str] | None = None
    """The measure of quality: a metric, a `module:function` or a `file.py:function`, or one of these per task."""
    vtw_threshold: PositiveFloat = 0.003
    """The most `first_token_kl` that [VTW's rule](decisions.md#the-recommended-cut) allows a cut."""
