"""Base sends a logged request as it was logged, and a setting changes only its own part."""

import json
import re
from copy import deepcopy
from io import BytesIO
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from data.sample_files import encoded, entry, samples, write
from fake_server import images_in, shade, shade_in
from servers.helpers import answer_of, config_for, data_url, logged
from visual_depth import Cascade, Downscale, InputError, Method, Options, Served, compare, connect, load_cut
from visual_depth.backends.server import uploads
from visual_depth.cli import main
from visual_depth.core.ask import PromptFormat
from visual_depth.requests import Greedy, Request, Turn
from visual_depth.study.study import StudyDataset

NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (30, 40, 3), dtype=np.uint8)).resize((640, 480))
TURNED = Image.Exif()
TURNED[0x0112] = 6
SMALL = NOISE.resize((80, 60))
FILES = {
    "png": encoded(NOISE),
    "jpeg": encoded(NOISE, "JPEG", quality=70, exif=TURNED),
    "webp": encoded(NOISE, "WEBP", quality=60),
}

words = st.text(st.characters(exclude_categories=["Cs"]), max_size=12)
values = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 999) | st.floats(-2, 2) | words,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=3),
    max_leaves=6,
)
schemas = st.dictionaries(words, values, min_size=1, max_size=3)
text_parts = st.fixed_dictionaries({"type": st.just("text"), "text": words}, optional={"cache_control": schemas})
urls = st.sampled_from(
    [data_url(file, kind) for kind in ("png", "jpeg", "webp", "gif") for file in [encoded(SMALL, kind)]]
)
details = st.fixed_dictionaries({"url": urls}, optional={"detail": st.sampled_from(["low", "high"])})
image_parts = st.fixed_dictionaries({"type": st.just("image_url"), "image_url": details})
calls = st.fixed_dictionaries(
    {"id": words, "type": st.just("function"), "function": st.just({"name": "f", "arguments": "{}"})}
)
earlier = st.one_of(
    st.fixed_dictionaries(
        {
            "role": st.sampled_from(["system", "developer", "user", "assistant"]),
            "content": words | st.lists(text_parts, min_size=1, max_size=2),
        },
        optional={"name": words},
    ),
    st.fixed_dictionaries(
        {"role": st.just("assistant"), "content": st.none(), "tool_calls": st.lists(calls, min_size=1, max_size=2)}
    ),
    st.fixed_dictionaries({"role": st.just("tool"), "tool_call_id": words, "content": words}),
)
asking = st.tuples(image_parts, st.lists(text_parts | image_parts, max_size=2)).flatmap(
    lambda own: st.permutations([own[0], *own[1]])
)
chats = st.tuples(st.lists(earlier, max_size=3), asking).map(lambda own: [*own[0], {"role": "user", "content": own[1]}])
FIELDS = {
    "max_tokens": st.integers(1, 9999),
    "max_completion_tokens": st.integers(1, 9999),
    "temperature": st.floats(0, 2),
    "seed": st.integers(0, 99),
    "stop": st.lists(words, max_size=2) | st.just("7"),
    "guided_choice": st.lists(words | st.just("007"), max_size=3),
    "response_format": schemas,
    "tools": st.lists(st.fixed_dictionaries({"type": st.just("function"), "function": schemas}), max_size=2),
    "chat_template_kwargs": schemas,
    "mm_processor_kwargs": st.fixed_dictionaries({"min_pixels": st.integers(1, 9)}),
}
bodies = st.fixed_dictionaries({"model": st.just("fake"), "messages": chats}, optional=FIELDS)
# A request of its own may have any field at all.
rows = bodies.map(lambda body: (body | {"latency_ms": 3, "answer": "mine"}, body)) | st.tuples(bodies, schemas).map(
    lambda own: ({"body": (body := own[0] | {"x_vendor": own[1]})}, body)
)


@pytest.fixture
def connected(serve):
    client = connect((server := serve()).endpoint, "fake")
    client.prepare([Served(source="small")])
    return server, client


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(rows)
def test_base_sends_what_was_logged_and_a_setting_changes_only_its_own_fields(connected, row_and_body):
    row, body = row_and_body
    server, client = connected
    source = StudyDataset(entry("table", write("log.jsonl", json.dumps(row))), 0)
    (sample,) = samples(source.entry)
    prompt_format = PromptFormat("", source.survey.task, source.wording, source.max_new_tokens)

    def sent(method):
        list(client.answer([prompt_format.request(sample, method)]))
        return server.requests[-1]

    def with_images(change, body=body):
        copy = deepcopy(body)
        for part in copy["messages"][-1]["content"]:
            part |= {"image_url": change(part["image_url"])} if "image_url" in part else {}
        return copy

    assert sent(Method()) == sent(Downscale(80)) == body
    assert sent(Served(source="small")) == body | {"model": "small"}
    assert sent(Options(detail="low")) == with_images(lambda image: image | {"detail": "low"})
    limits = body.get("mm_processor_kwargs", {}) | {"max_pixels": 9}
    assert sent(Options({"mm_processor_kwargs": {"max_pixels": 9}})) == body | {"mm_processor_kwargs": limits}
    shrunk = sent(Downscale(64))
    assert with_images(lambda image: image | {"url": ""}, shrunk) == with_images(lambda image: image | {"url": ""})
    assert {max(Image.open(BytesIO(file)).size) for file in images_in(shrunk)} == {64}


def test_a_detail_that_the_log_has_already_saves_nothing(serve):
    server = serve()
    server.quirk = lambda body, answer: answer["usage"].update(prompt_tokens=95) if "'low'" in str(body) else None
    rows, low = [logged(n, {"detail": "low"}) for n in range(20)], [{"use": "Options", "detail": "low"}]
    answer = answer_of(config_for(server, rows, low))
    assert not answer["confirmed"] and "had no effect" in answer["others"][0]
    assert answer_of(config_for(server, rows, low, dataset={"drop_fields": ["detail"]}))["confirmed"]


