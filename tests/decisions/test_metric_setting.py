import pytest

from visual_depth.errors import InputError
from visual_depth.scoring.metric import check_metric, files_of, named_metric, own_metric, own_score, resolved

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
    assert [named_metric({"caption": "bleu"}, task) for task in ("caption", "short")] == ["bleu", None]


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
        assert [own_score(resolved(metric), "a", [each]) for each in "ab"] == [1, 0]
        assert files_of([own_metric(metric), own_metric("bleu"), own_metric(None)]) == [file.resolve()]


@pytest.mark.parametrize("name", ["percent", "undefined", "silent", "failing"])
def test_a_bad_score_names_the_function_and_the_text(file, name):
    with pytest.raises(InputError, match=f"{name} .* on 'a cat'"):
        own_score(resolved(f"{file}:{name}"), "a cat", ["a dog"])
