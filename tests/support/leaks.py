"""What this process holds of the things that inferd could leak."""

import gc
import os
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

_KINDS = ("socket:", "pipe:", "anon_inode:", "/memfd:inferd", "/dev/shm/")


class Resources(NamedTuple):
    held: Counter

    @classmethod
    def now(cls):
        held = Counter()
        for fd in Path("/proc/self/fd").iterdir():
            with suppress(OSError):
                if (target := os.readlink(fd)).startswith(_KINDS):  # noqa: PTH115
                    held[f"descriptor {target}"] += 1
        for line in Path("/proc/self/maps").read_text().splitlines():
            if "/memfd:inferd" in line:
                held[f"mapping of inode {line.split()[4]}"] += 1
        held.update(f"child {child.pid}" for child in psutil.Process().children())
        return cls(held)

    def assert_restored(self):
        give_up = time.monotonic() + 5
        while extra := self.now().held - self.held:
            assert time.monotonic() < give_up, f"leaked: {dict(extra)}"
            gc.collect()
            time.sleep(0.01)
