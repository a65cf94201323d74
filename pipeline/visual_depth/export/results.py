"""A study's results, of which an export reads only what is sound."""

from pathlib import Path
from typing import Any

import polars as pl

from visual_depth.errors import InputError
from visual_depth.paper.stages import SCORED
from visual_depth.study import layout
from visual_depth.study.settings import StoredSetting
from visual_depth.workflow.status import Audit, Finding


class Results:
    """Those of one model, and of one dataset if it is named or the only one."""

    def __init__(self, root: Path, model: str | None, dataset: str | None) -> None:
        self.root, self._of_findings, self._of_the_model = root, Audit(root), Audit(root, any_version=True)
        if not (scores := sorted(root.glob("scores/*/*/*.parquet"))):
            raise InputError(f"{root} holds no scored generations: run the study first")
        self.model = _chosen("model", model, {path.parent.name for path in scores})
        self.datasets = sorted({path.stem for path in scores if path.parent.name == self.model})
        if dataset:
            self.datasets = [_chosen("dataset", dataset, set(self.datasets))]
        self.dataset = self.datasets[0] if len(self.datasets) == 1 else None

    def one_dataset(self) -> str:
        return _chosen("dataset", None, set(self.datasets))

    def adapter_of(self, setting: StoredSetting) -> str:
        return f"adapters/{self.model}/{self.dataset}/{setting.adapter}"

    def provenance(self, name: str, if_absent: str = "finish the study") -> dict[str, Any]:
        if not (self.root / name).exists():
            raise InputError(f"{self.root / name} does not exist: {if_absent}")
        finding = self._finding(name)
        if finding.state != "sound":
            raise InputError(
                f"{self.root / name} is not sound ({finding.state}: {finding.reason}). "
                "`visual-depth audit` says how to mend it"
            )
        return finding.provenance

    def _finding(self, name: str) -> Finding:
        """Scores and costs must be this release's. What a model was given and what it learnt stay true."""
        return (self._of_findings if name.startswith(("tables/", "costs/")) else self._of_the_model).of(name)

    def is_sound(self, name: str) -> bool:
        return (self.root / name).exists() and self._finding(name).state == "sound"

    def rows(self, name: str, if_absent: str = "finish the study") -> pl.DataFrame:
        """The model's."""
        self.provenance(name, if_absent)
        return pl.read_parquet(self.root / name, glob=False).filter(model=self.model)

    def runs(self, stage: str) -> list[dict[str, Any]]:
        """For each dataset, the provenance of some replies, which says how the model ran and what it was asked.

        Those of `stage` come first. Those of a stage or a dataset that has left the study may be stale.
        """
        shards = [
            [name for each in (stage, *SCORED) if (self.root / (name := self._first_shard(each, dataset))).exists()]
            for dataset in self.datasets
        ]
        if not any(shards):
            raise InputError(f"{self.root} holds no generations of '{self.model}': run the study again")
        sound = [name for names in shards if (name := next(filter(self.is_sound, names), ""))]
        return list(map(self.provenance, sound or next(filter(None, shards))[:1]))

    def _first_shard(self, stage: str, dataset: str) -> str:
        return layout.path(layout.generations(stage), model=self.model, dataset=dataset, shard=0)


def _chosen(kind: str, name: str | None, names: set[str]) -> str:
    if name is None and len(names) == 1:
        return next(iter(names))
    if name not in names:
        raise InputError(f"--{kind} must be one of: {', '.join(sorted(names))}")
    return name
