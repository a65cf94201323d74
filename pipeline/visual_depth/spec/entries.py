"""The entries of `models` and `datasets`."""

import re
import unicodedata
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, PositiveFloat, PositiveInt, model_validator

from visual_depth.spec.names import AnswerStyle, Format, Role, Stage, Task
from visual_depth.spec.section import AnyCase, OneOrMany, Section, plain_key

TABLE_KEYS = ("columns", "images", "answers_are")


def _folder_safe(name: str) -> str:
    name = unicodedata.normalize("NFC", name.strip())
    # Scripts such as Devanagari write vowels as marks, which \w leaves out.
    unmarked = "".join(letter for letter in name if not unicodedata.category(letter).startswith("M"))
    if len(name) > 80 or not re.fullmatch(r"\w[\w .+-]*", unmarked):
        raise ValueError(f"{name!r} will name a folder: use up to 80 letters, digits, spaces and . _ + -")
    return name


Name = Annotated[str, AfterValidator(_folder_safe)]
Headers = Annotated[
    list[str],
    BeforeValidator(
        lambda given: given if isinstance(given, list) else [given], json_schema_input_type=str | list[str]
    ),
]
Stages = Annotated[list[Annotated[Stage, AnyCase]], OneOrMany]


class Model(Section):
    name: Name
    """Its name in tables, figures and folders."""
    source: str
    """A Hub id or a local folder, of a checkpoint or of a peft adapter."""
    revision: str | None = None
    """A Hub branch, tag or commit."""
    dtype: Annotated[Literal["auto", "float32", "bfloat16", "float16"], AnyCase] = "auto"
    """`auto` is bfloat16 on a GPU that has it, else float32."""
    quantization: Annotated[Literal["nf4"], AnyCase] | None = None
    """`nf4` holds the decoder's layers in 4 bits, in sweeps and in distillation. It needs the `nf4` extra."""
    device: Annotated[Literal["auto", "cpu", "cuda"], AnyCase] = "auto"
    """`auto` and `cuda` spread the model over the job's GPUs; `auto` falls back to the CPU."""
    processor: dict[str, Any] = {}  # noqa: RUF012
    """Passed to the model's processor, such as `do_image_splitting` or `size`."""
    stages: Stages | None = None
    """The stages that it takes part in; all of them when absent."""
    memory_gb: PositiveFloat | None = None
    """What a sweep may use beside the weights. By default a share of the device's free memory."""
    resources: dict[str, int | str] = {}  # noqa: RUF012
    """Overrides for this model's cluster jobs, such as `gpu`, `mem_mb`, `runtime`, `slurm_partition`."""
    layers: PositiveInt | None = None
    """The decoder's depth. Stating it spares a dry run or a plan the download; it is checked later."""
    width: PositiveInt | None = None
    """The decoder's width, for `plan`, where `layers` is stated."""
    billions: PositiveFloat | None = None
    """Billions of parameters, for `plan` and cluster requests, where `layers` is stated."""
    image_tokens: PositiveInt | None = None
    """Typical image tokens per image, for `plan`."""


class Dataset(Section):
    name: Name
    """Its name in tables, figures and folders."""
    format: Annotated[Format, AnyCase]
    """How to read `source`."""
    source: str | None = None
    """A Hub id, a local folder or a file. Public datasets and benchmarks default to their Hub ids."""
    revision: str | None = None
    """A Hub branch, tag or commit."""
    benchmark: Annotated[str, AnyCase] | None = None
    """For `lmms-eval`, the name of its task, such as `pope`; by default `name`."""
    subsets: Annotated[list[str], OneOrMany] | None = None
    """Only these subtasks, such as BLINK's `Counting`."""
    task: Annotated[Task, AnyCase] | None = None
    """`caption`, `short`, `open` or `choice`. By default the format's own; for a table, what its columns imply."""
    columns: dict[Annotated[Role, AnyCase], Headers | None] = {}  # noqa: RUF012
    """For a table, the header of a role, as `{question: Frage}`; a list for several, and `null` for none."""
    images: str | None = None
    """For a table, the folder of its images, or a pattern of its columns such as `val/{image_id}.jpg`."""
    answers_are: Annotated[AnswerStyle, AnyCase] | None = None
    """How a table's answers name their options: `letters`, `texts`, `indexes_from_0` or `indexes_from_1`."""
    prompt: str | None = None
    """The caption prompt, or the instruction that follows each question."""
    template: str | None = None
    """The whole prompt, in place of ours, with `{question}` and `{options}` where they go."""
    system: str | None = None
    """The system prompt. By default that of a table's chats, or else the model's own."""
    limit: PositiveInt | None = None
    """Evaluation samples, as a seeded draw; all of them when absent."""
    train_limit: PositiveInt | None = None
    """Distillation samples. They never share an image with the evaluation samples."""
    stage_limits: dict[Annotated[Stage, AnyCase], PositiveInt] = {}  # noqa: RUF012
    """A costly stage may take only the first samples of the draw."""
    max_new_tokens: PositiveInt | None = None
    """By default 16 for short answers, 128 for open ones, a benchmark's own, and else 32."""
    stages: Stages | None = None
    """The stages that it takes part in; every stage that suits it when absent."""
    size: PositiveInt | None = None
    """Evaluation samples in a Hub source. Stating it spares a dry run the download; it is checked later."""

    @property
    def benchmark_name(self) -> str:
        return self.benchmark or self.name.lower()

    @property
    def own_question(self) -> str | None:
        """What is asked of an image that comes with no question."""
        return self.prompt or self.template

    @model_validator(mode="before")
    @classmethod
    def _a_benchmark_is_no_task(cls, given: Any) -> Any:
        values = (
            {plain_key(key): str(value).lower() for key, value in given.items() if value}
            if isinstance(given, dict)
            else {}
        )
        if values.get("format") == "lmms-eval" and values.get("task", "benchmark") != "benchmark":
            raise ValueError("format 'lmms-eval' takes no `task`; name lmms-eval's task as `benchmark`")
        return given

    @model_validator(mode="after")
    def _one_wording(self) -> Self:
        if self.prompt and self.template:
            raise ValueError("`template` is the whole prompt, so give either it or `prompt`")
        for field in re.findall(r"\{(\w+)\}", self.template or ""):
            if field not in ("question", "options"):
                raise ValueError(f"`template` has {{{field}}}, but only {{question}} and {{options}} are filled in")
        return self

    @model_validator(mode="after")
    def _keys_suit_the_format(self) -> Self:
        if self.format in ("folder", "table") and not self.source:
            raise ValueError(f"format '{self.format}' needs a `source`")
        if self.format != "lmms-eval" and (self.benchmark or self.task == "benchmark"):
            raise ValueError(f"a benchmark is for format 'lmms-eval', not '{self.format}'")
        for key in TABLE_KEYS:
            if self.format != "table" and getattr(self, key):
                raise ValueError(f"`{key}` is for format 'table', not '{self.format}'")
        return self
