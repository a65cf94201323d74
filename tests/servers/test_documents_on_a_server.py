"""Boxes, fields and PDFs, from a study to its export."""

import json
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest

from data.sample_files import encoded, write
from fake_server import shade, shade_in
from in_process import make
from servers.helpers import answer_of, config_for, questions
from visual_depth import load_cut
from visual_depth.cli import main


def replying(server, text_of):
    """Has the server reply with what a function makes of the image's shade and side, and of the request."""

    def fault(body, number):
        shade, side = shade_in(body)
        return {"message": {"role": "assistant", "content": "none" if side is None else text_of(shade, side, body)}}

    server.fault = fault
    return server


def run_py(*arguments):
    return subprocess.run([sys.executable, "out/run.py", *arguments], capture_output=True, text=True, check=True).stdout


def box(shade, side):
    return json.dumps([{"bbox_2d": [each * side // 448 for each in (2 * shade, 40, 300, 400)], "label": "parcel"}])


@pytest.mark.parametrize("in_pixels", [True, False])
def test_a_box_is_scored_and_exported_in_the_pixels_of_the_users_image(serve, in_pixels):
    server = replying(serve(seconds_a_token=1e-4), lambda shade, side, body: box(shade, side if in_pixels else 448))
    rows = [{"image": row["image"], "question": "Locate the parcel."} for row in questions(16)]
    answer = answer_of(config_for(server, rows))
    assert (answer["metric"], answer["confirmed"], answer["retained"]) == ("box_iou", True, 1)
    assert "single word" not in str(server.questions[0])

    assert main(["export", "results", "out"]) == 0
    shade(7).save("7.png")
    assert load_cut("out").answer([shade(7)], "Locate it.") == run_py("7.png", "--question", "?").strip() == box(7, 448)
    assert ("map them back" in Path("out/README.md").read_text()) == in_pixels
    assert main(["verify", "out", "--data", "rows.jsonl", "--strict"]) == 0


def test_fields_of_pdfs_are_asked_in_turn_and_the_export_says_at_which_resolution(serve):
    def value(shade, side, body):
        return f"RM {round(shade / 10)}.00" if "total" in str(body) else "1 May 2020" * (side > 150) or "unreadable"

    server = replying(serve(seconds_a_token=2e-4), value)
    for number in range(20):
        write(f"d/{number}.pdf", encoded(shade(10 * number, 144), "PDF", resolution=72))
        write(f"d/{number}.json", json.dumps({"total": number, "date": "2020-05-01"}))
    fields = {"total": "What is the total?", "date": "What is the date?"}
    dataset = {"format": "folder", "source": "d", "fields": fields}
    config = config_for(server, [], [{"use": "Dpi", "dpi": [100, 50]}], dataset=dataset, search=None)
    assert answer_of(config)["setting"] == "Dpi(100)"
    make(config, "tables/subsets.parquet")
    subsets = pl.read_parquet("results/tables/subsets.parquet").filter(setting="Dpi(50)")
    assert subsets["subset", "n", "retained", "falls_short"].rows() == [
        ("field:date", 20, 0, True),
        ("field:total", 20, 1, False),
    ]

    assert main(["export", "results", "out"]) == 0
    card, read = Path("out/README.md").read_text(), {"total": "RM 3.00", "date": "1 May 2020"}
    assert "Render a PDF's pages at 150 dpi" in card and "shrunk to 100 dpi" in card
    server.requests.clear()
    assert json.loads(load_cut("out").answer(["d/3.pdf"])) == json.loads(run_py("d/3.pdf#1")) == read
    assert {shade_in(body)[1] for body in server.questions} == {200}
    assert main(["verify", "out", "--data", "d", "--strict"]) == 0


def test_each_field_of_a_json_reply_has_a_score_and_a_failing_one_is_named_on_the_card(serve):
    others = {f"line {n}": "x" for n in range(9)}
    server = replying(serve(), lambda shade, side, body: json.dumps(others | {"lot": shade + (side < 448)}))
    rows = [row | {"answer": others | {"lot": n, "note": None}} for n, row in enumerate(questions(30))]
    answer = answer_of(config := config_for(server, rows, search=None))
    assert answer["confirmed"] and answer["retained"] == pytest.approx(0.9)
    assert answer["weak_subsets"] == "It falls under the bar in the field 'lot', where it keeps 0% on 30 samples."
    make(config, "tables/subsets.parquet")
    assert len(pl.read_parquet("results/tables/subsets.parquet")) == 10
    assert main(["export", "results", "out"]) == 0
    assert answer["weak_subsets"] in Path("out/README.md").read_text().partition("## ")[0]
