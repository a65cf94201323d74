"""A real llama-server and a real Ollama, with real SmolVLM. `tests/servers/install.sh` installs them."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
from PIL import Image, ImageDraw
from safetensors.torch import load_file, save_file

from visual_depth import Downscale, InputError, Options, Sample, Served, compare, connect
from visual_depth.backends.backend import Timing
from visual_depth.core.ask import Candidate, ModelInfo, PromptFormat, RepliesInMemory, ask
from visual_depth.core.costs import Costs
from visual_depth.core.workload import Workload
from visual_depth.data.prompts import Wording
from visual_depth.families.checkpoint import fetch
from visual_depth.requests import Reply

pytestmark = pytest.mark.slow
PROGRAMS = Path(__file__).parents[2] / ".llama" / "bin"
OLLAMA, TILE = PROGRAMS.parents[1] / ".ollama" / "bin" / "ollama", 256


# Without mmap it reads the weights with direct I/O, which some file systems refuse.
PARAMETERS = ("PARAMETER num_ctx 1024", "PARAMETER use_mmap true", "PARAMETER num_thread 1")
TEMPLATE = "<|im_start|>User:{{ .Prompt }}<end_of_utterance>\nAssistant:"


def with_small_tiles(source, folder):
    """Copies SmolVLM with tiles of half the side, which take an eighth of the time. It still reads large print."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("onnx", "*.safetensors"))
    weights, name = load_file(source / "model.safetensors"), "model.vision_model.embeddings.position_embedding.weight"
    weights[name] = weights[name].view(32, 32, -1)[::2, ::2].reshape(256, -1).contiguous()
    save_file(weights, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["vision_config"]["image_size"] = TILE
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """A folder with the model, and with two projectors: one that adds a tile to the overview, and one that does not."""
    if not OLLAMA.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("llama.cpp and Ollama are not installed")
    folder = tmp_path_factory.mktemp("gguf")
    model = with_small_tiles(fetch("HuggingFaceTB/SmolVLM-256M-Instruct", None), folder / "model")
    convert = [sys.executable, PROGRAMS / "convert_hf_to_gguf.py", model]
    for name, more in (("smolvlm.gguf", []), (f"mmproj-{TILE}.gguf", ["--mmproj"])):
        subprocess.run(
            [*convert, *more, "--outtype", "f32", "--outfile", folder / name], check=True, capture_output=True
        )
    shutil.copy(folder / f"mmproj-{TILE}.gguf", folder / "mmproj-0.gguf")
    for edge in (str(TILE), "0"):
        setter, projector = Path(sys.executable).with_name("gguf-set-metadata"), folder / f"mmproj-{edge}.gguf"
        subprocess.run([setter, projector, "clip.vision.preproc_image_size", edge, "--force"], check=True)
    yield folder
    shutil.rmtree(folder)


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts a program that listens on the port that its command or its environment is given."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def started(command, **variables):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        environment = os.environ | {name: value.format(port=port) for name, value in variables.items()}
        with (tmp_path / f"{port}.log").open("w") as log:
            process = subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True)
        stack.enter_context(process)
        stack.callback(os.killpg, process.pid, signal.SIGKILL)  # Ollama runs its models in child processes.
        while process.poll() is None and not is_listening(port):
            time.sleep(0.1)
        return f"http://127.0.0.1:{port}/v1"

    with ExitStack() as stack:
        yield started


def label(number):
    image = Image.new("RGB", (600, 600), "ivory")
    ImageDraw.Draw(image).text((60, 190), str(number), fill="black", font_size=200)
    return image


def test_llama_cpp_follows_the_projectors_key_and_not_a_field_in_the_request(start, converted):
    command = [
        PROGRAMS / "llama-server",
        "-m",
        converted / "smolvlm.gguf",
        *["--alias", "smolvlm", "-np", "1", "-t", "1", "-fa", "off"],
    ]
    tiled, whole = (
        start(
            [*command, "--mmproj", converted / f"mmproj-{edge}.gguf"],
            LLAMA_ARG_PORT="{port}",
            MTMD_BACKEND_DEVICE="BLAS",
        )
        for edge in (TILE, 0)
    )
    server, settings = connect(tiled, "smolvlm"), [Candidate(Options(detail="low")), Candidate(Served(whole))]
    for _ in range(10):
        with suppress(InputError):  # They are still loading.
            server.prepare(each.method for each in settings)
            break
        time.sleep(1)
    assert server.identity["software"].startswith("llama.cpp b")

    draw, asking = [Sample("a", label(7311), "What number is shown?")], PromptFormat("", "short", Wording(), 16)
    workload, labelled = Workload.of(draw, asking, ModelInfo(0, {}), 0), {each.label: each for each in settings}
    (rows,) = ask(server.answer, workload.requests(labelled, dict.fromkeys(labelled, range(1))), 0, RepliesInMemory())
    assert all("7311" in row["text"] and row["log_probability"] > -1 for row in rows)
    (costs := Costs(server, workload)).add(rows)
    base, detail, one_tile = costs.rows(settings)
    assert detail["ignored"] and not one_tile["ignored"]
    assert 16 <= base["prompt_tokens"] - one_tile["prompt_tokens"] < 32


def test_a_search_on_ollama_finds_the_model_with_the_cheaper_projector(start, converted, tmp_path):
    home = {"HOME": str(tmp_path), "OLLAMA_MODELS": str(converted / "ollama"), "OLLAMA_NO_CLOUD": "1"}
    # One server would load the weights again at each change of projector.
    endpoint, other = (start([OLLAMA, "serve"], OLLAMA_HOST="127.0.0.1:{port}", **home) for _ in range(2))
    for name, edge in (("tiled", TILE), ("whole", 0)):
        lines = [
            "FROM smolvlm.gguf",
            f"FROM mmproj-{edge}.gguf",
            f'TEMPLATE """{TEMPLATE}"""',
            *PARAMETERS,
        ]
        (converted / "Modelfile").write_text("\n".join(lines))
        environment = os.environ | home | {"OLLAMA_HOST": endpoint.removesuffix("/v1")}
        subprocess.run([OLLAMA, "create", name], cwd=converted, env=environment, check=True, capture_output=True)

    samples = [Sample(str(n), label(n), "What number is shown?", truth=str(n)) for n in range(7311, 7380, 11)]
    settings, server = [Served(other, "whole"), Downscale(300)], connect(endpoint, "tiled", in_flight=1, timeout=120)
    # It is judged by its tokens, and timing it would take longer than all its replies do.
    server.time = lambda request, methods: {each: Timing(Reply([[1]], [""], None, None), 100) for each in methods}
    result = compare(server, samples, settings, retain=0.3, max_new_tokens=16, minimise="tokens", search=True)
    assert server.identity["software"] == "Ollama 0.24.0" and result.best == Served(other, "whole"), result.note
    assert result.table["ignored"].to_list() == [False, True] and result.table["tokens_saved"][0] > 0.25
