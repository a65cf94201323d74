"""Resolves the `recommendation.metric` setting: a built-in metric, or one of the user's."""

from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from visual_depth.config.files import checked
from visual_depth.config.metrics import AddedMetric
from visual_depth.errors import InputError, nearest
from visual_depth.names import (
    CHOICE_METRICS,
    DOCUMENT_METRICS,
    MAIN_METRIC,
    MATCH_METRICS,
    PROSE_METRICS,
    SHORT_METRICS,
)
from visual_depth.scoring.added import Added, as_number

MetricSetting = str | Mapping[Any, str] | None
# A built-in name, or a function.
Metric = str | Callable[[str, list[str]], float]
KEY = "recommendation.metric"
TASK_METRICS = {
    "caption": (*PROSE_METRICS, *DOCUMENT_METRICS),
    "open": (*PROSE_METRICS, *DOCUMENT_METRICS),
    "short": (*SHORT_METRICS, *DOCUMENT_METRICS),
    "benchmark": ("benchmark_score",),
    "choice": CHOICE_METRICS,
}


def named_metric(metric_setting: MetricSetting, task: str) -> str | None:
    return metric_setting.get(task) if isinstance(metric_setting, Mapping) else metric_setting


def own_metric(named: str | None, added: Sequence[AddedMetric] = ()) -> Added | None:
    """Returns the metric of the user's that a setting names, by its source or as an entry of `metrics`."""
    entry = next((each for each in added if each.name == named), None)
    if not entry and named and ":" in named:
        entry = checked(AddedMetric, {"use": named, "name": "own"}, KEY)
        entry = entry.model_copy(update={"name": entry.of_evaluate or named})
    return Added(entry, KEY) if entry else None


def resolved(named: str | None, added: Sequence[AddedMetric] = ()) -> Metric | None:
    """Returns a built-in metric's name as it is, and a metric of the user's as a function."""
    return own.as_quality() if (own := own_metric(named, added)) else named


def name_of(metric: Metric) -> str:
    return metric if isinstance(metric, str) else getattr(metric, "__name__", repr(metric))


def check_metric(
    metric_setting: MetricSetting,
    tasks: Collection[str],
    added: Callable[[str], Sequence[AddedMetric]] = lambda task: (),
) -> None:
    """Raises InputError unless the setting gives each task a metric that can score it."""
    for task in sorted({*tasks, *metric_setting} if isinstance(metric_setting, Mapping) else tasks):
        metric = named_metric(metric_setting, task) or MAIN_METRIC[task]
        if own := own_metric(metric, added(task)):
            own.files  # noqa: B018 - loads a function, or finds a folder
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
                f"{'For a transcript, use edit_similarity. ' * (metric == 'anls')}"
                "A mapping gives each task its own metric"
            )


def files_of(metrics: Sequence[Added | None]) -> list[Path]:
    return sorted({file for each in metrics if each for file in each.files})


def own_score(metric: Callable[[str, list[str]], float], text: str, references: list[str]) -> float:
    try:
        score: Any = metric(text, references)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{KEY}: {name_of(metric)} raised {error!r} on {text!r}") from error
    if (number := as_number(score)) is None or not 0 <= number <= 1:
        raise InputError(f"{KEY}: {name_of(metric)} returned {score!r} on {text!r}, not a number from 0 to 1")
    return number
