"""A logged request is asked as it was logged, and each dataset as its kind needs."""

import base64
import csv
import json
from pathlib import Path

import polars as pl
import pytest

from data.sample_files import encoded, entry, png, refusal, samples, write
from in_process import make
from oracle import Oracle
from tiny_models import LAYERS, picture
from visual_depth import InputError, load_cut
from visual_depth.cli import main
from visual_depth.data.prompts import likeliest
from visual_depth.study.study import StudyDataset

ASKED = "Return JSON with the keys `total` and `date`. "


def image(data=None):
    return {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{base64.b64encode(data or png(0)).decode()}"},
    }


def request(system="Be exact.", data=None, **more):
    shots = [{"role": "user", "content": "An example?"}, {"role": "assistant", "content": '{"total": 1}'}]
    last = {"role": "user", "content": [{"type": "text", "text": ASKED}, image(data)]}
    messages = [{"role": "system", "content": system}] * bool(system) + [*shots, last]
    return {"model": "theirs", "messages": messages, "max_tokens": 40} | more


def response(text):
    return {"choices": [{"message": {"role": "assistant", "content": text}}]}


def log(*rows, **keys):
    return entry("table", write("log.jsonl", "\n".join(map(json.dumps, rows))), **keys)


def asked(dataset):
    """Each sample's turn and the length of its reply, by id."""
    source = StudyDataset(dataset, 0)
    task, drawn = source.survey.task, sorted(samples(dataset), key=lambda sample: sample.id)
    return [
        (source.wording.turn(each, task), likeliest(each, task, source.max_new_tokens).max_new_tokens) for each in drawn
    ]


@pytest.mark.parametrize(
    "row",
    [
        request(),
        request(messages=[*request()["messages"], {"role": "assistant", "content": '{"total": 7}'}]),
        {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": request()},
        {"request": request(), "response": response('{"total": 7}')},
        {"request": request(), "response": ""},
        {"request": json.dumps(request()), "response": '{"total": 7}', "latency_ms": 412},
        {"request": {"body": request(max_tokens=None, max_completion_tokens=40)}, "response": {"body": response("7")}},
    ],
)
def test_every_kind_of_log_gives_the_request_that_was_sent_and_no_truth(row):
    ((turn, length),) = asked(log(row))
    said = (("user", ("An example?",)), ("assistant", ('{"total": 1}',)), ("user", (ASKED, None)))
    assert (turn.system, turn.messages, turn.images, length) == ("Be exact.", said, (png(0),), 40)
    assert samples(log(row))[0].truth == ()


def test_a_log_in_a_csv_file_is_read_alike():
    with write("log.csv", "").open("w", newline="") as file:
        csv.writer(file).writerows([["request", "response"], [json.dumps(request()), json.dumps(response("7"))]])
    assert asked(entry("table", "log.csv")) == asked(log(request()))


def test_each_row_keeps_its_own_system_prompt_and_limit():
    rows = [request("One."), request("Two.", max_tokens=200), request(None, max_tokens=None)]
    assert [(turn.system, length) for turn, length in asked(log(*rows))] == [("One.", 40), ("Two.", 200), (None, 512)]
    assert {(turn.system, length) for turn, length in asked(log(*rows, system="", max_new_tokens=8))} == {(None, 8)}


def test_so_does_each_chat_of_a_training_file():
    write("x.png", png(0))
    said = [{"from": "human", "value": "<image>Why?"}, {"from": "gpt", "value": "So."}]
    rows = [{"image": "x.png", "conversations": said, "system": system} for system in ("One.", None)]
    assert [turn.system for turn, _ in asked(log(*rows))] == ["One.", None]


def test_examples_before_a_marked_image_are_sent_too():
    write("x.png", png(0))
    said = zip(("user", "assistant") * 2, ("2 + 2?", "4", "Now <image> this?", "5"), strict=True)
    dataset = log({"images": ["x.png"], "messages": [{"role": role, "content": text} for role, text in said]})
    assert asked(dataset)[0][0].messages[1:] == (("assistant", ("4",)), ("user", ("Now ", None, " this?")))
    assert samples(dataset)[0].truth == ("5",)


def test_what_a_logged_reply_is_taken_for_is_said():
    row = {"request": request(temperature=0.7), "response": response("7")}
    said = StudyDataset(log(row), 0).survey.describe("log")
    assert "measured against base's own reply" in said and "sent as it was logged" in said
    as_truth = log(row, columns={"answer": "logged_reply"})
    assert samples(as_truth)[0].truth == ("7",) and "against that model" in StudyDataset(as_truth, 0).survey.describe(
        "log"
    )
    assert samples(log(row | {"answer": "8"}))[0].truth == ("8",)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (request(max_tokens="many"), "row 1: its limit on tokens is 'many'"),
        ({"method": "POST", "question": "Why?"}, "no other seems to hold images"),
        ({"method": "POST", "question": "Why?", "scan": "a.png"}, "columns: {image: scan}"),
    ],
)
def test_what_cannot_be_replayed_is_refused_with_a_fix_that_fits(row, cause):
    assert cause in refusal(log(row))


