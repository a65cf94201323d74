"""Runs the nested Snakemake on the compute node, shielded from signals so that its stage can save."""

import ctypes
import os
import signal
import subprocess
import sys
from contextlib import suppress
from types import FrameType

from snakemake_executor_plugin_submitit import slurm

PR_SET_CHILD_SUBREAPER = 36
SNAKEMAKE_GRACE_SECONDS = 10


def supervise(command: str, max_requeues: int) -> None:
    """Runs the command, and exits unless it succeeds. If it stops on a signal, the job is requeued."""
    status, signalled = _run(command)
    if status == 0:
        return
    if signalled:
        requeues = int(os.environ.get("SLURM_RESTART_COUNT", 0))
        if requeues < max_requeues:
            _requeue(os.environ["SLURM_JOB_ID"])
        else:
            print(f"Not requeued: the limit of {max_requeues} requeues is reached.")
    sys.exit(status)


def _run(command: str) -> tuple[int, bool]:
    import psutil

    signalled = False

    def pass_on(number: int, _frame: FrameType | None) -> None:
        # Depending on the site, SLURM signals every process of the job or only this one.
        nonlocal signalled
        signalled = True
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        if number == signal.SIGTERM:
            signal.setitimer(signal.ITIMER_REAL, SNAKEMAKE_GRACE_SECONDS)

    def kill_snakemake(_number: int, _frame: FrameType | None) -> None:
        # Its handler of SIGTERM takes a lock that the interrupted code may hold, and then it never ends.
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                if process.cmdline()[1:3] == ["-m", "snakemake"]:
                    process.kill()

    # SIGTERM ends the shell above a stage that is still saving. Adopt that stage, to wait for it.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    # These replace submitit's handlers, which requeue without waiting for anything.
    signal.signal(signal.SIGUSR2, pass_on)
    signal.signal(signal.SIGTERM, pass_on)
    signal.signal(signal.SIGALRM, kill_snakemake)
    # Snakemake and its shells inherit the ignored signal; a stage sets its own handler.
    status = subprocess.call(["bash", "-c", f"trap '' USR2; {command}"])
    if signalled:
        with suppress(ChildProcessError):
            while True:
                os.wait()
    signal.setitimer(signal.ITIMER_REAL, 0)
    return status, signalled


def _requeue(job_id: str) -> None:
    for _ in slurm.attempts(longest_pause=10):
        try:
            # In any other state SLURM is already ending or requeuing it, and a cancelled job must stay so.
            if slurm.queue()[job_id].state == "RUNNING":
                print("Stopped on a signal; requeuing.")
                slurm.requeue(job_id)
            return
        except slurm.SlurmError as error:
            print(f"Cannot requeue yet: {error}")
