"""Finds the job that makes each file of a study.

The rules, `plan`, `clean` and `audit --config` all ask here, so they cannot disagree.
"""

import re
from functools import cache, cached_property
from pathlib import Path
from typing import Any, TypeVar

from visual_depth.errors import InputError
from visual_depth.paper import changes, recommendation
from visual_depth.paper.claims import table as claims
from visual_depth.paper.stages import SCORED, STAGES, figures_of, stages_of
from visual_depth.report import page
from visual_depth.study import layout, training
from visual_depth.study.experiment import Score
from visual_depth.study.job import Job, Rule
from visual_depth.study.layout import table_path
from visual_depth.study.model import Pin
from visual_depth.study.samples import Samples
from visual_depth.study.stage import Gather
from visual_depth.study.study import Study

Kind = TypeVar("Kind", bound=Job)
WILDCARDS = {
    "model": "[^/]+",
    "dataset": "[^/]+",
    "adapter": "[^/]+",
    "stage": "|".join(SCORED),
    "split": "evaluation|training",
    "shard": r"\d+",
}


def _controls(study: Study) -> list[str]:
    return [table_path(f"controls/{stage.name}") for stage in stages_of(study) if stage.name in SCORED]


_RULES = (
    Rule.of(Pin, layout.MODEL),
    Rule.of(Samples, layout.SAMPLES),
    *training.RULES,
    *(rule for stage in STAGES for rule in stage.rules),
    Rule(Score.rule, Score, layout.SCORES, ({name: stage.job for name, stage in SCORED.items()},)),
    Rule("table_of_controls", Gather, layout.tables("controls"), (_controls,)),
    recommendation.RULE,
    changes.RULE,
    claims.RULE,
    page.RULE,
)
RULES = {rule.name: rule for rule in _RULES}
# Each kind of job, by the name that its footers give.
JOB_TYPES = {rule.job.rule: rule.job for rule in _RULES}


@cache
def _pattern(output: str) -> re.Pattern[str]:
    return re.compile(re.sub(r"\\\{(\w+)\\\}", lambda name: f"(?P<{name[1]}>{WILDCARDS[name[1]]})", re.escape(output)))


def rule_of(path: str) -> tuple[Rule, dict[str, str]] | None:
    """Returns the rule that would make a `path` under the results folder, and the wildcards in it."""
    found = ((rule, _pattern(output).fullmatch(path)) for rule in _RULES for output in rule.outputs.values())
    return next(((rule, match.groupdict()) for rule, match in found if match), None)


class Jobs:
    def __init__(self, study: Study, root: Path | None = None) -> None:
        self.study = study
        self.root = root or Path(study.config.results).expanduser()
        self._known: dict[str, Any] = {}

    def making(self, path: str) -> Any:
        """Returns the job that makes a `path` under the results folder."""
        if path not in self._known:
            try:
                if not (found := rule_of(path)):
                    raise KeyError(path)
                job = found[0].job_for(self.study, self.root, found[1])
            except (KeyError, IndexError, StopIteration):
                raise InputError(f"{self.root / path} is no file of this study: see its models and datasets") from None
            self._known |= dict.fromkeys([path, *job.outputs.values()], job)
        return self._known[path]

    @property
    def targets(self) -> list[str]:
        """Returns the files that the rule `all` asks for."""
        stages, figures = stages_of(self.study), figures_of(self.study)
        tables = [name for stage in stages for name in stage.tables.names(stage.name)]
        tables += [name for figure in figures for name in figure.tables if name not in figure.optional]
        drawn = [*(figure.outputs for figure in figures), layout.REPORT]
        return [*map(table_path, dict.fromkeys(tables)), *(path for outputs in drawn for path in outputs.values())]

    @cached_property
    def by_output(self) -> dict[str, Job]:
        """Returns the job that makes each file of the whole study, by the file's path."""
        found: dict[str, Job] = {}
        pending = self.targets
        while pending:
            if (path := pending.pop()) not in found:
                job = self.making(path)
                found |= dict.fromkeys(job.outputs.values(), job)
                pending += job.all_inputs
        return found

    def of_kind(self, kind: type[Kind]) -> list[Kind]:
        return list({job.output(): job for job in self.by_output.values() if isinstance(job, kind)}.values())
