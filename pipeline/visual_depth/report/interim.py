"""The report of a run that was stopped: the answers so far, with no figures."""

from collections.abc import Sequence
from pathlib import Path

from visual_depth.core.stored_answer import StoredAnswer
from visual_depth.files import atomic
from visual_depth.report.page import FORMAT_VERSION, templates
from visual_depth.study import layout


def write_interim_report(root: Path, answers: Sequence[StoredAnswer]) -> Path:
    """Writes the page in the report's place. It has no receipt, so the next run replaces it."""
    template = templates("visual_depth.report", autoescape=True).get_template("interim.html")
    (root / layout.REPORT["receipt"]).unlink(missing_ok=True)
    with atomic(page := root / layout.REPORT["page"]) as draft:
        draft.write_text(template.render(answers=answers, format_version=FORMAT_VERSION), encoding="utf-8")
    return page
