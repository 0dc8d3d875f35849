"""The mainline driver's side of its ioctls, with the emulator as the NPU.

It reads arguments as bytes, at the offsets that the kernel's header gives, and keeps the rules of
Linux 7.2.13. The sizes that these ask for come from `regions`, which is held to the kernel's own
figures in another test. The device node is a plain file, in which each buffer has its own pages.
"""

import ctypes
import errno
import mmap
import os
import struct
import time

from inferd.plugins.ethosu.device.regions import Refused, needs
from inferd.plugins.ethosu.emulator.machine import Emulator
from inferd.plugins.ethosu.emulator.payload import Accelerator, Payload
from inferd.plugins.ethosu.emulator.registers import commands

U65_256, U85_256 = 0x10003008, 0x20000118  # configuration words
STOP, POOL, RESIZE, SCALE_REGION = 0, 5, 7, 0x129

CALLS = {
    0xC0106440: ("dev_query", "IIQ"),
    0xC0106441: ("bo_create", "QII"),
    0xC0106442: ("bo_wait", "IIq"),
    0xC0106443: ("bo_mmap_offset", "IIQ"),
    0xC0186444: ("cmdstream_bo_create", "IIQII"),
    0xC0106445: ("submit", "QII"),
}


def require(condition, code=errno.EINVAL):
    if not condition:
        raise OSError(code, os.strerror(code))


class FakeDriver:
    def __init__(self, node):
        self.node, self.config, self.sram_size = node, U65_256, 96 * 1024
        self.calls, self.failures, self.objects, self.pending = [], {}, {}, []
        self.last_job = None
        self.operations = None  # how many the NPU gets through before it faults

    def ioctl(self, fd, request, argument):
        assert os.path.samefile(fd, self.node)  # noqa: PTH121
        name, layout = CALLS[request]
        self.calls.append(name)
        require(name not in self.failures, self.failures.pop(name, 0))
        if reply := getattr(self, name)(*struct.unpack(layout, argument)):
            struct.pack_into(layout, argument, 0, *reply)
        return 0

    def dev_query(self, kind, size, pointer):
        require(kind == 0 and size >= 12)
        ctypes.memmove(pointer, struct.pack("4I", 0, self.config, self.sram_size, 4), min(size, 16))

    def bo_create(self, size, flags, _):
        require(size and not flags)
        start, size = self.node.stat().st_size, size + -size % mmap.ALLOCATIONGRANULARITY
        with self.node.open("ab") as file:
            file.write(bytes(size))
        return size, flags, self._handle(range(start, start + size))

    def bo_mmap_offset(self, handle, pad, _):
        require(not pad)
        return handle, pad, self.objects[handle].start

    def cmdstream_bo_create(self, size, flags, data, _, pad):
        require(size and data and not flags and not pad)
        payload = Payload(Accelerator.from_config(self.config), ctypes.string_at(data, size))
        codes = [each.code for each in commands(payload.stream)]
        require(codes.count(STOP) == 1 and codes[-1] == STOP and RESIZE not in codes)
        require(SCALE_REGION in codes[: codes.index(POOL)] if POOL in codes else True)
        try:
            needs(payload)
        except Refused:
            require(False)
        return size, flags, data, self._handle(payload), pad

    def submit(self, jobs, count, perfmon):
        require(count == 1 and not perfmon)
        stream, sram_size, *handles = struct.unpack("10I", ctypes.string_at(jobs, 40))
        require(sram_size <= self.sram_size and not (sram_size and handles[2]))
        given = {at: handle for at, handle in enumerate(handles) if handle}
        sizes = needs(self.objects[stream])
        require(given.keys() <= sizes.keys())
        for region, size in sizes.items():
            if region in given:
                require(size <= len(self.objects[given[region]]), errno.EOVERFLOW)
            else:
                require(region == 2, errno.ENOENT)
                require(size <= sram_size)
        self.last_job = self.objects[stream], given, sram_size
        self.pending.append(self.last_job)

    def bo_wait(self, handle, pad, deadline):
        """A job runs only now, so whoever reads before waiting sees nothing."""
        require(not pad)
        require(deadline > time.monotonic_ns(), errno.ETIME)
        while self.pending and handle == self.pending[0][1][1]:
            payload, given, sram_size = self.pending.pop(0)
            whole = memoryview(bytearray(self.node.read_bytes()))
            spans = {at: self.objects[each] for at, each in given.items()}
            memory = {at: whole[span.start : span.stop] for at, span in spans.items()}
            steps = Emulator(payload, {2: bytearray(sram_size)} | memory).steps()
            for done, _ in enumerate(steps, 1):
                if done == self.operations:
                    break
            with self.node.open("r+b") as file:
                file.write(whole)

    def _handle(self, thing):
        self.objects[len(self.objects) + 1] = thing
        return len(self.objects)
