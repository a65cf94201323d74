"""How near a study comes to a server's possible rate: `python -m benchmarks.server`.

The fake server, in a process of its own, takes 200 ms for each reply. Beside the study's job runs a bare pool of the
official client, which sends one ready body and stores nothing.
"""

import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import openai

import fake_server
from in_process import make
from visual_depth.backends.server import uploads, wire
from visual_depth.methods.method import Call, Method
from visual_depth.requests import Greedy, Request, Turn

SECONDS, IN_FLIGHT, SAMPLES = 0.2, 16, 256
# Base, its three controls and one setting.
REPLIES = 5 * SAMPLES


def rate(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return REPLIES / (time.perf_counter() - started)


def of_a_study(endpoint: str) -> float:
    for index in range(SAMPLES):
        fake_server.shade(index).save(f"{index}.png")
    Path("t.csv").write_text("\n".join(["image,question", *(f"{n}.png,Which shade is {n}?" for n in range(SAMPLES))]))
    config = {
        "models": [{"name": "fake", "source": "fake", "endpoint": endpoint, "in_flight": IN_FLIGHT}],
        "datasets": [{"name": "d", "format": "table", "source": "t.csv"}],
        "methods": [{"use": "Downscale", "longest_edge": 224}],
    }
    make(config, "models/fake.parquet", "samples/d/evaluation.parquet")
    return rate(
        lambda: make(config, *(f"generations/methods/fake/d/{shard}.parquet" for shard in range(SAMPLES // 64)))
    )


def of_a_bare_pool(endpoint: str) -> float:
    request = Request(Turn((fake_server.shade(0),), "Which shade?"), Method(), Greedy(4))
    body, client = (
        wire.body_of(request, Call(endpoint, "fake"), uploads.images_of(request, ["PNG"])),
        openai.OpenAI(base_url=endpoint, api_key="none"),
    )
    with ThreadPoolExecutor(IN_FLIGHT) as pool:
        return rate(lambda: list(pool.map(lambda _: client.chat.completions.create(**body), range(REPLIES))))


if __name__ == "__main__":
    command, pipes = (
        [sys.executable, fake_server.__file__, str(SECONDS)],
        dict.fromkeys(("stdin", "stdout"), subprocess.PIPE),
    )
    with subprocess.Popen(command, text=True, **pipes) as server, TemporaryDirectory() as folder, chdir(folder):
        address, possible = server.stdout.readline().strip(), IN_FLIGHT / SECONDS
        for name, measure in (("a study", of_a_study), ("a bare pool", of_a_bare_pool)):
            found = measure(address)
            print(
                f"{name}: {found:.1f} replies a second, which is {found / possible:.0%} of the possible {possible:.0f}"
            )
