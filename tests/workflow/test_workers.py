"""The processes that run the jobs."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from operator import truediv
from pathlib import Path

import psutil
import pytest

from visual_depth import InputError
from visual_depth.workflow.workers import JobFailed, Task, Workers

# Writes its process's id and its threads into a file, before and after it has read from a pipe.
NOTE = """
import os
def note():
    with open({path!r}, "a") as file:
        print(os.getpid(), os.environ["OMP_NUM_THREADS"], file=file)
note()
if {pipe!r}:
    with open({pipe!r}) as pipe:
        pipe.read()
    while os.environ["OMP_NUM_THREADS"] != "4":
        os.sched_yield()
    note()
"""


def noting(path, pipe="", **task):
    return Task(partial(exec, NOTE.format(path=str(path), pipe=str(pipe)), {}), **task)


def notes(path):
    return [tuple(map(int, line.split())) for line in path.read_text().splitlines()]


@pytest.mark.parametrize(("roomy", "processes"), [(True, [0, 0, 0, 0]), (False, [0, 0, 2, 2])])
def test_a_worker_serves_the_next_job_unless_memory_is_short_and_it_holds_another_model(tmp_path, roomy, processes):
    with closing(Workers(cores=2, roomy=roomy)) as workers:
        for model in ("a", "a", "b", "b"):
            workers.run(noting(tmp_path / "notes", model=model))
    ids = [process for process, _ in notes(tmp_path / "notes")]
    assert [ids.index(each) for each in ids] == processes
    assert not any(Path(f"/proc/{each}").exists() for each in ids)


def test_the_memory_that_a_job_freed_is_given_back_before_the_next(tmp_path):
    # Of 600 MB, a few pieces live on between the others, which a cycle holds.
    littering = "import sys; pieces = [b'x' * (60_000 + n) for n in range(9000)]; sys.kept = pieces[::-100]; "
    with closing(Workers(cores=1, roomy=True)) as workers:
        # A larger model has come and gone.
        for code in ("import sys; sys.held = b'x' * 10**9", "import sys; del sys.held"):
            workers.run(Task(partial(exec, code, {}), model="a"))
        workers.run(noting(tmp_path / "notes", model="a"))
        worker = psutil.Process(notes(tmp_path / "notes")[0][0])
        before = worker.memory_info().rss
        workers.run(Task(partial(exec, littering + "pieces.append(pieces); del pieces", {}), model="a"))
        assert worker.memory_info().rss - before < 100e6


def test_a_job_is_lent_the_cores_that_fall_free_while_it_runs(tmp_path):
    pipes = [tmp_path / "first", tmp_path / "second"]
    for pipe in pipes:
        os.mkfifo(pipe)
    with closing(Workers(cores=4, roomy=True)) as workers, ThreadPoolExecutor() as pool:
        other = pool.submit(workers.run, Task(pipes[0].read_text, threads=2))
        with pipes[0].open("w"):  # Opening a pipe waits for its reader.
            borrower = pool.submit(workers.run, noting(tmp_path / "notes", pipes[1], threads=2, borrows=True))
            writer = pipes[1].open("w")
        other.result()
        writer.close()
        borrower.result()
    assert [threads for _, threads in notes(tmp_path / "notes")] == [2, 4]


def test_a_failure_is_told_and_logged_and_the_next_job_gets_a_fresh_process(tmp_path, capfd):
    files = {"making": tmp_path / "table", "log": tmp_path / "log"}
    with closing(Workers(cores=1, roomy=True)) as workers:
        workers.run(noting(tmp_path / "notes"))
        with pytest.raises(JobFailed):
            workers.run(Task(partial(truediv, 1, 0), **files))
        assert "ZeroDivisionError" in capfd.readouterr().err and "ZeroDivisionError" in files["log"].read_text()
        with pytest.raises(JobFailed):
            workers.run(Task(partial(signal.raise_signal, signal.SIGKILL), **files))
        assert "as when memory runs out" in capfd.readouterr().err
        with pytest.raises(InputError, match="No such file"):
            workers.run(Task((tmp_path / "absent").read_text))
        workers.run(noting(tmp_path / "notes"))
    assert len(set(notes(tmp_path / "notes"))) == 2
