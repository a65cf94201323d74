"""The logs of other APIs give the request that OpenAI's would, and no row loses its picture in silence."""

import csv
import json
from base64 import b64encode, urlsafe_b64encode

import pytest

from data.sample_files import encoded, entry, png, refusal, samples, write
from data.test_logs import image, log, request
from tiny_models import picture
from visual_depth import Cut, InputError, compare, load_model
from visual_depth.study.study import StudyDataset

FILE = encoded(picture(1))
DIGITS, URL = b64encode(FILE).decode(), f"data:image/png;base64,{b64encode(FILE).decode()}"
SCHEMA = {"type": "object", "properties": {"lot": {"type": "integer", "maximum": 9}}}
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": SCHEMA}}]
OTEL = {
    "gen_ai.request.max_tokens": 30,
    "gen_ai.request.stop_sequences": ["."],
    "gen_ai.system_instructions": json.dumps([{"type": "text", "content": "Be exact."}]),
    "gen_ai.input.messages": json.dumps(
        [
            {
                "role": "user",
                "parts": [
                    {"type": "blob", "modality": "image", "mime_type": "image/png", "content": DIGITS},
                    {"type": "text", "content": "Lot?"},
                ],
            }
        ]
    ),
}


def typed(value):
    if isinstance(value, list):
        return {"arrayValue": {"values": list(map(typed, value))}}
    return {"intValue": str(value)} if isinstance(value, int) else {"stringValue": value}


SPANS = [
    {"spanId": "1", "attributes": []},
    {"spanId": "2", "attributes": [{"key": key, "value": typed(each)} for key, each in OTEL.items()]},
]
GEMINI = {
    "systemInstruction": {"parts": [{"text": "Be exact."}]},
    "contents": [
        {"role": "user", "parts": [{"inlineData": {"mimeType": "image/png", "data": DIGITS}}, {"text": "Lot?"}]}
    ],
    "generationConfig": {"maxOutputTokens": 30, "stopSequences": ["."]},
}
OLLAMA = {"model": "m", "options": {"num_predict": 30, "stop": ["."]}, "stream": False}
LOGS = {
    "ollama": OLLAMA
    | {
        "messages": [
            {"role": "system", "content": "Be exact."},
            {"role": "user", "content": "Lot?", "images": [DIGITS]},
        ]
    },
    "ollama's generate": OLLAMA | {"system": "Be exact.", "prompt": "Lot?", "images": [DIGITS]},
    "gemini": GEMINI,
    "gemini's batch": {"key": "a", "request": GEMINI},
    "gemini's python": {
        "contents": [
            {
                "parts": [
                    {"inline_data": {"mime_type": "image/png", "data": urlsafe_b64encode(FILE).decode()}, "text": None},
                    {"text": "Lot?"},
                ]
            }
        ],
        "config": {"system_instruction": "Be exact.", "max_output_tokens": 30, "stop_sequences": ["."], "seed": None},
    },
    "a span": {"name": "chat m", "context": {"span_id": "1"}, "attributes": OTEL},
    "a collector's file": {"resourceSpans": [{"resource": {}, "scopeSpans": [{"scope": {}, "spans": SPANS}]}]},
    "an older span": {
        "span_id": "1",
        "attributes": {key: each for key, each in OTEL.items() if ".request." in key}
        | {"gen_ai.prompt.0.role": "system", "gen_ai.prompt.0.content": "Be exact.", "gen_ai.prompt.1.role": "user"}
        | {"gen_ai.prompt.1.content": json.dumps([image(FILE), {"type": "text", "text": "Lot?"}])},
    },
    "anthropic": {
        "model": "m",
        "system": "Be exact.",
        "max_tokens": 30,
        "stop_sequences": ["."],
        "messages": [
            {
                "role": "user",
                "content": [
                    {"type": "image", "source": {"type": "base64", "data": DIGITS}},
                    {"type": "text", "text": "Lot?"},
                ],
            }
        ],
    },
    "responses": {
        "model": "m",
        "instructions": "Be exact.",
        "max_output_tokens": 30,
        "stop": ["."],
        "input": [
            {
                "role": "user",
                "content": [{"type": "input_image", "image_url": URL}, {"type": "input_text", "text": "Lot?"}],
            }
        ],
    },
}


def fields_of(row):
    return {name: value for name, value in json.loads(samples(log(row))[0].request).items() if name != "model"}


@pytest.mark.parametrize("suffix", ["jsonl", "json"])
@pytest.mark.parametrize("name", LOGS)
def test_each_api_gives_the_same_request(name, suffix):
    (sample,) = samples(entry("table", write(f"log.{suffix}", json.dumps(LOGS[name]))))
    assert (sample.images, sample.system, sample.messages) == ((FILE,), "Be exact.", (("user", (None, "Lot?")),))
    assert fields_of(LOGS[name]) | {"messages": None} == {"messages": None, "max_tokens": 30, "stop": ["."]}


