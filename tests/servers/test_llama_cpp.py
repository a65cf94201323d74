"""A real llama-server with real SmolVLM. `tests/servers/llama-cpp.sh` installs it."""

import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
from PIL import Image, ImageDraw

from visual_depth import InputError, Options, Sample, Served, connect
from visual_depth.core.ask import Candidate, ModelInfo, PromptFormat, RepliesInMemory, ask
from visual_depth.core.costs import Costs
from visual_depth.core.workload import Workload
from visual_depth.data.prompts import Wording
from visual_depth.families.checkpoint import fetch

pytestmark = pytest.mark.slow
PROGRAMS = Path(__file__).parents[2] / ".llama" / "bin"


@pytest.fixture
def start(tmp_path):
    """Starts a server whose projector has this longest edge."""
    if not (PROGRAMS / "llama-server").exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("llama.cpp is not installed")
    convert = [sys.executable, PROGRAMS / "convert_hf_to_gguf.py", fetch("HuggingFaceTB/SmolVLM-256M-Instruct", None)]
    for name, more in (("smolvlm.gguf", []), ("mmproj.gguf", ["--mmproj"])):
        subprocess.run(
            [*convert, *more, "--outtype", "f32", "--outfile", tmp_path / name], check=True, capture_output=True
        )

    def started(edge):
        projector = shutil.copy(tmp_path / "mmproj.gguf", tmp_path / f"mmproj-{edge}.gguf")
        setter = Path(sys.executable).with_name("gguf-set-metadata")
        subprocess.run([setter, projector, "clip.vision.preproc_image_size", str(edge), "--force"], check=True)
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        command = [PROGRAMS / "llama-server", "-m", tmp_path / "smolvlm.gguf", "--mmproj", projector]
        command += f"--alias smolvlm --port {port} -np 1 -t 1 -fa off".split()
        with (tmp_path / f"{edge}.log").open("w") as log:
            process = subprocess.Popen(
                command, env=os.environ | {"MTMD_BACKEND_DEVICE": "BLAS"}, stdout=log, stderr=log
            )
        stack.enter_context(process)
        stack.callback(process.kill)
        return f"http://127.0.0.1:{port}/v1"

    with ExitStack() as stack:
        yield started


def test_the_projectors_key_works_and_a_field_in_the_request_does_not(start, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    server, settings = connect(start(512), "smolvlm"), [Candidate(Options(detail="low")), Candidate(Served(start(0)))]
    for _ in range(10):
        with suppress(InputError):  # They are still loading.
            server.prepare(each.method for each in settings)
            break
        time.sleep(1)
    assert server.identity["software"].startswith("llama.cpp b")

    label = Image.new("RGB", (1200, 300), "ivory")
    ImageDraw.Draw(label).text((60, 100), "LOT 7311", fill="black", font_size=72)
    draw, asking = [Sample("a", label, "What number is shown?")], PromptFormat("", "short", Wording(), 16)
    workload, labelled = Workload.of(draw, asking, ModelInfo(0, {}), 0), {each.label: each for each in settings}
    (rows,) = ask(server.answer, workload.requests(labelled, dict.fromkeys(labelled, range(1))), 0, RepliesInMemory())
    assert all("7311" in row["text"] and row["log_probability"] > -1 for row in rows)
    (costs := Costs(server, workload)).add(rows)
    base, detail, one_tile = costs.rows(settings)
    assert detail["ignored"] and not one_tile["ignored"]
    assert 64 <= base["prompt_tokens"] - one_tile["prompt_tokens"] < 128
