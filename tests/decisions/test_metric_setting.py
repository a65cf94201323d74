import pytest

from visual_depth.errors import InputError
from visual_depth.scoring.metric import check_metric, metric_files, metric_for, own_score

SOURCE = """
import numpy
def good(text, references): return numpy.bool_(text in references)
def percent(text, references): return 80
def undefined(text, references): return float("nan")
def silent(text, references): pass
def failing(text, references): return references[5]
def unary(text): return 1
"""


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "own_metrics.py"
    path.write_text(SOURCE)
    return path


def test_a_mapping_leaves_other_tasks_their_main_metric():
    assert [metric_for({"caption": "bleu"}, task) for task in ("caption", "short")] == ["bleu", "exact_match"]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("rougel", "nearest valid one for task 'caption' is 'rouge"),
        ("bleu", "'bleu' does not suit task 'short'"),
        ({"choice": "bleu"}, "'bleu' does not suit task 'choice'"),
        ("absent.py:f", "cannot load 'absent.py'"),
        ("absent_module:f", "cannot load 'absent_module'"),
        ("{file}:absent", "has no function 'absent'"),
        ("{file}:unary", "two arguments"),
    ],
)
def test_a_bad_setting_is_explained(file, setting, message):
    with pytest.raises(InputError, match=message):
        check_metric(setting.format(file=file) if isinstance(setting, str) else setting, {"caption", "short"})


def test_functions_load_from_files_and_modules(file, monkeypatch):
    monkeypatch.syspath_prepend(file.parent)
    for metric in (f"{file}:good", "own_metrics:good"):
        check_metric(metric, {"caption", "choice"})
        assert (own_score(metric, "a", ["a"]), own_score(metric, "a", ["b"])) == (1, 0)
        assert metric_files(metric) == metric_files({"short": metric, "caption": "bleu"}) == [file.resolve()]
    assert metric_files(None) == []


@pytest.mark.parametrize("name", ["percent", "undefined", "silent", "failing"])
def test_a_bad_score_names_the_function_and_the_text(file, name):
    with pytest.raises(InputError, match=f"{name} .* on 'a cat'"):
        own_score(f"{file}:{name}", "a cat", ["a dog"])
