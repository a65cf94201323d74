"""What the config's `methods` may say, and what is refused before any job."""

import sys
from pathlib import Path

import pytest
import yaml

from in_process import jobs_of
from tiny_study import QUESTIONS, TinyStudy
from visual_depth import InputError
from visual_depth.config.files import load_config, parse_config
from visual_depth.paper.stages import SCORED, left_out, notices, stages_of
from visual_depth.study.study import Pair
from visual_depth.workflow.preflight import check_config

HEAD = "from dataclasses import dataclass\nfrom visual_depth import *\n"
PLAIN = HEAD + "@dataclass(frozen=True)\nclass Mine(Method):\n    share: float = 0.5\n"


@pytest.fixture
def checked(tiny_folder, tmp_path, monkeypatch):
    """Gives the study of a LLaVA with these methods."""
    config = TinyStudy(tmp_path / "study", tiny_folder("llava")).config
    monkeypatch.chdir(tmp_path / "study")
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def study(methods, **changes):
        made = jobs_of(config | {"methods": methods} | changes).study
        check_config(made)
        return made

    return study


def settings(study):
    return study.methods(Pair("tiny", "questions")).settings


def test_auto_leaves_out_with_a_notice_what_a_list_is_refused_for(checked):
    Path("tests.csv").write_text("image,question\n0.png,What?")
    untrained = [QUESTIONS | {"source": "tests.csv"}]
    study = checked("Auto", datasets=untrained)
    said = [notice for notice in notices(study) if "is left out for model 'tiny'" in notice]
    assert [notice.split()[0] for notice in said] == ["ShortV", "Resolution", "Then", "Cascade"]
    assert not {"Resolution", "ShortV", "Then"} & {setting.entry["use"] for setting in settings(study)}
    with pytest.raises(InputError, match=r"methods\[1\]: Resolution suits no model .* one size"):
        checked(["FastV", "Resolution"])
    with pytest.raises(InputError, match=r"FastV\+adapter suits no .* `train_limit`"):
        checked([{"use": "FastV", "distil": True}], datasets=untrained)


def test_a_named_method_may_suit_only_some_models(checked, tiny_folder):
    models = [{"name": "tiny", "source": "./tiny"}, {"name": "other", "source": str(tiny_folder("qwen2_vl"))}]
    assert SCORED["methods"].pairs(checked("Resolution", models=models)) == [("other", "questions")]


def test_only_a_file_with_the_key_runs_methods(checked):
    Path("my.yaml").write_text("seed: 1")
    assert load_config(None).methods and load_config(Path("my.yaml")).methods is None
    assert "methods" not in [*(stage.name for stage in stages_of(checked(None))), *left_out(checked(None))]
    with pytest.raises(InputError, match="add `methods: auto`"):
        checked(None, datasets=[QUESTIONS | {"stages": ["methods"]}])
    config = checked(yaml.safe_load("[auto, FastV, {use: Cut, layer: [1, 2]}]")).config
    assert parse_config(config.model_dump(mode="json")) == config


@pytest.mark.parametrize(
    ("methods", "code", "cause"),
    [
        ("[{share: 0.5}]", "", "methods: .* is neither `auto`"),
        ("[{use: auto, share: 0.5}]", "", "takes no parameter such as 'share'"),
        ("[{use: Cut, distil: maybe}]", "", "true or false"),
        ("[{use: CUT, distil: }, fastw]", "", r"methods\[1\], for model 'tiny': .* nearest built-in one is 'FastV'"),
        ("[{use: FastV, share: []}]", "", "list for 'share' is empty"),
        ("[{use: Cut, layer: [1, 9]}]", "", r"Cut\(layer=9\) is outside"),
        ("[{use: mine.py}]", PLAIN, "names no class"),
        ("[{use: 'gone.py:Mine'}]", "", "cannot load 'gone.py': FileNotFoundError"),
        ("[{use: 'mine.py:Mine'}]", "def broken(:", "cannot load 'mine.py': SyntaxError"),
        ("[{use: 'mine.py:Mien'}]", PLAIN, "no subclass of Method named 'Mien'; it has Mine"),
        ("[{use: 'mine.py:Mine', ratio: 1}]", PLAIN, "no parameter 'ratio'; it has share"),
        ("[{use: 'mine.py:Mine', share: .nan}]", PLAIN, "parameters are finite numbers"),
        ("[{use: 'mine.py:Mine'}]", PLAIN.replace(" = 0.5", ""), "Mine needs share"),
        ("[{use: 'mine.py:Mine'}]", PLAIN.replace("@dataclass(frozen=True)\n", ""), "needs the line @dataclass"),
        ("[{use: 'mine.py:Mine'}]", PLAIN + "    def steps(self, layers): return [1]", "1 is not a step"),
        ("[{use: 'mine.py:Mine', share: [1, 0]}]", PLAIN + "    label = 'Same'", "would both be called Same"),
        ("[FastV, {use: 'mine.py:FastV', share: 1}]", PLAIN.replace("Mine", "FastV"), "have one name"),
    ],
)
def test_a_bad_entry_is_refused_with_its_place_and_cause(checked, methods, code, cause):
    Path("mine.py").write_text(code)
    with pytest.raises(InputError, match=cause):
        checked(yaml.safe_load(methods))


@pytest.mark.parametrize("use", ["kit/mine.py:Mine", "kit.mine:Mine"])
def test_the_hash_covers_the_users_files_that_the_method_imports(checked, use):
    helper = "scores" if ".py" in use else "kit.scores"
    Path("kit").mkdir()
    for name, text in {"mine": f"import {helper}\n{PLAIN}", "scores": "", "unrelated": ""}.items():
        Path("kit", f"{name}.py").write_text(text)
    (first,) = settings(checked([use]))
    Path("kit/unrelated.py").write_text("edited = True")
    assert settings(checked([use])) == [first]
    Path("kit/scores.py").write_text("edited = True")
    assert settings(checked([use])) != [first]
    with pytest.raises(InputError, match="was edited after this run began"):
        first.rebuilt(())
