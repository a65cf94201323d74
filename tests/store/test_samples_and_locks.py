"""Stored samples hold each image once, and a results folder is locked on any file system."""

import errno
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from data.sample_files import encoded, write
from in_process import jobs_of, make
from visual_depth import InputError
from visual_depth.data.stored_samples import StoredSamples, keys_of
from visual_depth.locks import lock

SAMPLES = "samples/d/evaluation.parquet"


def test_an_image_is_stored_once_however_many_questions_show_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    noise = random.Random(0)
    files = [
        write(f"{n}.png", encoded(Image.frombytes("RGB", (200, 200), noise.randbytes(120_000)))) for n in range(24)
    ]
    shown = ("; ".join(f"{each}.png" for each in noise.sample(range(24), n % 3)) for n in range(600))
    write(
        "t.csv",
        "\n".join(
            ["image,question,answer", *(f"{each},Why {n}?,{n if n % 5 else ''}" for n, each in enumerate(shown))]
        ),
    )
    config = {
        "models": [{"name": "m", "source": "a/b"}],
        "datasets": [{"name": "d", "format": "table", "source": "t.csv"}],
    }
    make(config, SAMPLES)
    stored, drawn = StoredSamples(Path("results", SAMPLES)), list(jobs_of(config).making(SAMPLES).drawn())
    order = noise.sample(range(600), 600)
    assert [stored[index] for index in order] == [drawn[index] for index in order]
    assert list(keys_of(stored)) == list(keys_of(drawn))
    assert Path("results", SAMPLES).stat().st_size < sum(file.stat().st_size for file in files) + 600 * 100


@pytest.mark.parametrize("error", [None, errno.ENOSYS, errno.ENOLCK])
def test_a_folder_has_one_writer_with_flock_or_without(tmp_path, monkeypatch, error):
    def missing(*_):
        raise OSError(error, os.strerror(error))

    if error:
        monkeypatch.setattr("fcntl.flock", missing)
    for _ in range(2):
        with lock(tmp_path), pytest.raises(InputError, match="a run is writing to"), lock(tmp_path):
            pass


def test_a_killed_writer_leaves_no_lock_even_without_flock(tmp_path, monkeypatch):
    without = "import fcntl\ndef flock(*_): raise OSError(38, 'no')\nfcntl.flock = flock\n"
    taking = "import os, pathlib, visual_depth.locks as own\nwith own.lock(pathlib.Path()): os._exit(0)"
    for _ in range(2):
        subprocess.run([sys.executable, "-c", without + taking], check=True, cwd=tmp_path)


def test_the_python_interface_needs_no_module_that_windows_lacks():
    program = "import sys; sys.modules.update(fcntl=None, resource=None); from visual_depth import compare, connect"
    subprocess.run([sys.executable, "-c", f"{program}, load_cut; import visual_depth.cli"], check=True)
