"""Loads a task of lmms-eval. Its YAML file is read directly, since importing that package loads torch."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from typing import Any

import yaml
from PIL import Image, ImageFile

from visual_depth.data import cells
from visual_depth.errors import InputError, nearest

UNSET_LENGTH = 128
JUDGE = re.compile(r"openai|llm_judge|API_KEY|requests\.post", re.IGNORECASE)


@dataclass(frozen=True)
class Traits:
    """The facts about a task that sampling needs, and that its YAML file leaves to its code."""

    subset: str = ""
    """The column that holds each row's category."""
    group: Callable[[Mapping[str, Any]], str] | None = None
    """A function that gives the same key to the rows that are scored together."""
    of_group: Callable[[list[float]], float] = min
    images: tuple[str, str, str] | None = None
    """For a task that stores its images separately: their config, its key, and the questions' column for that key."""
    yes_or_no: bool = False
    """Whether the task's code accepts only a bare yes or no, though "Yes." and "No, there is none" answer it too."""


_CIRCULAR = Traits(group=lambda doc: str(int(doc["index"]) % 1_000_000))
CHECKED = {
    "gqa": Traits(images=("testdev_balanced_images", "id", "imageId")),
    "pope": Traits(subset="category", yes_or_no=True),
    "mme": Traits(
        subset="category",
        group=lambda doc: f"{doc['category']}/{doc['question_id']}",
        of_group=lambda pair: (fmean(pair) + min(pair)) / 2,
    ),
    "textvqa_val": Traits(),
    "vqav2_val": Traits(),
    "docvqa_val": Traits(),
    "scienceqa_img": Traits(),
    "mmbench_en_dev": _CIRCULAR,
    "mmbench_en_dev_static": _CIRCULAR,
    "mmstar": Traits(subset="l2_category"),
    "ocrbench": Traits(),
}


@dataclass(frozen=True)
class Definition:
    name: str
    file: Path
    config: Mapping[str, Any]

    @property
    def traits(self) -> Traits:
        return CHECKED.get(self.name, Traits())

    @property
    def split(self) -> str:
        return self.config.get("test_split") or self.config["validation_split"]

    @property
    def max_new_tokens(self) -> int:
        return (self.config.get("generation_kwargs") or {}).get("max_new_tokens", UNSET_LENGTH)

    @property
    def until(self) -> str | list[str] | None:
        return (self.config.get("generation_kwargs") or {}).get("until")


class _Loader(yaml.SafeLoader):
    pass


_Loader.add_constructor("!function", lambda _, node: node.value)


@cache
def definition(name: str) -> Definition:
    file = _file_of(name)
    found = Definition(name, file, _with_includes(file))
    if name not in CHECKED and (obstacle := _obstacle(found)):
        raise InputError(
            f"lmms-eval's task '{name}' cannot be studied here, since {obstacle}. "
            "An exported setting can still run it, from lmms-eval's own command"
        )
    return found


def _file_of(name: str) -> Path:
    package = find_spec("lmms_eval")
    if not package or not package.origin:
        raise InputError("format 'lmms-eval' needs that package: pip install 'visual-depth[lmms-eval]'")
    files = sorted(Path(package.origin).with_name("tasks").rglob("*.yaml"), key=lambda file: file.stem != name)
    names = []
    for file in files:
        if stated := re.search(r"""^["']?task["']?: *["']?([\w.-]+)""", file.read_text("utf-8"), re.MULTILINE):
            if stated[1] == name:
                return file
            names.append(stated[1])
    raise InputError(
        f"lmms-eval has no single task '{name}'; the nearest is '{nearest(name, names)}'. Name it as `benchmark:`. "
        f"The checked ones are {', '.join(CHECKED)}"
    )


def _with_includes(file: Path) -> dict[str, Any]:
    config = yaml.load(file.read_bytes(), _Loader)
    includes = config.pop("include", [])
    for name in [includes] if isinstance(includes, str) else includes:
        config = _with_includes(file.parent / name) | config
    return config


