"""Runs the toy workflow as the installed command runs the real one: from a folder of its own."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
PATIENCE_SECONDS = 180  # Only a failing test waits so long.
BRISK = ["--seconds-between-status-checks=1", "--submitit-submissions-per-minute=0"]


class ToyStudy:
    def __init__(self, folder, env):
        self.folder = folder
        self.package = folder / "the package"
        self.shims = folder / "shims"
        self.env = env | {"PATH": f"{self.shims}:/usr/bin:/bin"}
        self.controllers = []
        shutil.copytree(Path(__file__).with_name("toy"), self.package)
        for profile in ("slurm", "profiles"):
            shutil.copytree(ROOT / profile, self.package / profile)
        self.shims.mkdir()
        self.configure("first")

    def configure(self, word, **more):
        (self.folder / "my study.yaml").write_text(json.dumps({"word": word, **more}))

    def start(self, *arguments, slurm=True, brisk=True):
        command = [sys.executable, "-m", "snakemake", "--snakefile", self.package / "Snakefile"]
        command += ["--workflow-profile", self.package / "profiles/default"]
        command += ["--profile", self.package / "slurm"] if slurm else []
        command += BRISK if brisk else []
        command += [*arguments, "--configfile", "my study.yaml"]
        with (self.folder / "output").open("a") as log:
            self.controllers.append(
                subprocess.Popen(
                    command,
                    cwd=self.folder,
                    env=self.env,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                    # A shell starts background commands, such as a CI's pytest, with Ctrl-C ignored.
                    preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
                )
            )
        return self.controllers[-1]

    def run(self, *arguments, slurm=True):
        return self.start(*arguments, slurm=slurm).wait(PATIENCE_SECONDS)

    def stop(self):
        for controller in self.controllers:
            if controller.poll() is None:
                os.killpg(controller.pid, signal.SIGKILL)
                controller.wait()
        print(self.read("output"))

    def read(self, name):
        path = self.folder / name
        return path.read_text() if path.exists() else ""

    def events(self, name):
        return self.read(f"{name}.events").split()

    def await_events(self, name, *events):
        """Waits for a stage to have done exactly these things, and returns its SLURM job's id."""
        self.wait_until(lambda: len(self.events(name)) >= len(events))
        assert self.events(name) == list(events)
        return self.read(f"{name}.job")

    def await_submissions(self, name, count=1):
        """The ids of the SLURM jobs that were submitted for a name, once there are this many."""
        pattern = re.compile(rf"Submitted .*name={name}\) as SLURM job (\d+)")
        self.wait_until(lambda: len(pattern.findall(self.read("output"))) >= count)
        return pattern.findall(self.read("output"))

    def release(self, *names):
        for name in names:
            (self.folder / f"{name}.go").touch()

    def shim(self, program, script):
        """Puts a shell script before a SLURM command. In it, $real is the command and $call counts from 1."""
        path = self.shims / program
        path.write_text(
            f'#!/bin/bash\nreal=/usr/bin/{program}\necho >>"$0.calls"\ncall=$(wc -l <"$0.calls")\n'
            f'{script}\nexec $real "$@"\n'
        )
        path.chmod(0o755)

    def slurm(self, program, *arguments):
        return subprocess.check_output([f"/usr/bin/{program}", *arguments], env=self.env, text=True).strip()

    def state(self, job):
        return self.slurm("squeue", "--states=all", "--noheader", "--format=%T", f"--jobs={job}")

    @staticmethod
    def wait_until(condition):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            assert time.monotonic() < deadline, "gave up waiting"
            time.sleep(0.1)
