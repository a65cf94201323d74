"""Runs a study's jobs in worker processes.

Each serves many, so it imports torch and loads a model only once.

A job is given the cores that Snakemake set aside for it, and is lent those that no other job is using.
"""

import _thread
import ctypes
import gc
import logging
import os
import pickle
import queue
import resource
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import NoReturn

import psutil
from threadpoolctl import threadpool_limits

from visual_depth.errors import InputError
from visual_depth.workflow import gpus

# The progress bar leaves the cursor at its start, so whoever writes next wipes it with this.
WIPE = "\x1b[K"
# A GPU, or memory that is short, is held this long for a job that may follow.
IDLE_SECONDS = 20
# Trimming the heap takes longer than a small job does, so it waits until a worker has grown by this much.
GROWTH_MB = 100
ENVIRONMENT = {
    "POLARS_MAX_THREADS": "1",
    "RAYON_NUM_THREADS": "1",
    "THP_MEM_ALLOC_ENABLE": "1",  # Large tensors on huge pages: far fewer page faults.
    # Threads that spin for less fall asleep between operations, and ones that spin for longer stall a busy machine.
    "GOMP_SPINCOUNT": "10000",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TRANSFORMERS_VERBOSITY": "error",
}


class JobFailed(Exception):
    """An error for a failed job whose cause has already been shown to the user."""


@dataclass(frozen=True)
class Task:
    work: Callable[[], object]
    threads: int = 1
    borrows: bool = False
    """Whether the task can use idle cores beyond its own threads."""
    model: str | None = None
    """The name of the model that the task loads."""
    embeds: bool = False
    """Whether the task may load the sentence embedder."""
    gpus: int = 0
    making: Path | None = None
    log: Path | None = None
    usage: Path | None = None
    """The file that receives the task's wall time, its CPU time and the worker's peak memory so far."""
    shown: int = logging.INFO
    """The lowest log level of the task's messages that reaches the terminal."""