@pytest.mark.parametrize("field", ["response_format", "tools"])
def test_a_setting_is_judged_on_the_replies_that_the_logs_fields_bring(serve, field):
    """With the field, the model reads small print too, and misreads it in a small image."""
    server = serve()

    def structured(body, number):
        lot, side = shade_in(body)
        read = json.dumps({"lot": lot, "print": side == 448})
        call = {"id": str(number), "function": {"name": "file", "arguments": read}}
        return {"message": {"content": None, "tool_calls": [call]} if field == "tools" else {"content": read}}

    server.fault = lambda body, number: structured(body, number) if field in body else None
    value = (
        {"type": "json_object"} if field == "response_format" else [{"type": "function", "function": {"name": "file"}}]
    )
    answer = answer_of(config_for(server, [logged(n, **{field: value}) for n in range(20)]))
    assert (answer["metric"], answer["confirmed"]) == ("json_fields", False)
    said = pl.read_parquet("results/generations/search/m/d/0.parquet").filter(control="base")["text"][0]
    assert re.fullmatch(r'\[\{"arguments": .*true\}, "name": "file"\}\]' if field == "tools" else r"\{.*true\}", said)


def test_only_a_cascades_first_pass_asks_for_log_probabilities(serve):
    server = serve()
    server.quirk = lambda body, answer: None if body.get("logprobs") else answer["choices"][0].update(logprobs=None)
    drawn = samples(entry("table", write("log.jsonl", "\n".join(json.dumps(logged(n)) for n in range(20)))))
    compare(connect(server.endpoint, "fake"), drawn, [Downscale(224)], store="store")
    assert not any("logprobs" in body or "max_tokens" in body for body in server.questions)
    settings = [Downscale(224), Cascade(Downscale(224), 0.9)]
    saved = compare(connect(server.endpoint, "fake"), drawn, settings, store="store").table["tokens_saved"]
    assert saved[0] == saved[1] > 0.5
    assert {shade_in(body)[1] for body in server.questions if "logprobs" in body} == {224}


def test_the_configs_own_words_and_limit_go_into_a_logged_request_and_its_export_keeps_the_rest(serve):
    server, rows = serve(), [logged(n, stop=["."], max_completion_tokens=99) for n in range(20)]
    answer_of(config_for(server, rows, dataset={"system": "Be brief.", "prompt": "One word.", "max_new_tokens": 9}))
    system, question = (body := server.questions[0])["messages"]
    assert (system["content"], body["stop"], body["max_completion_tokens"]) == ("Be brief.", ["."], 9)
    assert "Which?\nOne word." in str(question["content"]).replace("\\n", "\n")
    assert main(["export", "results", "out"]) == 0 and "temperature" not in Path("out/README.md").read_text()
    assert load_cut("out").reply_to(rows[3]) == "3"
    assert server.requests[-1] | {"messages": None} == rows[3] | {"messages": None, "model": "fake"}


def sent_files(serve, file, timed=False, software=None):
    server, method = serve(), Method()
    server.listing = software and (200, {"data": [{"id": "fake", "owned_by": software}]}, {})
    client, request = connect(server.endpoint, "fake"), Request(Turn((file,), "?"), method, Greedy(1))
    client.prepare([method])
    client.time(request, [method]) if timed else list(client.answer([request]))
    return images_in(server.requests[-1])[0]


@pytest.mark.parametrize("kind", ["png", "jpeg", "webp"])
def test_base_gets_the_users_own_file_and_a_timed_one_of_its_size(serve, kind):
    assert sent_files(serve, FILES[kind]) == FILES[kind]
    timed = sent_files(serve, FILES[kind], timed=True)
    own, other = (Image.open(BytesIO(each)) for each in (FILES[kind], timed))
    assert (other.format, other.size, dict(other.getexif())) == (own.format, own.size, dict(own.getexif()))
    assert len(timed) == pytest.approx(len(FILES[kind]), rel=0.15) and other.tobytes() != own.tobytes()


def test_a_file_that_the_server_cannot_decode_goes_as_a_png(serve):
    for file, software in ((encoded(NOISE, "TIFF"), None), (FILES["webp"], "llamacpp")):
        image = Image.open(BytesIO(sent_files(serve, file, software=software)))
        assert (image.format, image.tobytes()) == ("PNG", Image.open(BytesIO(file)).tobytes())


@pytest.mark.parametrize(
    ("mode", "kind"), [("RGB", "PNG"), ("RGB", "JPEG"), ("L", "JPEG"), ("P", "PNG"), ("1", "PNG"), ("RGBA", "PNG")]
)
def test_a_mark_is_faint_and_survives_shrinking(mode, kind):
    file = encoded(Image.new("RGB", (2000, 1500), "white").convert(mode), kind)
    turns = [uploads.marked(Turn((file,), "")) for _ in range(4)]
    assert len({uploads.images_of(Request(turn, Downscale(256), Greedy(1)), ())[0] for turn in turns}) == 4
    assert min(low for low, _ in Image.open(BytesIO(turns[0].images[0])).convert("RGB").getextrema()) > 235


def test_an_export_does_not_pass_a_failure_off_as_a_reply(serve):
    server = serve()
    answer_of(config_for(server, list(map(logged, range(20)))))
    assert main(["export", "results", "out"]) == 0
    server.fault = lambda body, number: {"finish_reason": "content_filter"}
    with pytest.raises(InputError, match="got no reply: filtered"):
        load_cut("out").generate([shade(1)], "?")