def test_in_a_mixed_log_every_row_keeps_its_picture():
    rows = [row | {"id": name} for name, row in LOGS.items()]
    assert [each.images for each in samples(log(request(data=FILE), *rows))] == [(FILE,)] * (len(LOGS) + 1)


def test_the_other_apis_ways_to_ask_for_json_and_tools_are_translated():
    as_json = {"type": "json_schema", "json_schema": {"name": "reply", "schema": SCHEMA}}
    capitals = json.loads(json.dumps(SCHEMA).replace("object", "OBJECT").replace("integer", "INTEGER"))
    config = {"responseMimeType": "application/json", "responseSchema": capitals, "mediaResolution": "LOW"}
    gemini = GEMINI | {
        "generationConfig": config,
        "tools": [{"functionDeclarations": [{"name": "look", "parameters": capitals}]}],
    }
    assert fields_of(gemini) | {"messages": None} == {
        "messages": None,
        "response_format": as_json,
        "tools": TOOLS,
        "media_resolution": "LOW",
    }
    assert "with the field `media_resolution`" in StudyDataset(log(gemini), 0).survey.describe("log")
    ollama = fields_of(LOGS["ollama"] | {"format": SCHEMA, "think": False})
    assert (ollama["response_format"], ollama["reasoning_effort"]) == (as_json, "none")

    called = {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "look", "input": {"lot": 1}}]}
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "far"}]}
    anthropic = LOGS["anthropic"] | {
        "tools": [{"name": "look", "input_schema": SCHEMA}],
        "tool_choice": {"type": "any"},
    }
    found = fields_of(anthropic | {"messages": [*anthropic["messages"], called, result]})
    call = {"id": "c", "type": "function", "function": {"name": "look", "arguments": '{"lot": 1}'}}
    assert (found["tools"], found["tool_choice"]) == (TOOLS, "required")
    assert found["messages"][2:] == [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "far"},
    ]


def test_the_fields_of_a_request_may_be_the_columns_of_a_csv_file():
    row = request(temperature=0.5, stop=["."], response_format={"type": "json_object"}, parallel_tool_calls=False)
    with write("log.csv", "").open("w", newline="") as file:
        csv.writer(file).writerows(
            [[*row, "seed"], [*(each if isinstance(each, str) else json.dumps(each) for each in row.values()), ""]]
        )
    assert json.loads(samples(entry("table", "log.csv"))[0].request) == json.loads(samples(log(row))[0].request)


@pytest.mark.parametrize(
    "url",
    [
        "data:image/png;base64,[base64_data truncated: 1.25MB]",
        f"{URL[:99]}... (litellm_truncated 9000 chars)",
        "@@@langfuseMedia:type=image/png|id=m1|source=base64_data_uri@@@",
        "__REDACTED__",
        "data:image/png;base64,",
    ],
)
def test_an_image_that_the_logger_cut_out_is_named_as_that(url):
    row = {"model": "m", "messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]}
    assert "row 2: the logger cut the image out" in refusal(log(request(), row))


def test_so_are_messages_that_a_span_did_not_record():
    assert "the logger left the request's messages out" in refusal(
        log({"span_id": "1", "attributes": {"gen_ai.operation.name": "chat"}})
    )


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"video": "a.mp4", "question": "Why?"}, "holds a video"),
        ({"video": "a.mp4", "conversations": [{"from": "human", "value": "<video>\nWhy?"}]}, "holds a video"),
        (
            {
                "model": "m",
                "messages": [{"role": "user", "content": [{"type": "video_url", "video_url": {"url": "a"}}]}],
            },
            "holds a video",
        ),
        ({"contents": [{"parts": [{"fileData": {"mimeType": "video/mp4", "fileUri": "a"}}]}]}, "'video/mp4'"),
        ({"question": "<image>\nWhy?"}, "has a place for an image"),
    ],
)
def test_a_row_is_not_asked_blind(row, cause):
    write("x.png", png(0))
    said = refusal(log({"image": "x.png", "question": "Why?", "video": "its source.mp4"}, row))
    assert "row 2: " in said and cause in said and "row 1" not in said


def test_a_local_model_refuses_what_it_cannot_honour_by_name(tiny_folder):
    model, harmless = load_model(tiny_folder("llava")), {"temperature": 0.7, "stop": [], "presence_penalty": 0}
    rows = log(request(None, FILE, stop=["."], tools=TOOLS, frequency_penalty=1, max_tokens=2))
    with pytest.raises(InputError, match=r"`stop`, `tools`, `frequency_penalty`, which a local model cannot honour"):
        compare(model, samples(rows), [Cut(1)])
    dropped = log(request(None, FILE, guided_choice=["a"], max_tokens=2, **harmless), drop_fields=["guided_choice"])
    assert len(compare(model, samples(dropped), [Cut(1)]).table) == 1
