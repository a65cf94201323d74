"""The best setting as the report opens with it and as a run ends with it."""

import shlex

import pytest

from report.made_up_results import MARKUP, MODEL, files, report_job
from visual_depth.workflow.progress import closing_lines

TABLE = "tables/best_setting.parquet"
SHARED = {"model": MODEL, "dataset": "photos", "metric": "semantic_similarity", "against": "truth", "n": 400}
SHARED |= {"base_score": 0.612, "images": 400, "total_images": 500, "source": "t.csv"}
OF_BASE = "Base scores 0.612 on 400 of the 500 images of t.csv, by semantic_similarity."
PLAIN = SHARED | {
    "runs_in": "any engine",
    "setting": "Resolution(0.5)",
    "retained": 0.99,
    "low": 0.96,
    "confirmed": True,
    "recommended": False,
    "flops_saved": 0.79,
    "latency_saved": 0.61,
    "latency_saved_low": 0.58,
    "latency_saved_high": 0.74,
    "note": "Confirmed on 400 images.",
}
OURS = PLAIN | {"runs_in": "visual-depth", "setting": "Mine(0.1)", "recommended": True, "latency_saved": 0.72}
UNSURE = PLAIN | {"confirmed": False, "n_needed": 800, "outcome": "undecided", "explanation": "Too few."}
NOTHING = OURS | {"setting": None, "confirmed": False, "recommended": False, "outcome": "keep base"}
NOTHING |= {"explanation": "All fall short."}


def shown(root, *rows):
    job = report_job(root, files() | {TABLE: ("best_setting", list(rows))})
    job.run()
    return job.output().read_text(encoding="utf-8"), closing_lines(root, {TABLE, "report.html"})


def test_both_answers_come_first_and_the_next_command_exports(tmp_path):
    page, lines = shown(tmp_path, PLAIN, OURS)
    assert page.index("Use Mine(0.1), which runs in") < page.index('id="cuts"')
    assert lines[0] == f"{MODEL} on photos: {OF_BASE}" and OF_BASE in page
    assert lines[1] == "  Use Mine(0.1), which runs in visual-depth's runtime."
    assert "It saves 72% of the time" in page and "nothing of ours is Resolution(0.5), which saves 61%" in page
    assert "It saves 72% of the time" in lines[2] and "use Resolution(0.5): it saves 61%" in "\n".join(lines)
    assert shlex.split(lines[-1]) == ["Next:", "visual-depth", "export", str(tmp_path), "best", "--best"]


def test_each_dataset_gets_a_command_that_a_shell_reads_whole(tmp_path):
    _, lines = shown(tmp_path, PLAIN, OURS, *(row | {"dataset": "my shapes"} for row in (PLAIN, OURS)))
    assert shlex.split(lines[-1])[-3:] == ["best-my shapes", "--best", "--dataset=my shapes"]


@pytest.mark.parametrize(
    ("rows", "headline", "step"),
    [
        ((UNSURE, NOTHING), "Too little evidence to tell.", "800 samples and a `limit`"),
        ((NOTHING,), "Change nothing.", "methods --long"),
    ],
)
def test_what_is_not_confirmed_is_not_exported(tmp_path, rows, headline, step):
    page, lines = shown(tmp_path, *rows)
    assert "--best" not in page and lines[1].strip() == headline
    assert step in lines[-1] and "export" not in lines[-1].replace(str(tmp_path), "")


def test_the_reason_to_change_nothing_comes_from_what_was_tried(tmp_path):
    untried = NOTHING | {"runs_in": "any engine", "outcome": "not tried", "explanation": "None was tried."}
    assert shown(tmp_path, untried, NOTHING)[1][2].strip() == "All fall short."


def test_a_label_stays_text(tmp_path):
    page, _ = shown(tmp_path, PLAIN | {"note": MARKUP}, OURS | {"setting": MARKUP})
    assert "<img src=x" not in page and "<b>{{" not in page


def test_a_table_that_this_run_did_not_vouch_for_is_not_announced(tmp_path):
    shown(tmp_path, PLAIN, OURS)
    assert closing_lines(tmp_path, {"figures/geometry.png"}) == [f"Figures: {tmp_path / 'figures'}"]
