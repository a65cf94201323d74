"""Which setting of a study's results is exported, and the record that rebuilds it. Only what is sound is read."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl

from visual_depth.config.entries import Dataset
from visual_depth.core.ask import Candidate
from visual_depth.errors import InputError, nearest
from visual_depth.methods.cuts import Cut
from visual_depth.names import ALL_TASKS
from visual_depth.paper.stages import SCORED
from visual_depth.scoring.conventions import FOLLOWS
from visual_depth.store import parquet
from visual_depth.store.identity import read_record
from visual_depth.study import layout
from visual_depth.study.layout import table_path
from visual_depth.study.schedules import SCHEDULE_JOBS, OnSettings, SearchJob
from visual_depth.study.settings import StoredSetting, layer_order
from visual_depth.workflow.status import CONTENTS, Audit, Finding

# How the model ran in the study. The last two let `load_cut` notice other weights.
RECORDED = ("source", "revision", "base_revision", "dtype", "processor", "quantization", "fingerprint", "signature")
SERVED = ("source", "endpoint", "api_key_env", "body", "software", "servers")
ASKING = ("task", "prompt", "template", "system", "max_new_tokens")
NO_METHODS = "give the config `methods: auto`, and run the study"


class Results:
    """The results of one model, and of one dataset if it is named or the only one."""

    def __init__(self, root: Path, model: str | None, dataset: str | None) -> None:
        self.root, self._of_findings, self._of_the_model = root, Audit(root), Audit(root, any_version=True)
        if (root / CONTENTS).exists():
            raise InputError(f"{root} is a pack, which holds no prompts or adapters: name the study's `results` folder")
        if not (scores := sorted(root.glob("scores/*/*/*.parquet"))):
            raise InputError(f"{root} holds no scored generations: run the study first")
        self.model = _chosen("model", model, {path.parent.name for path in scores})
        self.datasets = sorted({path.stem for path in scores if path.parent.name == self.model})
        if dataset:
            self.datasets = [_chosen("dataset", dataset, set(self.datasets))]
        self.dataset = self.datasets[0] if len(self.datasets) == 1 else None

    @property
    def layers(self) -> int:
        return self.rows(layout.path(layout.MODEL, model=self.model))["layers"].item()

    def with_an_answer(self) -> list[str]:
        """Returns the datasets whose answer is a setting: those of a search, or of a study that tried no cuts."""

        def is_scored(stage: str, dataset: str) -> bool:
            return (self.root / layout.path(layout.SCORES, stage=stage, model=self.model, dataset=dataset)).exists()

        compared = (each for each in self.datasets if is_scored("methods", each))
        return [each for each in compared if self.settings_job(each) is SearchJob or not is_scored("truncation", each)]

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
                "`visual-depth audit` says how to fix it"
            )
        return finding.provenance

    def _finding(self, name: str) -> Finding:
        """Audits a file. Scores and costs must be this release's, but what a model was given and learnt stays true."""
        return (self._of_findings if name.startswith(("tables/", "costs/", "searches/")) else self._of_the_model).of(
            name
        )

    def is_sound(self, name: str) -> bool:
        return (self.root / name).exists() and self._finding(name).state == "sound"

    def rows(self, name: str, if_absent: str = "finish the study") -> pl.DataFrame:
        """Returns the model's rows of a file."""
        self.provenance(name, if_absent)
        return parquet.read(self.root / name).filter(model=self.model)

    def runs(self, stage: str) -> list[dict[str, Any]]:
        """Returns for each dataset the provenance of some replies, which says how the model ran and what it was asked.

        Those of `stage` come first. Those of a stage or a dataset that has left the study may be stale.
        """
        shards = [
            [name for each in (stage, *SCORED) if (self.root / (name := self.first_shard(each, dataset))).exists()]
            for dataset in self.datasets
        ]
        if not any(shards):
            raise InputError(f"{self.root} holds no generations of '{self.model}': run the study again")
        sound = [name for names in shards if (name := next(filter(self.is_sound, names), ""))]
        return list(map(self.provenance, sound or next(filter(None, shards))[:1]))

    def settings_job(self, dataset: str | None) -> type[OnSettings]:
        """Returns the kind of job whose replies the dataset's settings were last scored from."""
        scores = self.root / layout.path(layout.SCORES, stage="methods", model=self.model, dataset=dataset)
        scored = parquet.read_footer(scores).provenance["inputs"] if scores.exists() else ()
        first = {layout.path(job.generations, model=self.model, dataset=dataset, shard=0): job for job in SCHEDULE_JOBS}
        return next((job for path, job in first.items() if path in scored), SCHEDULE_JOBS[0])

    def first_shard(self, stage: str, dataset: str) -> str:
        outputs = self.settings_job(dataset).generations if stage == "methods" else layout.generations(stage)
        return layout.path(outputs, model=self.model, dataset=dataset, shard=0)


