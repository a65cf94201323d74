"""Defines the entries of `models` and `datasets`."""

import re
import unicodedata
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat, PositiveInt, model_validator

from visual_depth.config.sections import AnyCase, OneOrMany, Section, plain_key
from visual_depth.config.servers import Body, Budget, Endpoint, Prices, Variable
from visual_depth.names import DPI, SUBFOLDERS, AnswerStyle, Format, Role, StageName, Task

LOCAL_KEYS = ("dtype", "quantization", "device", "processor", "memory_gb", "layers", "width", "billions")
SERVER_KEYS = ("api_key_env", "timeout", "body", "prices", "budget")
TABLE_KEYS = ("columns", "images", "answers_are", "drop_fields")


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
Stages = Annotated[list[Annotated[StageName, AnyCase]], OneOrMany]


class Model(Section):
    name: Name
    """The model's name in tables, figures and folders."""
    source: str
    """A Hub id or a local folder, of a checkpoint or of a peft adapter. With an `endpoint`, the name that it serves."""
    revision: str | None = None
    """A Hub branch, tag or commit. With an `endpoint`, any text, which you change when the served weights change."""
    dtype: Annotated[Literal["auto", "float32", "bfloat16", "float16"], AnyCase] = "auto"
    """The precision: `float32`, `bfloat16` or `float16`. `auto` is bfloat16 on a GPU or CPU with it, else float32."""
    quantization: Annotated[Literal["nf4"], AnyCase] | None = None
    """`nf4` holds the decoder's layers in 4 bits, in sweeps and in distillation. It needs the `nf4` extra."""
    device: Annotated[Literal["auto", "cpu", "cuda"], AnyCase] = "auto"
    """The device: `cpu`, or `cuda`, which spreads the model over the job's GPUs. `auto` takes GPUs if there are any."""
    processor: dict[str, Any] = {}  # noqa: RUF012
    """Options for the model's processor, such as `do_image_splitting` or `size`."""
    stages: Stages | None = None
    """The stages that the model takes part in. By default it takes part in all of them."""
    memory_gb: PositiveFloat | None = None
    """The memory that a job may use beside the weights. By default it is a share of what is free."""
    resources: dict[str, int | str] = {}  # noqa: RUF012
    """The resources that this model's cluster jobs ask for, such as `gpu`, `mem_mb`, `runtime` or `slurm_partition`."""
    layers: PositiveInt | None = None
    """The decoder's depth. If you state it, a dry run or a plan need not download the model. A run checks it."""
    width: PositiveInt | None = None
    """The decoder's width. `plan` reads it if you have stated `layers`."""
    billions: PositiveFloat | None = None
    """The parameter count, in billions. `plan` and the cluster requests read it if you have stated `layers`."""
    image_tokens: PositiveInt | None = None
    """The number of tokens that a typical image becomes.

    It serves only to estimate the disk and memory that a study needs.
    """
    in_flight: PositiveInt = 4
    """The most requests that a server is sent at once. `minimise: throughput` measures this load, or this batch."""
    endpoint: Endpoint | None = None
    """The address of an OpenAI-compatible [server](servers.md). The keys below are only for a server."""
    api_key_env: Variable | None = None
    """The environment variable that holds the server's API key."""
    timeout: PositiveFloat | None = None
    """The seconds that a reply may take. By default they follow from how long the earlier replies took."""
    body: Body = {}  # noqa: RUF012
    """Fields to add to every request, base's too. A field that is `null` is left out."""
    prices: Prices | None = None
    """The prices of a million tokens, as in `{input: 0.15, cached_input: 0.075, output: 0.6}`."""
    budget: Budget | None = None
    """The most `requests`, `tokens` or `money` that all runs in one results folder may spend.

    With `prices` it is `{money: 5}` by default, and `{}` sets no limit.
    """

    @model_validator(mode="after")
    def _keys_suit_the_place(self) -> Self:
        for key in LOCAL_KEYS if self.endpoint else SERVER_KEYS:
            if getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"`{key}` is for a model {'without' if self.endpoint else 'with'} an `endpoint`")
        if self.budget and self.budget.money and not self.prices:
            raise ValueError("a budget in `money` needs `prices`")
        return self


