"""What this process holds of the things that inferd could leak."""

import gc
import os
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_KINDS = ("socket:", "pipe:", "anon_inode:", "/memfd:inferd", "/dev/shm/")


class Resources(NamedTuple):
    held: Counter

    @classmethod
    def now(cls):
        """This runs twice for every test, so it reads /proc with the plainest calls."""
        held = Counter()
        for fd in os.listdir("/proc/self/fd"):  # noqa: PTH208
            with suppress(OSError):
                if (target := os.readlink(f"/proc/self/fd/{fd}")).startswith(_KINDS):  # noqa: PTH115
                    held[f"descriptor {target}"] += 1
        maps = Path("/proc/self/maps").read_bytes()
        if b"/memfd:inferd" in maps:
            ours = (line for line in maps.splitlines() if b"/memfd:inferd" in line)
            held.update(f"mapping of inode {int(line.split()[4])}" for line in ours)
        for thread in os.listdir("/proc/self/task"):  # noqa: PTH208
            try:
                children = Path(f"/proc/self/task/{thread}/children").read_text()
            except (FileNotFoundError, ProcessLookupError):
                assert int(thread) != os.getpid(), "this kernel lacks CONFIG_PROC_CHILDREN"
            else:
                held.update(f"child {pid}" for pid in children.split())
        return cls(held)

    def assert_restored(self):
        give_up = time.monotonic() + 5
        while extra := self.now().held - self.held:
            assert time.monotonic() < give_up, f"leaked: {dict(extra)}"
            if not gc.collect():
                time.sleep(0.01)