def _chosen(kind: str, name: str | None, names: set[str]) -> str:
    if name is None and len(names) == 1:
        return next(iter(names))
    if name not in names:
        raise InputError(f"--{kind} must be one of: {', '.join(sorted(names))}")
    return name


@dataclass(frozen=True)
class Choice:
    setting: StoredSetting
    stage: str
    """The stage that tried it."""
    keys: dict[str, Any]
    """The keys of its rows in that stage's table."""

    @property
    def label(self) -> str:
        return self.setting.label


def best_setting(results: Results) -> Choice:
    dataset = results.one_dataset()
    rows = results.rows(table_path("best_setting"), NO_METHODS).filter(dataset=dataset)
    if not rows["recommended"].any():
        notes = "".join(f"\n  {place}: {note}" for place, note in rows["runs_in", "note"].iter_rows())
        raise InputError(
            f"no setting is confirmed for '{results.model}' on '{dataset}'. "
            f"To export one anyway, give --setting.{notes}"
        )
    return named_setting(results, rows.filter("recommended")["setting"].item())


def named_setting(results: Results, label: str) -> Choice:
    """Returns a setting from the footer of the job that tried it."""
    provenance = results.provenance(results.first_shard("methods", results.one_dataset()), NO_METHODS)
    tried = {
        each["label"]: StoredSetting(**each) for each in provenance.get("tried", provenance["settings"]["methods"])
    }
    alike = [each for each in tried if "".join(each.split()).casefold() == "".join(label.split()).casefold()]
    if not (setting := tried.get(alike[0] if len(alike) == 1 else label)):
        raise InputError(
            f"--setting: '{label}' was not tried; the nearest is '{nearest(label, tried)}'. "
            f"These were: {'; '.join(tried)}"
        )
    if setting.calibrated:
        order = layer_order([results.root / name for name in provenance["inputs"] if name.startswith("generations/")])
        setting = setting.model_copy(update={"entry": _ranked(setting.entry, order)})
    return Choice(setting, "methods", {"setting": setting.label})


def _ranked(entry: Any, order: Sequence[int]) -> Any:
    """Fills in ShortV's `order`. The entry is not rebuilt, since an export runs no code of the user's."""
    if not isinstance(entry, dict):
        return [_ranked(each, order) for each in entry] if isinstance(entry, list) else entry
    waits = entry.get("frozen") and entry.get("order") == []
    return entry | {"order": list(order)} if waits else {key: _ranked(each, order) for key, each in entry.items()}


def a_cut(results: Results, cut: int | None, with_adapter: bool) -> Choice:
    """Returns the choice of a cut, by default the recommended one."""
    with_adapter &= results.dataset is not None
    if cut is None:
        cut, with_adapter = _recommended_cut(results, with_adapter)
    if not 0 <= cut <= results.layers:
        raise InputError(f"cut {cut} is outside the 0..{results.layers} layers of '{results.model}'")
    adapted = StoredSetting.of(Candidate(Cut(cut), adapted=True))
    if with_adapter and (results.root / results.adapter_of(adapted)).is_dir():
        return Choice(adapted, "recovery", {"cut": cut, "adapted": True})
    return Choice(StoredSetting.of(Candidate(Cut(cut))), "truncation", {"cut": cut})


