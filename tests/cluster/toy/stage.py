"""Works until NAME.go appears. On a signal it saves, once no NAME.stall is there. NAME.events tells all."""

import fcntl
import os
import signal
import sys
import time
from pathlib import Path

name, word = sys.argv[1:]
signals = []
for number in (signal.SIGUSR2, signal.SIGTERM):
    signal.signal(number, lambda number, _: signals.append(number))

with Path(f"{name}.events").open("a", buffering=1) as events:
    try:
        fcntl.flock(events, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        print("second-writer", file=events)
    Path(f"{name}.job").write_text(os.environ.get("SLURM_JOB_ID", "local"))
    Path(f"{name}.done").write_text("half")
    checkpoint = Path(f"{name}.checkpoint")
    print("resumed" if checkpoint.exists() else "started", file=events)
    while not Path(f"{name}.go").exists():
        if signals:
            time.sleep(1)
            while Path(f"{name}.stall").exists():
                time.sleep(0.05)
            checkpoint.touch()
            print("saved", file=events)
            sys.exit(75)
        time.sleep(0.05)
    Path(f"{name}.done").write_text(word)
    print("finished", file=events)
