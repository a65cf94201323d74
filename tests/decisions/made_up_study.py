"""A results folder filled with made-up scores."""

import json
from collections import defaultdict
from pathlib import Path

import numpy as np
import polars as pl

from visual_depth.names import MAIN_METRIC
from visual_depth.paper.claims.table import Claims
from visual_depth.paper.recommendation import Recommend
from visual_depth.store import parquet
from visual_depth.store.schemas import TIME_SAVED
from visual_depth.study.methods import BestSetting

LAYERS = 12
FORMS = {"caption": "caption", "short": "short", "choice": "letter"}


class Study:
    def __init__(self, root: Path, n=200):
        self.root, self.n, self.files, self.datasets, self.warnings = root, n, {}, {}, {}
        self.rng = np.random.default_rng(0)

    def add(self, name, kind, rows):
        self.files.setdefault((name, kind), []).extend(rows)

    def near(self, mean, spread=0.03):
        return (mean + self.rng.normal(0, spread, self.n)).clip(0, 1)

    def scores(self, stage, task, base=None, truth=None, model="m", dataset=None, **columns):
        """One variant's rows. A score or column is one value for all samples, or an array."""
        dataset, metric = dataset or task, MAIN_METRIC[task]
        columns = {"form": FORMS[task], metric: base, f"{metric}_truth": truth, **columns}
        columns |= {"answer_match_truth": truth} if task == "short" else {}
        columns = {key: pl.Series(v) if isinstance(v, np.ndarray) else [v] * self.n for key, v in columns.items()}
        ids = [f"{dataset}{index}" for index in range(self.n)]
        frame = pl.DataFrame({"model": model, "dataset": dataset, "task": task, "sample": ids, "image": ids} | columns)
        self.add(f"scores/{stage}/{model}/{dataset}", "scores", frame.to_dicts())

    def base(self, stage, task, **columns):
        self.scores(stage, task, 1.0, **{"control": "base", "cut": LAYERS, **columns})

    def drawn(self, dataset, subsets, **footer):
        rows = [{"sample": f"{dataset}{index}", "subset": str(subset)} for index, subset in enumerate(subsets)]
        footer = {"settings": {"task": "short"}} | footer
        parquet.write(self.root / f"samples/{dataset}/evaluation.parquet", "samples", [rows], footer)
        self.datasets[dataset] = {}

    def costs(self, dataset, prefill=lambda cut: 2.0 + cut, decode=lambda cut: 1.0):
        """Each layer that the image is spared saves a twentieth of everything."""
        self.files[f"costs/m/{dataset}", "cost"] = [
            {"model": "m", "dataset": dataset, "task": dataset, "cut": cut, "setting": f"Cut({cut})", "n": self.n}
            | {"vision_gflops": 5.0, "prefill_gflops": prefill(cut), "decode_gflops": decode(cut)}
            | dict.fromkeys(("flops_saved", *TIME_SAVED, "cache_saved"), (LAYERS - cut) / 20)
            for cut in range(LAYERS + 1)
        ]

    def setting(self, task, label, entry, saved, *scores, adapted=False, **columns):
        """A setting's scores, and its cost: it saves this share of the FLOPs and of the time."""
        keys = {"method": entry["use"], "setting": label, "adapted": adapted}
        self.scores("methods", task, *scores, **keys, **columns)
        times = {"vision_ms": 600, "first_token_ms": 300, "latency_ms": 1000}
        cost = {"entry": json.dumps(entry), "flops_saved": saved, **dict.fromkeys(TIME_SAVED, saved)}
        cost["runs_in"] = "any engine" if entry["use"] == "Resolution" else "visual-depth"
        cost |= {name: ms * (1 - saved) for name, ms in times.items()}
        self.add(
            f"costs/methods/m/{task}", "method_costs", [{"model": "m", "dataset": task, "task": task} | keys | cost]
        )

    def _run(self, job_type, settings):
        inputs = defaultdict(list)
        for (name, kind), rows in self.files.items():
            folder, second, *_ = name.split("/")
            key = second if folder in ("scores", "tables") else folder
            inputs[{"methods": "scores"}.get(key, key)].append(f"{name}.parquet")
            footer = {"models": {}, "datasets": self.datasets, "warnings": self.warnings.get(name, [])}
            parquet.write(self.root / f"{name}.parquet", kind, [rows], footer)
        job = job_type(seed=0, **settings, root=self.root, inputs=inputs, outputs={"table": "table.parquet"})
        job.run()
        return pl.read_parquet(job.output())

    def recommend(self, **settings):
        for name in [name for name, kind in self.files if kind == "scores"]:
            self.costs(name.rpartition("/")[2])
        defaults = {"retain": 0.95, "confidence": 0.95, "metric": None, "vtw_threshold": 0.003}
        table = self._run(Recommend, defaults | settings)
        return table.rows_by_key(["dataset", "adapted"], named=True, unique=True)

    def best(self, **settings):
        table = self._run(BestSetting, settings)
        return table.rows_by_key(["dataset", "runs_in"], named=True, unique=True)

    def claims(self):
        return self._run(Claims, {"tolerance": 0.1})

    def claim(self, name):
        return self.claims().row(by_predicate=pl.col("claim") == name, named=True)