class Workers:
    """A pool of worker processes, whose `run` is called from Snakemake's threads.

    If the machine is `roomy`, it has no GPU and enough memory for every worker to hold a model, so any worker takes
    any job. Otherwise those that hold a model are kept for it.
    """

    def __init__(self, cores: int | None, roomy: bool) -> None:
        self._cores, self._roomy, self._lock = cores, roomy, threading.Lock()
        self._idle: list[_Worker] = []
        self._busy: dict[_Worker, Task] = {}

    def run(self, task: Task) -> None:
        with self._lock:
            worker = self._worker_for(task)
            self._busy[worker] = task
            self._share_cores()
            worker.send(pickle.dumps(task))
        try:
            worker.wait()
        except BaseException:
            self._release(worker, keep=False)  # What a failed job leaves behind must not reach the next.
            raise
        self._release(worker, keep=True)

    def prepare(self, task: Task) -> None:
        """Starts a warm-up task on a core that would be idle.

        If it fails, so will the job that it prepares for, which says why.
        """

        def attempt() -> None:
            with suppress(InputError, JobFailed):
                self.run(task)

        if (self._cores or 1) > 1:
            threading.Thread(target=attempt, daemon=True).start()

    def close(self) -> None:
        with self._lock:
            while self._idle:
                self._stop(self._idle[-1])

    def _worker_for(self, task: Task) -> "_Worker":
        """Returns a worker for a task, preferring one that has loaded what the task needs and no more."""
        wanted = (task.model, task.gpus) if task.model else None
        ready = [each for each in self._idle if wanted and each.holds == wanted]
        if wanted and not ready and not self._roomy:
            for other in [each for each in self._idle if each.holds]:
                self._stop(other)
        # GPUs are claimed before torch is imported, so by a new worker.
        others = [each for each in self._idle if self._roomy or not (each.holds or task.gpus)]
        others.sort(key=lambda each: (each.embeds == task.embeds, not each.holds))
        if suited := ready or others:
            self._idle.remove(worker := suited[-1])
        else:
            worker = _Worker(task.gpus)
        worker.holds, worker.embeds, worker.jobs = wanted or worker.holds, worker.embeds or task.embeds, worker.jobs + 1
        return worker

    def _stop(self, worker: "_Worker") -> None:
        self._idle.remove(worker)
        worker.stop()

    def _release(self, worker: "_Worker", keep: bool) -> None:
        with self._lock:
            del self._busy[worker]
            self._share_cores()
            self._idle.append(worker)
            if not keep:
                self._stop(worker)
            elif not self._roomy and (worker.holds or not worker.embeds):
                timer = threading.Timer(IDLE_SECONDS, self._stop_if_unused, [worker, worker.jobs])
                timer.daemon = True
                timer.start()

    def _stop_if_unused(self, worker: "_Worker", jobs: int) -> None:
        with self._lock:
            if worker in self._idle and worker.jobs == jobs:
                self._stop(worker)

    def _share_cores(self) -> None:
        spare = max(0, (self._cores or 0) - sum(task.threads for task in self._busy.values()))
        borrowers = sum(task.borrows for task in self._busy.values())
        for worker, task in self._busy.items():
            worker.send(task.threads + (spare // borrowers if task.borrows else 0))


class _Worker:
    def __init__(self, gpu_count: int) -> None:
        self.holds: tuple[str | None, int] | None = None
        self.embeds, self.jobs = False, 0
        self._connection, theirs = Pipe()
        command = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve({theirs.fileno()}, {gpu_count})"]
        with theirs:
            self._process = subprocess.Popen(command, pass_fds=[theirs.fileno()], env=ENVIRONMENT | dict(os.environ))

    def send(self, message: bytes | int) -> None:
        """Sends the worker a pickled task, or the number of threads to use."""
        with suppress(OSError):  # `wait` tells of a worker that has died.
            self._connection.send(message)

    def wait(self) -> None:
        try:
            error = self._connection.recv()
        except (EOFError, OSError):
            if (status := self._process.wait()) != os.EX_TEMPFAIL:  # Else it was told to stop.
                hint = ", as when memory runs out" if status == -signal.SIGKILL else ""
                print(f"error: a job's process ended with status {status}{hint}", file=sys.stderr)
            raise JobFailed from None
        if error:
            raise error

    def stop(self) -> None:
        self._connection.close()
        self._process.wait()


class _Service:
    """The loop inside a worker process. A thread listens, so that the number of threads can change during a job."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._threads = connection, 1
        self._least_mb = 0.0  # The least resident memory since the heap was last trimmed.
        self._tasks: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._terminal = logging.StreamHandler()
        self._terminal.setFormatter(logging.Formatter(WIPE * sys.stderr.isatty() + "%(message)s"))
        self._logger = logging.getLogger("visual_depth")
        self._logger.setLevel(logging.DEBUG)
        self._logger.addHandler(self._terminal)  # Other libraries' warnings go only to the log.
        logging.captureWarnings(True)

    def serve(self, gpu_count: int) -> NoReturn:
        # Finished samples are saved as they come, and unfinished files are only drafts. So a stop can be at once.
        for number in (signal.SIGUSR2, signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: os._exit(os.EX_TEMPFAIL))
        signal.signal(signal.SIGUSR1, lambda *_: self._use_threads())
        threading.Thread(target=self._listen, daemon=True).start()
        gpus.claim(gpu_count)
        while task := self._tasks.get():
            self._connection.send(self._outcome(pickle.loads(task)))
        os._exit(0)  # Unloading torch takes seconds, and every file is already closed.

    def _listen(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                message = self._connection.recv()
                if isinstance(message, bytes):
                    self._tasks.put(message)
                elif message != self._threads:
                    self._threads = message
                    _thread.interrupt_main(signal.SIGUSR1)
        _thread.interrupt_main(signal.SIGTERM)  # The run is over, or was killed.
        self._tasks.put(None)

    def _use_threads(self) -> None:
        """Applies the current number of threads.

        OpenMP's number holds for the thread that sets it. A torch that is imported later reads the environment.
        """
        os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(self._threads)
        if set_threads := getattr(sys.modules.get("torch"), "set_num_threads", None):
            set_threads(self._threads)

    def _outcome(self, task: Task) -> Exception | None:
        logging.basicConfig(
            filename=task.log or os.devnull, encoding="utf-8", format="%(asctime)s %(message)s", force=True
        )
        self._terminal.setLevel(task.shown)
        started, worked = time.perf_counter(), time.process_time()
        self._use_threads()
        try:
            with threadpool_limits(self._threads, "blas"):
                task.work()
        except (InputError, OSError) as error:
            if not task.making:
                return InputError(str(error))
            self._logger.error("error: %s\n  while making %s", error, task.making)
            return JobFailed()
        except Exception:
            self._logger.exception("unexpected error while making %s", task.making or "the first checks")
            return JobFailed()
        if task.usage:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
            seconds, cpu = time.perf_counter() - started, time.process_time() - worked
            task.usage.write_text(f"s\tcpu_time\tmax_rss\n{seconds:.2f}\t{cpu:.2f}\t{peak:.0f}\n")
        self._least_mb = min(self._least_mb, resident_mb := _resident_mb())
        # Garbage on a GPU does not show in the resident memory.
        if task.model and (task.gpus or resident_mb > self._least_mb + GROWTH_MB):
            _trim_heap()
            self._least_mb = _resident_mb()
        return None


def _resident_mb() -> float:
    return psutil.Process().memory_info().rss / 2**20


def _trim_heap() -> None:
    """Returns freed heap memory to the system.

    A job leaves gigabytes of holes in the heap, which would add up to more than the next one has reserved.
    """
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # Only glibc needs it.
        trim(0)


def serve(descriptor: int, gpu_count: int) -> NoReturn:
    gc.set_threshold(100_000)  # At the default, collections during torch's imports take seconds.
    _Service(Connection(descriptor)).serve(gpu_count)
