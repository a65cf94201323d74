"""`Precision` and `Model` in a study: its plan, its checks and its exports."""

import json
import shutil
import subprocess
import sys
from collections import Counter
from contextlib import chdir
from copy import deepcopy
from pathlib import Path
from runpy import run_path
from types import SimpleNamespace

import polars as pl
import pytest

from in_process import counting, jobs_of, make, outdated
from tiny_models import picture
from tiny_study import QUESTIONS, TinyStudy
from visual_depth import (
    InputError,
    load_cut,
)
from visual_depth.backends.engine.kernels import this_cpu
from visual_depth.commands.export import export
from visual_depth.config.files import parse_config
from visual_depth.study import precisions
from visual_depth.study.study import Pair, Study
from visual_depth.workflow.preflight import before_running, check_config
from visual_depth.workflow.resources import Site

SMALL = {"use": "Model", "source": "./small"}
SHARD = "generations/methods/tiny/questions/0.parquet"


@pytest.fixture
def config(tiny_folder, shallow, tmp_path, monkeypatch):
    study = TinyStudy(tmp_path, tiny_folder("llava"), datasets=[QUESTIONS | {"stages": ["methods"]}])
    shutil.copytree(shallow, tmp_path / "small")
    monkeypatch.chdir(tmp_path)
    study.config["models"][0] |= {"dtype": "float32", "device": "cpu"}
    return study.config


def tried(config, methods, **model):
    own = deepcopy(config) | {"methods": methods}
    own["models"][0] |= model
    return Study(parse_config(own))


@pytest.mark.parametrize(
    ("programs", "flags", "model", "expected"),
    [
        ((), "avx2", {"device": "auto"}, ["int8"]),
        ((), "avx2 avx512_bf16", {"device": "auto"}, ["bfloat16", "int8"]),
        ((), "avx2 avx512_bf16", {"dtype": "auto"}, ["int8"]),
        ((), "sse2", {}, []),
        (("nvidia-smi",), "avx2", {"device": "auto"}, ["bfloat16"]),
        (("nvidia-smi",), "avx2", {}, ["int8"]),
        # On a cluster, the node that parses the workflow must not matter.
        *((("sbatch", *gpu), "avx2", {"device": "auto"}, ["bfloat16"]) for gpu in ((), ("nvidia-smi",))),
        *((("sbatch",), flags, {}, ["int8"]) for flags in ("sse2", "avx2 avx512_bf16")),
    ],
)
def test_auto_takes_the_precisions_that_suit_the_hardware(config, monkeypatch, programs, flags, model, expected):
    for name in ("ONEDNN_MAX_CPU_ISA", "SLURM_JOB_ID", "SLURM_CONF"):
        monkeypatch.delenv(name, raising=False)
    Path("cpuinfo").write_text(f"flags : {flags}")
    monkeypatch.setattr(precisions, "CPU_INFO", Path("cpuinfo"))
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    monkeypatch.setattr("shutil.which", lambda name: f"/opt/bin/{name}" if name in programs else None)
    for use in ["auto", *["Precision"] * bool(expected)]:
        entries = [each.entry for each in tried(config, [use], **model).methods(Pair("tiny", "questions")).settings]
        assert [each["dtype"] or each["tower"] for each in entries if each["use"] == "Precision"] == expected


@pytest.mark.parametrize(
    ("entry", "model", "cause"),
    [
        ({"use": "Precision", "dtype": "float32"}, {}, "base runs in float32 already"),
        ({"use": "Precision", "dtype": "bfloat16"}, {"dtype": "auto"}, "give the model a `dtype`"),
        ({"use": "Precision", "tower": "int8"}, {"device": "cuda"}, "only for a CPU"),
        (SMALL | {"distil": True}, {}, "cannot be distilled"),
        ({"use": "Model", "source": "./nowhere"}, {}, "neither a folder nor a Hub id"),
        ({"use": "Model"}, {}, "Model needs source"),
        ({"use": "Then", "first": SMALL, "second": {"use": "ShortV", "frozen": 1}}, {}, "ranked on base"),
    ],
)
def test_a_study_refuses_before_any_job(config, entry, model, cause):
    with pytest.raises(InputError, match=cause):
        check_config(tried(config, [entry], **model))


def test_a_job_asks_for_the_memory_of_all_its_weights(config):
    def megabytes(*methods):
        model = tried(config, ["Cut", *methods], billions=2).models["tiny"]
        return Site(local=False).request(model, 60, attempt=1)["mem_mb"]

    half = {"use": "Precision", "dtype": "bfloat16"}
    assert megabytes(half, {"use": "Then", "first": half, "second": {"use": "Cut"}}) - megabytes() == 2 * 4000
    assert megabytes({"use": "Precision", "tower": "int8"}) == megabytes() < megabytes(SMALL)


def test_planning_needs_no_torch_and_prefetch_finds_the_other_model(config):
    config |= {"methods": ["auto", SMALL, {"use": "Precision", "dtype": "float16"}], "scoring": {"embedder": "./tiny"}}
    Path("my.yaml").write_text(json.dumps(config))
    program = (
        "import sys; from pathlib import Path; from visual_depth.commands.plan import prefetch\n"
        "prefetch(Path('my.yaml')); sys.exit('torch' in sys.modules)"
    )
    assert (
        "/small" in subprocess.run([sys.executable, "-c", program], check=True, capture_output=True, text=True).stdout
    )


def test_the_preflight_refuses_an_option_that_the_other_models_processor_lacks(config):
    config["methods"] = [SMALL | {"processor": {"do_image_spliting": False}}]
    here = SimpleNamespace(run=lambda task: task.work())
    with pytest.raises(InputError, match=r"Model\(.*small.*unknown key 'do_image_spliting'"):
        before_running(jobs_of(config), outdated(config, SHARD), here)


@pytest.mark.skipif(not this_cpu().has_int8, reason="this CPU has no int8 kernel")
def test_a_study_stores_their_replies_and_its_exports_give_the_same(config, tiny_folder, tmp_path):
    cascade = {"use": "Cascade", "first": SMALL, "threshold": 0.05}
    config["methods"] = [
        SMALL,
        cascade,
        {"use": "Precision", "tower": "int8"},
        {"use": "Precision", "dtype": "float16"},
    ]
    assert make(config, "scores/methods/tiny/questions.parquet")["loads"] == 3
    assert len(list(Path("results/cache/self_check/tiny").iterdir())) == 3
    rows = pl.read_parquet(f"results/{SHARD}").drop_nulls("setting")
    for number, ((label,), own) in enumerate(rows.group_by("setting")):
        export(Path("results"), tmp_path / f"export-{number}", None, None, None, False, label, False)
        asked = [([picture(index)], f"What is number {index}?") for index in (int(each[0]) for each in own["truth"])]
        with chdir(tmp_path / f"export-{number}"), counting() as counts:
            script = run_path("run.py")
            assert [script["reply"](images, script["worded"](text)) for images, text in asked] == own["text"].to_list()
            assert counts["loads"] == 1 + label.startswith("Cascade")
        if label == "Model('./small')":
            exported = tmp_path / f"export-{number}"
    assert number == 3 and not outdated(config, SHARD)

    shutil.rmtree("small")
    shutil.copytree(tiny_folder("smolvlm"), "small")
    with pytest.raises(InputError, match="not those that the setting Model was made for"):
        load_cut(exported)
    assert make(config, SHARD)["loads"] == 2
    again = pl.read_parquet(f"results/{SHARD}").drop_nulls("setting")
    changed = Counter(again.filter(again["text"] != rows["text"])["method"])
    assert changed["Model"] and not changed["Precision"]
