"""A task's prompts, truths and scores, from lmms-eval's own code."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from PIL import Image, ImageFile

from visual_depth.data import cells
from visual_depth.data.benchmarks.definition import definition
from visual_depth.errors import InputError


class BenchmarkTask:
    """Each `doc` is a row of the benchmark without its image, as JSON."""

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
        """To show; `score` does not use it."""
        fields = json.loads(doc)
        with self._explained():
            target = fields["answers"] if "answers" in fields else self._given(doc).doc_to_target(fields)
        return cells.texts(target if isinstance(target, list) else [target])

    def score(self, doc: str, reply: str) -> float:
        with self._explained():
            task = self._given(doc)
            # Past its retries, which would wait for minutes on a bad row.
            results = self._class.process_results.__wrapped__(task, json.loads(doc), [reply])
            result = next(results[each["metric"]] for each in task.config.metric_list if each["metric"] in results)
            if self._name.startswith("mmbench"):
                result = _by_mmbenchs_rules(result)
            score = float(result["score"] if isinstance(result, dict) else result)
        if not 0 <= score <= 1:
            raise InputError(f"lmms-eval's task '{self._name}' gave the score {score}, which is not from 0 to 1")
        return score

    def _given(self, doc: str) -> Any:
        """The package's task, which wants a dataset to look at. One row serves, so nothing is downloaded."""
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
    """As the task `mmbench_en_dev_static`, which asks no paid judge."""
    import pandas as pd
    from lmms_eval.tasks.mmbench.mmbench_evals import MMBench_Evaluator

    answers = {result["index"]: result["answer"]}
    return MMBench_Evaluator().eval_sub_data(pd.DataFrame([result]), answers, static_only=True)


benchmark_task = cache(BenchmarkTask)
