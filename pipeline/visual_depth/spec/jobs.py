"""Each rule's settings: the slice of the config that its results depend on, and nothing else.

They are stored in each file's footer and compared after parsing, so a key that is added later needs a default.
"""

from typing import Any

from visual_depth.config import sections as settings
from visual_depth.config.entries import Dataset
from visual_depth.config.sections import Section
from visual_depth.names import Split, Task


class Download(Section):
    model: str
    source: str
    revision: str | None = None
    layers: int
    fingerprint: str | None = None


class Draw(Section):
    entry: Dataset
    split: Split
    task: Task
    seed: int
    fingerprint: str | None = None
    reading: int = 1
    """Raised for the files that an earlier release misread."""


class OnPair(Section):
    model: str
    dataset: str
    task: Task
    seed: int

    @property
    def columns(self) -> dict[str, str]:
        return {"model": self.model, "dataset": self.dataset, "task": self.task}


class Loading(Section):
    dtype: str
    device: str
    processor: dict[str, Any]
    quantization: str | None = None


class OnModel(OnPair):
    """Of a job that may load the model."""

    loading: Loading
    prompt: str | None = None
    template: str | None = None
    system: str | None = None


class Shard(OnModel):
    samples: tuple[int, int]
    """The first sample's place in the draw, and the place after the last."""


class Generating(Shard):
    max_new_tokens: int


class AtCuts(Generating):
    cuts: list[int]


class Substituting(Generating, settings.Substitution):
    pass


class Decoding(AtCuts, settings.Decoding):
    pass


class Reasoning(AtCuts):
    staged: bool
    section_tokens: int


class Setting(Section):
    """A method with its parameters filled in."""

    label: str
    entry: dict[str, Any]
    """What `from_entry` rebuilds it from."""
    sources: dict[str, str]
    """The hash of the user's code behind each of its classes."""
    calibrated: bool
    """Whether it waits for the layers to be ranked."""
    adapter: str | None = None
    """The name of its adapter's folder."""


class Comparing(Generating):
    methods: list[Setting]


class Pricing(OnModel, settings.Cost):
    methods: list[Setting]


class Measuring(OnPair):
    keep_activations: bool


class Distilling(OnModel, settings.Training):
    """For a cut, or else for a `setting` of another method."""

    cut: int | None = None
    setting: Setting | None = None


class Costing(OnModel, settings.Cost):
    cuts: list[int]


class Scoring(settings.Scoring):
    fingerprint: str | None = None


class Tabling(Section):
    stage: str | None = None
    """None for a table that only gathers files."""
    seed: int
    tolerance: float | None = None


class Recommending(settings.Recommendation):
    seed: int
    fingerprint: str | None = None


class Judging(Section):
    seed: int
    tolerance: float


class Drawing(Section):
    name: str


class Reporting(Section):
    stages: list[str]
    left_out: list[str]
    retain: float
    confidence: float
    looks: int = 1
    minimise: str = "latency"


SETTINGS_OF: dict[str, type[Section]] = {
    "model": Download,
    "samples": Draw,
    "activations": Shard,
    "geometry": Measuring,
    "truncation": AtCuts,
    "substitution": Substituting,
    "reasoning": Reasoning,
    "teacher": Generating,
    "distil": Distilling,
    "recovery": AtCuts,
    "decoding": Decoding,
    "pruning": AtCuts,
    "cost": Costing,
    "calibration": Generating,
    "methods": Comparing,
    "method_costs": Pricing,
    "score": Scoring,
    "tables": Tabling,
    "recommendation": Recommending,
    "best_setting": Recommending,
    "claims": Judging,
    "figure": Drawing,
    "report": Reporting,
}
# The rule that generates each folder under generations/.
GENERATING_RULES = {
    "truncation": "truncation",
    "substitution": "substitution",
    "reasoning": "reasoning",
    "recovery": "recovery",
    "decoding": "decoding",
    "cost": "pruning",
    "teacher": "teacher",
    "calibration": "calibration",
    "methods": "methods",
}