def _recommended_cut(results: Results, with_adapter: bool) -> tuple[int, bool]:
    """Returns the shallowest confirmed cut, and whether it needs its adapter."""
    dataset = results.dataset or ALL_TASKS
    rows = results.rows(table_path("recommendation"), "finish the study, or give --cut, --best or --setting")
    rows = rows.filter(with_adapter | ~pl.col("adapted"), dataset=dataset)
    if not rows["confirmed"].any():
        notes = "".join(f"\n  cut {cut}: {note}" for cut, note in rows["cut", "note"].iter_rows())
        raise InputError(
            f"no cut is confirmed for '{results.model}' on '{dataset}'. To export one anyway, give --cut; "
            f"for the best setting of any method, give --best.{notes}"
        )
    cut, adapted = rows.filter("confirmed").sort("cut", "adapted")["cut", "adapted"].row(0)
    return cut, adapted


def record_of(results: Results, choice: Choice) -> dict[str, Any]:
    runs = results.runs(choice.stage)
    ran_as = runs[0]["models"][results.model]
    entry, sources = choice.setting.entry, choice.setting.sources
    record = {"cut": entry["layer"]} if entry["use"] == "Cut" else {"method": entry, "sources": sources}
    record |= {key: ran_as[key] for key in (SERVED if "endpoint" in ran_as else RECORDED) if key in ran_as} | {
        "asking": _asking(runs) | _documents(results, choice)
    }
    record["bar"] = _bar(results, choice)
    if choice.setting.adapter:
        adapter = results.adapter_of(choice.setting)
        results.provenance(f"{adapter}/loss.parquet")
        parquet.verified(results.root / adapter / "loss.parquet")  # It holds the weights' checksum.
        record["signature"] = read_record(results.root / adapter)["signature"]
    return record


def _asking(runs: list[dict[str, Any]]) -> dict[str, Any]:
    """Returns how the datasets put their samples to the model, as far as they agree."""
    first, *others = ({key: run["settings"].get(key) for key in ASKING} for run in runs)
    if any(other["system"] != first["system"] for other in others):
        raise InputError("the datasets have different system prompts, and an export has one: choose a --dataset")
    return first if all(other == first for other in others) else {"system": first["system"]}


def _documents(results: Results, choice: Choice) -> dict[str, Any]:
    """Returns how the one dataset's documents were rendered and asked, and how coordinates in replies were read."""
    if not (dataset := results.dataset):
        return {}
    samples = results.root / layout.path(layout.SAMPLES, dataset=dataset, split="evaluation")
    scores = results.root / layout.path(layout.SCORES, stage=choice.stage, model=results.model, dataset=dataset)
    drawn = parquet.read_footer(samples).provenance
    entry = Dataset(**drawn["settings"]["entry"])
    follows = scores.exists() and parquet.read_footer(scores).provenance.get(FOLLOWS, False)
    return {"fields": entry.fields, "dpi": entry.dpi, "has_pdfs": drawn.get("has_pdfs", False), FOLLOWS: follows}


def table_of_answers(choice: Choice) -> str:
    return table_path("best_setting" if choice.stage == "methods" else "recommendation")


def _bar(results: Results, choice: Choice) -> dict[str, Any]:
    """Returns the quality that the study asked for, and the metric that it judged by, which `verify` goes on with."""
    if not results.is_sound(table := table_of_answers(choice)):
        return {}
    settings, rows = results.provenance(table)["settings"], results.rows(table).filter(dataset=results.dataset or "")
    bar = {key: settings[key] for key in ("retain", "confidence", "every_subset", "hourly_rate") if key in settings}
    scores = results.root / layout.path(layout.SCORES, stage=choice.stage, model=results.model, dataset=results.dataset)
    bar |= {"embedder": parquet.read_footer(scores).provenance["settings"]["embedder"]} if scores.exists() else {}
    return bar | (rows.select("metric", "against").row(0, named=True) if len(rows) else {})
