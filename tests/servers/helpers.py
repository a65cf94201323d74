"""Requests to the fake server, and studies of it that run in this process."""

import json
from base64 import b64encode
from pathlib import Path

import polars as pl
import yaml

from data.sample_files import encoded
from fake_server import shade, shades
from in_process import make
from visual_depth import InputError, Method, connect
from visual_depth.requests import Greedy, Request, Turn

ANSWER = "tables/best_setting.parquet"
AT_ONCE = {"retry-after-ms": "1"}
SHRINK = [{"use": "Downscale", "longest_edge": 224}]


def data_url(file, kind="png"):
    return f"data:image/{kind};base64,{b64encode(file).decode()}"


def logged(number, image=(), **fields):
    parts = [{"type": "image_url", "image_url": {"url": data_url(encoded(shade(number))), **dict(image)}}]
    return {
        "model": "theirs",
        "messages": [{"role": "user", "content": [*parts, {"type": "text", "text": "Which?"}]}],
    } | fields


def questions(count):
    return [
        {"id": f"q{n}", "image": data_url(encoded(shade(n))), "question": "Which?", "answer": str(n)}
        for n in range(count)
    ]


def config_for(server, rows, methods=SHRINK, model=(), dataset=(), **keys):
    """Writes the rows and my.yaml, and returns that config: a search for what saves tokens."""
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    config = {
        "models": [{"name": "m", "source": server.name, "endpoint": server.endpoint, **dict(model)}],
        "datasets": [{"name": "d", "format": "table", "source": "rows.jsonl", **dict(dataset)}],
        "methods": methods,
        "search": {},
        "recommendation": {"retain": 0.7, "minimise": "tokens"},
    } | keys
    config = {key: value for key, value in config.items() if value is not None}
    Path("my.yaml").write_text(yaml.safe_dump(config))
    return config


def answer_of(config):
    """Runs the study, and returns its row for any engine."""
    make(config, ANSWER, "tables/methods.parquet")
    return pl.read_parquet(f"results/{ANSWER}").filter(runs_in="any engine").row(0, named=True)


def requests(count):
    return [
        Request(Turn(each.images, "Which?", name=f"sample '{each.id}'"), Method(), Greedy(4)) for each in shades(count)
    ]


def asked(server, count=8, **keys):
    """The replies that came before any error, and the error."""
    client, replies = connect(server.endpoint, server.name, **keys), {}
    try:
        client.prepare([])
        for batch in client.answer(requests(count)):
            replies |= batch
    except InputError as error:
        return replies, str(error)
    return {each: replies[each] for each in requests(count)}, None