class Dataset(Section):
    name: Name
    """The dataset's name in tables, figures and folders."""
    format: Annotated[Format, AnyCase]
    """The format in which `source` is read."""
    source: str | None = None
    """A Hub id, a local folder or a file. Public datasets and benchmarks default to their Hub ids."""
    revision: str | None = None
    """A Hub branch, tag or commit."""
    benchmark: Annotated[str, AnyCase] | None = None
    """The name of a task of lmms-eval, such as `pope`, for that format. By default it is the dataset's `name`."""
    subsets: Annotated[list[str], OneOrMany] | None = None
    """The subsets to sample from, such as BLINK's `Counting`. By default all of them are used."""
    task: Annotated[Task, AnyCase] | None = None
    """The task: `caption`, `short`, `open` or `choice`. By default it follows from the format or a table's content."""
    columns: dict[Annotated[Role, AnyCase], Headers | None] = {}  # noqa: RUF012
    """Which of a table's columns holds what, as in `{question: Frage}`. Give a list for several, or `null` for none."""
    images: str | None = None
    """The folder of a table's images, or a pattern that is filled from each row, such as `val/{image_id}.jpg`."""
    answers_are: Annotated[AnswerStyle, AnyCase] | None = None
    """How a table's answers name their options: `letters`, `texts`, `indexes_from_0` or `indexes_from_1`."""
    drop_fields: Annotated[list[str], OneOrMany] = []  # noqa: RUF012
    """The fields to leave out of a log's requests, such as `stop` or `detail`."""
    fields: Annotated[list[str] | dict[str, str], OneOrMany] = []  # noqa: RUF012
    """The [fields of a document](documents.md): a list that `prompt` asks for as JSON, or a question for each."""
    labels: str | None = None
    """For a folder of images: a folder with a label file for each, or `subfolders`, whose names are then the truths."""
    dpi: Annotated[int, Field(ge=10, le=2400)] = DPI
    """The resolution at which a PDF's pages are rendered for base."""
    prompt: str | None = None
    """The caption prompt, or the instruction that follows each question."""
    template: str | None = None
    """The whole prompt, in place of ours, with `{question}` and `{options}` where they go."""
    system: str | None = None
    """The system prompt. By default it is that of each row's chat, or else the model's own."""
    limit: PositiveInt | None = None
    """The number of samples to evaluate on. They are drawn with `seed`. By default all of them are used."""
    train_limit: PositiveInt | None = None
    """The number of samples to train adapters on. They never share an image with the evaluation samples."""
    stage_limits: dict[Annotated[StageName, AnyCase], PositiveInt] = {}  # noqa: RUF012
    """A lower limit for a costly stage, as in `{substitution: 4}`. That stage takes the first drawn samples."""
    max_new_tokens: PositiveInt | None = None
    """The longest reply. By default a benchmark's or log's own, 32 for options, 64 for short answers, or else 128."""
    stages: Stages | None = None
    """The stages that the dataset takes part in. By default it takes part in every stage that suits it."""
    size: PositiveInt | None = None
    """The number of evaluation samples in a Hub source. If stated, a dry run downloads nothing. A run checks it."""

    @property
    def benchmark_name(self) -> str:
        return self.benchmark or self.name.lower()

    @property
    def own_question(self) -> str | None:
        """Returns the config's `prompt` or `template`, which is asked of an image that comes with no question."""
        return self.prompt or self.template

    @model_validator(mode="before")
    @classmethod
    def _with_its_task(cls, given: Any) -> Any:
        values = (
            {plain_key(key): str(value).lower() for key, value in given.items() if value}
            if isinstance(given, dict)
            else {}
        )
        if values.get("format") == "lmms-eval" and values.get("task", "benchmark") != "benchmark":
            raise ValueError("format 'lmms-eval' takes no `task`; name lmms-eval's task as `benchmark`")
        return {**given, "task": "short"} if "fields" in values and "task" not in values else given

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
        if self.labels and self.format != "folder":
            raise ValueError(f"`labels` is for format 'folder', not '{self.format}'")
        if self.fields and (self.format not in ("folder", "table") or self.task != "short"):
            raise ValueError("`fields` is for the formats 'folder' and 'table', with the task 'short'")
        if self.fields and self.labels == SUBFOLDERS:
            raise ValueError("a subfolder's name holds no `fields`")
        return self
