"""Each stage's section of the config."""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from visual_depth.spec.cuts import Cuts
from visual_depth.spec.names import Task
from visual_depth.spec.section import AnyCase, Section

Share = Annotated[float, Field(gt=0, le=1)]
QUARTERS: Cuts = ["25%", "50%", "75%"]


class Geometry(Section):
    keep_activations: bool = True
    """If false, each shard of activations is deleted once it is measured."""
    tolerance: Share = 0.1
    """A metric has stabilised once it stays within this share of its median over the remaining states."""


class Truncation(Section):
    cuts: Cuts = "all"
    """`all`, or a list of layers (12) and shares of depth ("50%", rounded half up)."""


class Substitution(Section):
    step: PositiveInt = 4
    """Every `step`-th state is a source and a target, and the last state always is."""
    controls: bool = True
    """Whether the controls `keep_last`, `keep_sink` and `wrong_donor` run on the grid too."""


class Training(Section):
    loss: Annotated[Literal["cross_entropy", "kl"], AnyCase] = "cross_entropy"
    """`cross_entropy` trains on base's greedy tokens, and `kl` on base's whole distribution at those tokens."""
    rank: PositiveInt = 16
    """LoRA's rank."""
    alpha: PositiveInt = 32
    """LoRA's alpha."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.05
    """LoRA's dropout."""
    learning_rate: PositiveFloat = 2e-4
    """AdamW's learning rate, held constant."""
    epochs: PositiveInt = 3
    """Passes over the training samples."""
    batch_size: PositiveInt = 8
    """Samples per optimiser step."""
    micro_batch_size: PositiveInt = 4
    """Samples per forward pass; gradients accumulate up to `batch_size`."""
    gradient_checkpointing: bool = False
    """If true, each layer is computed again in the backward pass, which saves memory."""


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
    """How many tokens top-k sampling draws from."""
    temperature: PositiveFloat = 0.7
    """The temperature of temperature sampling. The other strategies use 1."""


class Cost(Section):
    timed_samples: PositiveInt = 2
    """How many samples latency is measured on."""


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


class Recommendation(Section):
    retain: Share = 0.95
    """The share of base's quality that a cut or a setting must keep."""
    confidence: Annotated[float, Field(ge=0.5, lt=1)] = 0.95
    """How sure a confirmation is. At 0.95, a bad setting is confirmed at most 5% of the time."""
    looks: Annotated[int, Field(ge=1, le=100)] = 1
    """At how many sizes you may run the study, growing it until something is confirmed. Set it before the first run."""
    minimise: Annotated[Literal["latency", "flops"], AnyCase] = "latency"
    """Whether the best setting has the least `latency` or the least `flops`. Either way it must be faster than base."""
    metric: str | dict[Annotated[Task, AnyCase], str] | None = None
    """What quality is measured by: a metric, a `module:function` or a `file.py:function`, or one of these per task."""
    vtw_threshold: PositiveFloat = 0.003
    """The most `first_token_kl` that [VTW's rule](decisions.md#the-recommended-cut) allows a cut."""
