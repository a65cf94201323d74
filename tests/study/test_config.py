import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tiny_study import COMMAND
from visual_depth import InputError
from visual_depth.cli import main
from visual_depth.config.files import DEMO, PAPER, Config, load_config, parse_config, read_yaml
from visual_depth.config.sections import resolve_cuts
from visual_depth.paper.substitution import substitution_pairs
from visual_depth.study.study import Study
from visual_depth.workflow.jobs import Jobs
from visual_depth.workflow.work import WorkLeft


@pytest.fixture
def config(tmp_path):
    def load(text, encoding="utf-8"):
        (tmp_path / "my.yaml").write_text(text, encoding)
        return load_config(tmp_path / "my.yaml")

    return load


def test_the_demos_other_sections_are_the_defaults():
    demo = read_yaml(DEMO)
    assert load_config(None) == Config(
        **{key: demo[key] for key in ("models", "datasets", "methods", "search", "recommendation")}
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_as_people_type_it(config, encoding):
    typed = (
        "Truncation: {Cuts: '12, 50 %'}\r\nrecovery: {learning-rate: 1e-4}\r\ngeometry:\r\n"
        "Datasets: [{name: 2024, format: Demo, stages: Geometry}]"
    )
    clean = (
        "truncation: {cuts: [12, 50%]}\nrecovery: {learning_rate: 0.0001}\n"
        "datasets: [{name: '2024', format: demo, stages: [geometry]}]"
    )
    assert config(typed, encoding) == config(clean)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("truncaton: {}", "unknown key 'truncaton'; the nearest valid key is 'truncation'"),
        ("datasets: [{name: a, format: demo, limt: 3}]", r"datasets\[0\]: unknown key 'limt'.*'limit'"),
        ("datasets: [{name: a, format: photos}]", r"datasets\[0\].format: .*'folder'.*not 'photos'"),
        ("datasets: [{name: a, format: folder}]", "needs a `source`"),
        ("datasets: [{name: a, format: demo}, {name: A, format: demo}]", "2 entries are named 'a'"),
        ("models: [{name: ../up, source: a/b}]", "will name a folder"),
        ("truncation: {cuts: [0.5]}", "neither a layer"),
        ("truncation: {cuts: [150%]}", "neither a layer"),
        ("seed: 1\nseed: 2", "(?s)'seed' is given twice.*line 2"),
        ("- a", "expected keys"),
        ("", "expected keys"),
    ],
)
def test_a_wrong_config_names_the_file_the_key_and_the_cause(config, text, message):
    with pytest.raises(InputError, match=message) as refusal:
        config(text)
    assert "my.yaml" in str(refusal.value)


@pytest.mark.parametrize(("typed", "name"), [("Zoe\u0308", "Zo\xeb"), ("चित्र", "चित्र")])
def test_a_name_may_be_in_any_script(config, typed, name):
    assert config(f"datasets: [{{name: {typed}, format: demo}}]").datasets[0].name == name


def test_a_name_is_printed_on_a_terminal_that_lacks_its_letters(tmp_path, monkeypatch):
    (tmp_path / "my.yaml").write_text("models: [{name: Zo\xeb, source: a/b, layers: 4}]", "utf-8")
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    assert b"Zo\\xeb" in subprocess.check_output([*COMMAND, "plan", "--config", tmp_path / "my.yaml"])


def test_shares_round_half_up():
    assert resolve_cuts(["25%", "75%", "15%", 8], 30) == [5, 8, 23]


@given(st.integers(1, 80), st.integers(1, 90))
def test_the_grid_always_reaches_the_last_state(layers, step):
    pairs = substitution_pairs(layers, step)
    assert (0, layers) in pairs
    assert all(source % step == 0 and source < target for source, target in pairs)


def test_the_papers_study_is_planned_without_a_download(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr("visual_depth.study.study.read_config", None)
    left = WorkLeft(Jobs(Study(load_config(PAPER))), tmp_path)
    planned = {(stage, model): work for stage, model, work in left.by_stage_and_model()}
    truncation = planned["truncation", "llava-1.5-7b"]
    assert (truncation.model_jobs, truncation.generations) == (2 * 15, 3 * 1901 * (33 + 4))
    assert {model for stage, model in planned if stage == "reasoning"} == {"llava-1.5-7b", "qwen2.5-vl-7b"}
    assert main(["plan", "--config", str(PAPER)]) == 0
    assert "211,011" in capsys.readouterr().out


def test_init_writes_the_demo_and_overwrites_nothing(tmp_path):
    assert [main(["init", str(tmp_path / "new.yaml")]) for _ in range(2)] == [0, 1]
    assert load_config(tmp_path / "new.yaml") == load_config(None)


def test_init_writes_the_papers_config_unless_asked_for_another_model_too(tmp_path):
    path = tmp_path / "paper.yaml"
    assert main(["init", str(path), "--paper", "--model", "owner/name"]) == 1 and not path.exists()
    assert main(["init", str(path), "--paper"]) == 0
    assert len(load_config(path).models) == 9


def test_planning_drawing_and_auditing_import_no_torch():
    modules = ["workflow.jobs", "workflow.preflight", "workflow.workers", "figures.render", "commands.audit"]
    code = (
        "".join(f"import visual_depth.{module}\n" for module in modules) + "import sys; print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


@pytest.mark.parametrize("text", ["search: {}", "search:", "Search: true", "search: {minutes: 5}\nmethods:"])
def test_a_search_races_every_method_unless_some_are_named(tmp_path, text):
    (tmp_path / "my.yaml").write_text(text)
    config = load_config(tmp_path / "my.yaml")
    assert config.search and not config.search.models and config.methods == [{"use": "auto"}]
    assert parse_config(config.model_dump(mode="json")) == config


def test_a_users_file_takes_neither_the_demos_search_nor_its_lower_bar(tmp_path):
    (tmp_path / "my.yaml").write_text("seed: 1")
    config = load_config(tmp_path / "my.yaml")
    assert (config.search, config.methods, config.recommendation.retain, len(config.models)) == (None, None, 0.95, 1)
    assert parse_config(config.model_dump(mode="json")) == config


@pytest.mark.parametrize(
    ("text", "message"),
    [("recommendation: {looks: 3}", "looks: remove it"), ("search: {datasets: chart}", "the nearest is 'charts'")],
)
def test_a_wrong_key_of_a_search_is_named(tmp_path, text, message):
    (tmp_path / "my.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_config(tmp_path / "my.yaml")
