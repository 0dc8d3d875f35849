"""Runs a supervisor whose processes count their changes to the store, and die at a chosen one.

Once the file `fuse` beside the store has a number, each change is noted in `journal` just before
it is made. At that number, the process kills the supervisor, which takes all the others with it.
The file `synced` lists all that is synced, outside the store too.
"""

import os
import signal
import sys
from pathlib import Path

from inferd.runtime.supervisor.__main__ import main

STATE = Path(os.environ["STATE_DIRECTORY"])
FUSE, JOURNAL, SYNCED = map(STATE.with_name, ("fuse", "journal", "synced"))
SUPERVISOR, real_sync = os.getpid(), os.fsync


def step(what, path):
    if str(path).startswith(f"{STATE}/") and FUSE.exists():
        with JOURNAL.open("a") as journal:
            print(what, path, file=journal)
        if len(JOURNAL.read_text().splitlines()) == int(FUSE.read_text()):
            for pid in (SUPERVISOR, os.getpid()):
                os.kill(pid, signal.SIGKILL)


def sync(fd):
    step("sync", path := Path(f"/proc/self/fd/{fd}").readlink())
    with SYNCED.open("a") as synced:
        print(path, file=synced)
    real_sync(fd)


def on_call(frame, event, function):
    if event == "c_call" and function.__name__ == "write":
        sys.setprofile(None)
        step("write", function.__self__.name)


def on_event(event, arguments):
    if event == "open" and arguments[2] & os.O_ACCMODE and str(STATE) in str(arguments[0]):
        sys.setprofile(on_call)
    elif event == "os.rename":
        step(event, arguments[1])
    elif event == "shutil.rmtree":
        step(event, arguments[0])


os.fsync = sync
sys.addaudithook(on_event)
sys.exit(main())