def _obstacle(task: Definition) -> str | None:
    config = task.config
    metric = (config.get("metric_list") or [{}])[0]
    obstacles = {
        "it does not score generated text": config.get("output_type", "generate_until") != "generate_until",
        "its score is no plain mean over rows": metric.get("aggregation") != "mean"
        or metric.get("higher_is_better") is False,
        "it rewrites its rows, its prompts or the replies": any(
            config.get(key) for key in ("process_docs", "filter_list", "description", "num_fewshot", "doc_to_choice")
        ),
        "its data are not a plain split on the Hub": bool(set(config.get("dataset_kwargs") or ()) - {"token"})
        or not (config.get("test_split") or config.get("validation_split")),
        "its code can call a paid judge": any(
            JUDGE.search(code.read_text("utf-8")) for code in task.file.parent.glob("*.py")
        ),
    }
    return next((obstacle for obstacle, holds in obstacles.items() if holds), None)


class BenchmarkTask:
    """A wrapper that runs an lmms-eval task's own code. Each `doc` is a benchmark's row without its image, as JSON."""

    def __init__(self, name: str) -> None:
        self._name = name
        strict = ImageFile.LOAD_TRUNCATED_IMAGES
        with self._explained():
            import lmms_eval.api.metrics  # noqa: F401 - registers them
            from lmms_eval.api.task import ConfigurableTask
            from lmms_eval.utils import load_yaml_config
            from loguru import logger

            logger.disable("lmms_eval")
            self._config = load_yaml_config(str(definition(name).file))
        ImageFile.LOAD_TRUNCATED_IMAGES = strict  # Importing the package lets damaged images pass.
        self._class = ConfigurableTask
        self._task: Any = None

    def prompt(self, doc: str) -> str:
        with self._explained():
            return self._given(doc).doc_to_text(json.loads(doc))

    def truth(self, doc: str) -> tuple[str, ...]:
        """Returns the row's accepted answers, for display only: `score` does not use them."""
        fields = json.loads(doc)
        with self._explained():
            target = fields["answers"] if "answers" in fields else self._given(doc).doc_to_target(fields)
        return cells.texts(target if isinstance(target, list) else [target])

    def score(self, doc: str, reply: str) -> float:
        with self._explained():
            task = self._given(doc)
            # This bypasses its retries, which would wait for minutes on a bad row.
            results = self._class.process_results.__wrapped__(task, json.loads(doc), [reply])
            result = next(results[each["metric"]] for each in task.config.metric_list if each["metric"] in results)
            if self._name.startswith("mmbench"):
                result = _by_mmbenchs_rules(result)
            score = float(result["score"] if isinstance(result, dict) else result)
        if not 0 <= score <= 1:
            raise InputError(f"lmms-eval's task '{self._name}' gave the score {score}, which is not from 0 to 1")
        return score

    def _given(self, doc: str) -> Any:
        """Returns lmms-eval's task object.

        It needs a dataset, and is given this one row so that nothing is downloaded.
        """
        if self._task is None:
            split, row = definition(self._name).split, json.loads(doc)

            class OneRow(list):
                features = row

            def download(task: Any, _: Any) -> None:
                task.dataset = task.dataset_no_image = {split: OneRow([row])}

            task = type("Task", (self._class,), {"download": download})(config=self._config)
            picture = Image.new("RGB", (3, 2))
            if [each.size for each in task.doc_to_visual(row | {"image": picture})] != [picture.size]:
                raise InputError("it shows something other than the one picture of its column `image`")
            self._task = task
        return self._task

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Its tasks are free code, which may raise anything.
            raise InputError(f"lmms-eval's task '{self._name}' failed: {type(error).__name__}: {error}") from error


def _by_mmbenchs_rules(result: dict[str, Any]) -> int:
    """Scores a reply as the task `mmbench_en_dev_static` does, which calls no paid judge."""
    import pandas as pd
    from lmms_eval.tasks.mmbench.mmbench_evals import MMBench_Evaluator

    answers = {result["index"]: result["answer"]}
    return MMBench_Evaluator().eval_sub_data(pd.DataFrame([result]), answers, static_only=True)


benchmark_task = cache(BenchmarkTask)
