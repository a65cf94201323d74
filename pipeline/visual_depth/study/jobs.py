"""The job that makes each file of a study: its rule, its settings and its inputs.

The workflow's rules, `plan`, `clean` and `audit --config` all ask here, so they cannot disagree.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, cast

from visual_depth.config.sections import Section
from visual_depth.errors import InputError
from visual_depth.families.checkpoint import local_folder
from visual_depth.figures.inputs import FIGURE_OF, TABLES, input_name
from visual_depth.methods.cuts import Cut
from visual_depth.methods.registry import adapter_name
from visual_depth.names import STAGES, Split
from visual_depth.spec.jobs import GENERATING_RULES, Comparing, Drawing, OnModel, Setting
from visual_depth.store.job import Job
from visual_depth.store.schemas import VARIANT_KEYS
from visual_depth.study import layout, settings
from visual_depth.study.layout import Outputs, table_path
from visual_depth.study.study import Pair, Study

Inputs = Mapping[str, Sequence[str]]
# The stages whose token counts can give a pair's cost, the preferred one first.
COSTED_STAGES = ("cost", "truncation", "recovery")
STAGE_OF_TABLE = {path: stage for stage in STAGES for path in layout.stage_tables(stage).values()}


class Jobs:
    def __init__(self, study: Study, root: Path | None = None) -> None:
        self.study = study
        self.root = root or Path(study.config.results).expanduser()
        self._known: dict[str, Job[Any]] = {}

    def making(self, path: str) -> Job[Any]:
        """`path` is under the results folder."""
        if path not in self._known:
            try:
                job = self._find(path)
            except (KeyError, IndexError, StopIteration):
                raise InputError(f"{self.root / path} is no file of this study: see its models and datasets") from None
            self._known |= dict.fromkeys([path, *job.outputs.values()], job)
        return self._known[path]

    @property
    def targets(self) -> list[str]:
        """What `all` asks for."""
        stages = self.study.stages
        outputs = [*map(layout.stage_tables, stages), *(layout.figure(FIGURE_OF[stage]) for stage in stages)]
        outputs += [layout.table("cost")] * ("cost" in stages) + [layout.REPORT]
        return [path for each in outputs for path in each.values()]

    @cached_property
    def by_output(self) -> dict[str, Job[Any]]:
        """Every file of the whole study."""
        found: dict[str, Job[Any]] = {}
        pending = self.targets
        while pending:
            if (path := pending.pop()) not in found:
                job = self.making(path)
                found |= dict.fromkeys(job.outputs.values(), job)
                pending += job.all_inputs
        return found

    def shards(self, outputs: Outputs, pair: Pair, stage: str) -> list[str]:
        count = len(self.study.shards(pair.dataset, stage))
        return [layout.path(outputs, **pair._asdict(), shard=shard) for shard in range(count)]

    def generations(self, pair: Pair, stage: str) -> list[str]:
        return self.shards(layout.generations(stage), pair, stage)

    def _find(self, path: str) -> Job[Any]:
        study = self.study
        match PurePosixPath(path).with_suffix("").parts:
            case "models", model:
                return self._job("model", settings.for_model(study, model), {}, layout.MODEL, model=model)
            case "samples", dataset, "evaluation" | "training" as split:
                draw = settings.for_samples(study, dataset, cast(Split, split))
                return self._job("samples", draw, {}, layout.SAMPLES, dataset=dataset, split=split)
            case "activations", model, dataset, shard:
                own = settings.for_shard(study, Pair(model, dataset), "geometry", int(shard))
                return self._model_job("activations", own, "evaluation", {}, layout.ACTIVATIONS, shard=shard)
            case "measurements", model, dataset, shard:
                return self._measurements(Pair(model, dataset), shard)
            case "generations", stage, model, dataset, shard:
                return self._generation(stage, Pair(model, dataset), int(shard))
            case "adapters", model, dataset, folder, _:
                return self._adapter(Pair(model, dataset), folder)
            case "scores", stage, model, dataset:
                return self._scores(stage, Pair(model, dataset))
            case "costs", "methods", model, dataset:
                return self._method_costs(Pair(model, dataset))
            case "costs", model, dataset:
                pair = Pair(model, dataset)
                stage = next(stage for stage in COSTED_STAGES if study.takes_part(pair, stage))
                counts = {"generations": self.generations(pair, stage)}
                return self._model_job("cost", settings.for_cost(study, pair), "evaluation", counts, layout.COSTS)
            case ("report",) | ("cache", "receipts", "report"):
                return self._report()
            case ("figures", name) | ("cache", "receipts", name):
                return self._figure(name)
        return self._table(path)

    def _job(self, rule: str, own: Section, inputs: Inputs, outputs: Outputs, **wildcards: object) -> Job[Any]:
        named = {name: path.format(**wildcards) for name, path in outputs.items()}
        folder = local_folder(self.study.models[own.model].entry.source) if isinstance(own, OnModel) else None
        return Job(rule, own, self.root, inputs, named, source=str(folder.resolve()) if folder else None)

    def _model_job(
        self, rule: str, own: OnModel, split: Split, more: Inputs, outputs: Outputs, **wildcards: object
    ) -> Job[Any]:
        pair = {"model": own.model, "dataset": own.dataset}
        inputs = {
            "models": [layout.path(layout.MODEL, **pair)],
            "samples": [layout.path(layout.SAMPLES, **pair, split=split)],
        }
        return self._job(rule, own, {**inputs, **more}, outputs, **pair, **wildcards)

    def _measurements(self, pair: Pair, shard: str) -> Job[Any]:
        wildcards = {**pair._asdict(), "shard": shard}
        inputs = {"activations": [layout.path(layout.ACTIVATIONS, **wildcards)]}
        return self._job("geometry", settings.for_measuring(self.study, pair), inputs, layout.MEASUREMENTS, **wildcards)

    def _generation(self, stage: str, pair: Pair, shard: int) -> Job[Any]:
        own = settings.for_shard(self.study, pair, stage, shard)
        cuts = self.study.adapter_cuts(pair.model, stage) if stage in ("recovery", "decoding") else []
        methods = own.methods if isinstance(own, Comparing) else []
        names = [adapter_name(Cut(cut)) for cut in cuts] + [each.adapter for each in methods if each.adapter]
        inputs = {"adapters": [layout.path(layout.ADAPTER, **pair._asdict(), adapter=name) for name in names]}
        inputs |= self._calibration(pair, methods)
        split: Split = "training" if stage in ("teacher", "calibration") else "evaluation"
        return self._model_job(GENERATING_RULES[stage], own, split, inputs, layout.generations(stage), shard=shard)

    def _adapter(self, pair: Pair, name: str) -> Job[Any]:
        own = settings.for_adapter(self.study, pair, name)
        inputs = {"generations": self.generations(pair, "teacher")}
        inputs |= self._calibration(pair, [own.setting] if own.setting else [])
        return self._model_job("distil", own, "training", inputs, layout.ADAPTER, adapter=name)

    def _method_costs(self, pair: Pair) -> Job[Any]:
        own = settings.for_method_costs(self.study, pair)
        inputs = {"generations": self.generations(pair, "methods"), **self._calibration(pair, own.methods)}
        return self._model_job("method_costs", own, "evaluation", inputs, layout.METHOD_COSTS)

    def _calibration(self, pair: Pair, methods: Sequence[Setting]) -> dict[str, list[str]]:
        is_needed = any(setting.calibrated for setting in methods)
        return {"calibration": self.generations(pair, "calibration")} if is_needed else {}

    def _scores(self, stage: str, pair: Pair) -> Job[Any]:
        inputs = {"generations": self.generations(pair, stage)}
        if self.study.datasets[pair.dataset].entry.format == "lmms-eval":
            inputs["samples"] = [layout.path(layout.SAMPLES, dataset=pair.dataset, split="evaluation")]
        return self._job(
            "score", settings.for_scoring(self.study), inputs, layout.SCORES, stage=stage, **pair._asdict()
        )

    def _table(self, path: str) -> Job[Any]:
        study, name = self.study, PurePosixPath(path).stem
        inputs: Inputs
        if stage := STAGE_OF_TABLE.get(path):
            pairs = self._taking_part(stage)
            if stage == "geometry":
                inputs = {"results": [each for pair in pairs for each in self.shards(layout.MEASUREMENTS, pair, stage)]}
            elif stage == "methods":
                inputs = {"results": self._scores_of(stage), "costs": self._costs_of_methods()}
            else:
                inputs = {"results": self._scores_of(stage)}
            return self._job("tables", settings.for_tables(study, stage), inputs, layout.stage_tables(stage))
        gathering = settings.for_tables(study, None)
        if name == "cost":
            self._taking_part("cost")
            return self._job("tables", gathering, {"results": self._costs_of("cost")}, layout.table(name))
        if name == "controls":
            inputs = {"results": [table_path(f"controls/{stage}") for stage in study.stages if stage != "geometry"]}
            return self._job("tables", gathering, inputs, layout.table(name))
        if name == "recommendation":
            stages = ("truncation", "recovery")
            inputs = {stage: self._scores_of(stage) for stage in stages} | {"costs": self._costs_of(*stages)}
            inputs |= self._tables_of("geometry", "stabilisation")
            return self._job(name, settings.for_recommendation(study), inputs, layout.table(name))
        if name == "best_setting":
            self._taking_part("methods")
            inputs = {"scores": self._scores_of("methods"), "costs": self._costs_of_methods()}
            return self._job(name, settings.for_recommendation(study), inputs, layout.table(name))
        if name == "claims":
            scores = {stage: self._scores_of(stage) for stage in VARIANT_KEYS if stage != "methods"}
            inputs = {"models": self._model_cards(), **scores}
            inputs |= {"costs": self._costs_of(*COSTED_STAGES)}
            inputs |= self._tables_of("geometry", "geometry_samples", "stabilisation")
            return self._job(name, settings.for_claims(study), inputs, layout.table(name))
        raise KeyError(path)

    def _figure(self, name: str) -> Job[Any]:
        # The frontier is drawn without adapters where none are trained.
        absent = {"recovery"} - set(self.study.stages) if name == "frontier" else set()
        inputs = {input_name(table): [table_path(table)] for table in TABLES[name] if table not in absent}
        return self._job("figure", Drawing(name=name), inputs, layout.figure(name))

    def _report(self) -> Job[Any]:
        study = self.study
        datasets = sorted({pair.dataset for pair in study.pairs(*STAGES)})
        inputs = {
            "models": self._model_cards(),
            **{name: [table_path(name)] for name in ("recommendation", "claims", "controls")},
            **self._tables_of("methods", "best_setting"),
            **self._tables_of("truncation", "truncation"),
            "scores": [path for stage in VARIANT_KEYS for path in self._scores_of(stage)],
            "figures": [layout.figure(FIGURE_OF[stage])["receipt"] for stage in study.stages],
            "samples": [layout.path(layout.SAMPLES, dataset=dataset, split="evaluation") for dataset in datasets],
        }
        return self._job("report", settings.for_report(study), inputs, layout.REPORT)

    def _taking_part(self, stage: str) -> list[Pair]:
        if not (pairs := self.study.pairs(stage)):
            keys = "`methods` and `stages`" if stage == "methods" else "`stages`, `train_limit` and `task`"
            raise InputError(f"no model and dataset take part in {stage}. See {keys}.")
        return pairs

    def _scores_of(self, stage: str) -> list[str]:
        return [layout.path(layout.SCORES, stage=stage, **pair._asdict()) for pair in self.study.pairs(stage)]

    def _costs_of(self, *stages: str) -> list[str]:
        return [layout.path(layout.COSTS, **pair._asdict()) for pair in self.study.pairs(*stages)]

    def _costs_of_methods(self) -> list[str]:
        return [layout.path(layout.METHOD_COSTS, **pair._asdict()) for pair in self.study.pairs("methods")]

    def _tables_of(self, stage: str, *names: str) -> dict[str, list[str]]:
        """None of them if the stage is not run."""
        return {name: [table_path(name)] for name in names if stage in self.study.stages}

    def _model_cards(self) -> list[str]:
        return sorted({layout.path(layout.MODEL, model=pair.model) for pair in self.study.pairs(*STAGES)})