LONG = "The bridge is closed because the river has flooded both roads."


@pytest.mark.parametrize(
    ("answer", "task"), [("four", "short"), (LONG, "open"), ("桥被关闭了因为河水淹没了两边的道路和田地", "open")]
)
def test_the_answers_choose_the_task(answer, task):
    write("x.png", png(0))
    assert StudyDataset(log({"image": "x.png", "question": "Why?", "answer": answer}), 0).survey.task == task
    assert StudyDataset(log({"request": request(), "response": response(answer)}), 0).survey.task == task


def test_structured_replies_must_match_and_mixed_answers_are_refused():
    assert (
        StudyDataset(log({"request": request(), "response": response(json.dumps({"a": LONG}))}), 0).survey.task
        == "short"
    )
    write("x.png", png(0))
    rows = [{"image": "x.png", "question": "Why?", "answer": answer} for answer in ("4", LONG) * 3]
    assert "3 of its answers are a few words and 3 are sentences" in refusal(log(*rows))
    assert len(samples(log(*rows, task="open"))) == 6


def test_a_study_of_a_log_and_its_export_reply_as_stock_does_to_the_whole_chat(tiny_folder):
    rows = [request(system, encoded(picture(n)), max_tokens=3 + n) for n, system in enumerate(("One.", None))]
    dataset = log(*rows).model_dump(exclude_defaults=True)
    config = {"models": [{"name": "tiny", "source": str(tiny_folder("qwen2_vl"))}], "datasets": [dataset]}
    make(config | {"truncation": {"cuts": [1, LAYERS]}}, "tables/truncation.parquet", "tables/recommendation.parquet")
    stored = pl.read_parquet("results/tables/truncation_samples.parquet").filter(cut=LAYERS).sort("sample")
    assert (
        main(["export", "results", "out", "--cut", str(LAYERS)]) == 0
        and "reply_to" in Path("out/README.md").read_text()
    )
    oracle, exported = Oracle.load(tiny_folder("qwen2_vl")), load_cut("out")
    for n, (row, reply) in enumerate(zip(rows, stored.to_dicts(), strict=True)):
        *earlier, _ = ({**each, "content": [{"type": "text", "text": each["content"]}]} for each in row["messages"])
        last = {"role": "user", "content": [{"type": "text", "text": ASKED}, {"type": "image"}]}
        text = oracle.processor.apply_chat_template([*earlier, last], add_generation_prompt=True)
        inputs = oracle.processor(text=[text], images=[[picture(n)]], return_tensors="pt")
        assert reply["token_ids"] == oracle.generate(inputs, None, 3 + n) and exported.reply_to(row) == reply["text"]
        assert reply["image_tokens"] + reply["text_tokens"] == inputs["input_ids"].shape[1]
    note = pl.read_parquet("results/tables/recommendation.parquet")["note"][0]
    assert "agreement with base's own replies" in note and "cut off" not in note
    with pytest.raises(InputError, match="no file or address is opened"):
        exported.reply_to({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": "x.png"}]}]})


def test_chartqa_gets_its_own_prompt_and_metric(tiny_folder):
    write("charts/test/png/a.png", encoded(picture(0)))
    write("charts/test/test_human.json", json.dumps([{"imgname": "a.png", "query": "How many?", "label": "4"}]))
    ((turn, _),) = asked(entry("chartqa", "charts"))
    assert turn.text.startswith("Answer the question below") and turn.text.endswith("\nQuestion: How many?")
    assert asked(entry("chartqa", "charts", prompt="Be brief."))[0][0].text == "How many?\nBe brief."
    dataset = {"name": "c", "format": "chartqa", "source": "charts", "max_new_tokens": 2}
    config = {"models": [{"name": "tiny", "source": str(tiny_folder("qwen2_vl"))}], "datasets": [dataset]}
    make(config, "tables/recommendation.parquet")
    assert set(pl.read_parquet("results/tables/recommendation.parquet")["metric"]) == {"relaxed_accuracy"}
    assert pl.read_parquet("results/samples/c/evaluation.parquet")["prompt"].item() == turn.text
