"""Delivers a version of two models, reloads, and holds the service at a moment of that update.

The service asks this program for leave each time it opens or reads a file, through fanotify. Once
the store shows the moment, it gets no answer. This prints what the store holds then.

One model comes on a disk, and the other in memory, so that after a cut only the store has it.
Nothing here syncs.
"""

import ctypes
import os
import select
import shutil
import struct
import subprocess
import sys
from pathlib import Path

FAN_CLOEXEC, FAN_CLASS_CONTENT, FAN_MARK_ADD, FAN_MARK_MOUNT, FAN_ALLOW = 1, 4, 1, 0x10, 1
FAN_OPEN_PERM, FAN_ACCESS_PERM, FAN_ONDIR = 0x10000, 0x20000, 0x40000000
EVENT = struct.Struct("16xi4x")  # of struct fanotify_event_metadata, only the descriptor
AT_FDCWD = -100

STORE = Path("/var/lib/inferd/inferd-store")
moment, model = sys.argv[1], Path(sys.argv[2])


def contents():
    files = [*STORE.glob("record*"), *STORE.glob("versions/**/*")]
    return {str(each.relative_to(STORE)): each.stat().st_size for each in files if each.is_file()}


def is_moment():
    try:
        added = {name: size for name, size in contents().items() if name not in before}
    except FileNotFoundError:  # the service is renaming or removing something
        return False
    whole = [name for name in added if name.endswith("model.onnx")]
    drafts = [size for name, size in added.items() if name.endswith(".draft")]
    return {
        "a model half copied": any(0.4 < size / model.stat().st_size < 0.6 for size in drafts),
        "one model of two stored": len(whole) == 1 and drafts == [0],
        "the record written": added.get("record.draft", 0) > 0,
        "the record renamed": (STORE / "record").read_bytes() != record,
        "acknowledged": False,
    }[moment]


def guard_mounts():
    """The unit has mounts of its own, so this program's view of the same files is not held up."""
    libc = ctypes.CDLL(None, use_errno=True)
    guard = libc.fanotify_init(FAN_CLOEXEC | FAN_CLASS_CONTENT, os.O_RDONLY)
    pid = int(subprocess.check_output(["systemctl", "show", "--value", "-p", "MainPID", "inferd"]))
    events = ctypes.c_uint64(FAN_OPEN_PERM | FAN_ACCESS_PERM | FAN_ONDIR)
    for folder in (STORE, "/srv"):
        path = f"/proc/{pid}/root{folder}".encode()
        if libc.fanotify_mark(guard, FAN_MARK_ADD | FAN_MARK_MOUNT, events, AT_FDCWD, path):
            raise OSError(ctypes.get_errno(), "fanotify_mark")
    return guard


before, record = contents(), (STORE / "record").read_bytes()
for folder in map(Path, ("/srv/delivered", "/run/delivered")):
    folder.mkdir(exist_ok=True)
    shutil.copyfile(model, folder / "download").replace(folder / "model.onnx")

guard = guard_mounts()
silent = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
subprocess.Popen(["sleep", "infinity"], pass_fds=[guard], **silent)  # closing it would give leave
reload = subprocess.Popen(["systemctl", "reload", "inferd"], **silent)
ended = os.pidfd_open(reload.pid)
while guard in select.select([guard, ended], [], [])[0]:
    (fd,) = EVENT.unpack(os.read(guard, EVENT.size))
    if is_moment():
        break
    os.write(guard, struct.pack("iI", fd, FAN_ALLOW))
    os.close(fd)
else:
    assert (moment, reload.wait()) == ("acknowledged", 0), "the reload has ended too soon"

STORE.with_name("unsynced").write_text(moment)
for name, size in sorted(contents().items()):
    print(f"{size:9} {name}{'' if name in before else ' (new)'}")
