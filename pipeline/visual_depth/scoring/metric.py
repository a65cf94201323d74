"""Resolves the `recommendation.metric` setting: a built-in metric, or a function of the user's."""

import inspect
from collections.abc import Callable, Mapping
from functools import cache
from numbers import Real
from pathlib import Path
from typing import Any

from visual_depth.config import plugins
from visual_depth.errors import InputError, nearest
from visual_depth.names import CHOICE_METRICS, MAIN_METRIC, MATCH_METRICS, PROSE_METRICS, SHORT_METRICS

MetricSetting = str | Mapping[Any, str] | None
# A built-in name, the `file.py:function` that a config gives, or the function itself.
Metric = str | Callable[[str, list[str]], float]
KEY = "recommendation.metric"
TASK_METRICS = {
    "caption": (*PROSE_METRICS, "json_fields"),
    "open": (*PROSE_METRICS, "json_fields"),
    "short": (*SHORT_METRICS, "json_fields"),
    "benchmark": ("benchmark_score",),
    "choice": CHOICE_METRICS,
}


def named_metric(metric_setting: MetricSetting, task: str) -> str | None:
    return metric_setting.get(task) if isinstance(metric_setting, Mapping) else metric_setting


def metric_for(metric_setting: MetricSetting, task: str, has_truth: bool = False, format: str | None = None) -> str:
    """Returns the metric that the config names for a task, or else the default.

    A short answer's default follows from the data alone: ChartQA has an official metric, and other truths none.
    """
    if named := named_metric(metric_setting, task):
        return named
    if task == "short" and has_truth:
        return "relaxed_accuracy" if format == "chartqa" else "answer_match"
    return MAIN_METRIC[task]


def is_own(metric: Metric) -> bool:
    return not isinstance(metric, str) or ":" in metric


def name_of(metric: Metric) -> str:
    return metric if isinstance(metric, str) else getattr(metric, "__name__", repr(metric))


def check_metric(metric_setting: MetricSetting, tasks: set[str]) -> None:
    """Raises InputError unless the setting gives each task a metric that can score it."""
    for task in sorted(tasks.union(metric_setting) if isinstance(metric_setting, Mapping) else tasks):
        metric = metric_for(metric_setting, task)
        if is_own(metric):
            _load(metric)
        elif metric in ("cider", "precision", "recall", "f1"):
            raise InputError(f"{KEY}: the guarantee needs a score from 0 to 1 for each sample, which '{metric}' is not")
        elif metric not in MATCH_METRICS:
            meant = nearest(metric, TASK_METRICS[task])
            raise InputError(
                f"{KEY}: unknown metric '{metric}'; the nearest valid one for task '{task}' is '{meant}'. "
                "Name a function of your own as module:function or file.py:function"
            )
        elif metric not in TASK_METRICS[task]:
            raise InputError(
                f"{KEY}: '{metric}' does not suit task '{task}', which has {', '.join(TASK_METRICS[task])}. "
                "A mapping gives each task its own metric"
            )


def metric_files(metric_setting: MetricSetting) -> list[Path]:
    """Returns the source files of the user's metric functions."""
    named = metric_setting.values() if isinstance(metric_setting, Mapping) else [metric_setting]
    return sorted({file for metric in named if metric and is_own(metric) for file in _load(metric)[1]})


def own_score(metric: Metric, text: str, references: list[str]) -> float:
    function = _load(metric)[0] if isinstance(metric, str) else metric
    try:
        score: Any = function(text, references)
    except Exception as error:
        raise InputError(f"{KEY}: {name_of(metric)} raised {error!r} on {text!r}") from error
    # NumPy's booleans are not Real; `item` turns any NumPy scalar into Python's own.
    score = score.item() if getattr(score, "ndim", None) == 0 else score
    if not (isinstance(score, Real) and 0 <= float(score) <= 1):
        raise InputError(f"{KEY}: {name_of(metric)} returned {score!r} on {text!r}, not a number from 0 to 1")
    return float(score)


@cache
def _load(metric: str) -> tuple[Callable, set[Path]]:
    """Returns the function that `metric` names, and the user's files behind it."""
    source, _, name = metric.rpartition(":")
    try:
        module = plugins.load(source)
    except InputError as error:
        raise InputError(f"{KEY}: {error}") from error
    if not callable(function := vars(module).get(name)):
        raise InputError(f"{KEY}: '{source}' has no function '{name}'")
    check_signature(function, metric)
    return function, plugins.source_files(module) if getattr(module, "__file__", None) else set()


def check_signature(function: Callable, name: str) -> None:
    try:
        inspect.signature(function).bind("text", ["reference"])
    except (TypeError, ValueError):
        raise InputError(f"{KEY}: {name} must take two arguments, (text, references)") from None
