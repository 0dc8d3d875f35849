"""The mainline Linux driver, drivers/accel/ethosu. This code has not run on a board.

The structures are those of the kernel's uapi/drm/ethosu_accel.h. The driver takes the bare command
words once, and then with each job a buffer for every region that it sees them use, and for no
other. Its versions differ in what they see, so every stream here ends by reading from each region.

When the NPU faults or hangs, the driver resets it, and the wait ends as it does after a success.
So the last operation copies the number of the run to a receipt. Both lie behind the arena.
"""

import ctypes
import fcntl
import mmap
import os
import time
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from ctypes import Structure, c_int64, c_uint32, c_uint64
from pathlib import Path
from typing import ClassVar, TypeVar

import numpy as np
from numpy.typing import NDArray

from inferd.plugins.ethosu.device.compiled import ARENA, CONSTANTS, FAST, Program
from inferd.plugins.ethosu.device.regions import PREAMBLE, needs
from inferd.plugins.ethosu.emulator.payload import Accelerator
from inferd.plugins.ethosu.emulator.registers import commands, encode
from inferd.sdk import InvalidInput, LoadFailed, PluginError

NAME = "ethosu"
CLASS, NODES = Path("/sys/class/accel"), Path("/dev/accel")

_PATIENCE_NS = 3600 * 10**9  # the engine's `hang_timeout` is the real limit
_RECEIPT = 16  # bytes, the least that a DMA moves


class Call(Structure):
    """The argument of one ioctl."""

    number: ClassVar[int]

    @classmethod
    def request(cls) -> int:
        """DRM_IOWR of the driver's own commands, which start at 0x40."""
        return 3 << 30 | ctypes.sizeof(cls) << 16 | ord("d") << 8 | 0x40 + cls.number


class DevQuery(Call):
    number = 0
    _fields_ = (("type", c_uint32), ("size", c_uint32), ("pointer", c_uint64))


class BoCreate(Call):
    number = 1
    _fields_ = (("size", c_uint64), ("flags", c_uint32), ("handle", c_uint32))


class BoWait(Call):
    number = 2
    _fields_ = (("handle", c_uint32), ("pad", c_uint32), ("timeout_ns", c_int64))


class BoMmapOffset(Call):
    number = 3
    _fields_ = (("handle", c_uint32), ("pad", c_uint32), ("offset", c_uint64))


class CmdstreamBoCreate(Call):
    number = 4
    _fields_ = (
        ("size", c_uint32),
        ("flags", c_uint32),
        ("data", c_uint64),
        ("handle", c_uint32),
        ("pad", c_uint32),
    )


class Submit(Call):
    number = 5
    _fields_ = (("jobs", c_uint64), ("job_count", c_uint32), ("pad", c_uint32))


class NpuInfo(Structure):
    """Newer kernels have more fields, and fill in as many as are asked for."""

    _fields_ = (("id", c_uint32), ("config", c_uint32), ("sram_size", c_uint32))


class JobInfo(Structure):
    _fields_ = (("cmd_bo", c_uint32), ("sram_size", c_uint32), ("region_bo_handles", c_uint32 * 8))


C = TypeVar("C", bound=Call)


def find() -> list[Path]:
    """The device nodes of this driver. Other accelerators give the same ioctls other meanings."""
    links = sorted(CLASS.glob("*/device/driver"))
    return [NODES / link.parents[1].name for link in links if link.resolve().name == NAME]


class Driver:
    """An open device. The kernel frees its buffers when the last descriptor and mapping go."""

    def __init__(self, node: Path) -> None:
        self.node, info = node, NpuInfo()
        self._buffers: dict[object, tuple[int, NDArray[np.uint8]]] = {}
        try:
            self._fd = os.open(node, os.O_RDWR)
            weakref.finalize(self, os.close, self._fd)  # a model lasts as long as its worker
            self.call(DevQuery(size=ctypes.sizeof(info), pointer=ctypes.addressof(info)))
            self.accelerator = Accelerator.from_config(info.config)
        except (OSError, InvalidInput) as error:
            raise LoadFailed(f"cannot use {node}: {error}") from None
        self.sram_size: int = info.sram_size

    def call(self, argument: C) -> C:
        while True:
            try:
                fcntl.ioctl(self._fd, argument.request(), argument)
                return argument
            except InterruptedError:  # Python repeats most system calls after a signal, not this
                continue
            except OSError as error:
                raise OSError(
                    error.errno, f"{error.strerror} ({type(argument).__name__})"
                ) from None

    def buffer(self, key: object, size: int) -> tuple[int, NDArray[np.uint8]]:
        """A handle and its memory. Contiguous memory is scarce, so jobs share it by `key`."""
        if (key, size) not in self._buffers:
            made = self.call(BoCreate(size=size))
            offset = self.call(BoMmapOffset(handle=made.handle)).offset
            mapping = mmap.mmap(self._fd, made.size, offset=offset)
            self._buffers[key, size] = made.handle, np.frombuffer(mapping, np.uint8, size)
        return self._buffers[key, size]


class Job:
    """`sizes` are those of `sizes_for`, so that the jobs of a model share their buffers."""

    def __init__(self, driver: Driver, program: Program, sizes: Mapping[int, int]) -> None:
        self._driver, self._info = driver, JobInfo()
        try:
            self._prepare(program, sizes)
        except OSError as error:
            raise LoadFailed(f"{driver.node} refuses the model: {error}") from None

    def _prepare(self, program: Program, sizes: Mapping[int, int]) -> None:
        driver, handles, end = self._driver, self._info.region_bo_handles, sizes[ARENA]
        handles[ARENA], memory = driver.buffer(ARENA, end + 3 * _RECEIPT)
        self.regions = {ARENA: memory[: program.arena_size]}
        self._number, self._receipt, _ = memory[end:].view(np.uint64).reshape(3, -1)
        for region in sizes.keys() - {CONSTANTS, ARENA, FAST}:
            handles[region], self.regions[region] = driver.buffer(region, sizes[region])
        if CONSTANTS in sizes:
            handles[CONSTANTS], memory = driver.buffer(id(program.constants), sizes[CONSTANTS])
            memory[: len(program.constants)] = program.constants
        if sizes.get(FAST, 0) <= driver.sram_size:
            self._info.sram_size = sizes.get(FAST, 0)
        else:
            handles[FAST], _ = driver.buffer(FAST, sizes[FAST])
        stream = _with_receipt(program.payload.stream, end, sizes.keys() - {ARENA})
        words = ctypes.create_string_buffer(stream, len(stream))
        made = CmdstreamBoCreate(size=len(stream), data=ctypes.addressof(words))
        self._info.cmd_bo = driver.call(made).handle

    def run(self) -> None:
        driver, arena = self._driver, self._info.region_bo_handles[ARENA]
        self._number += 1
        try:
            driver.call(Submit(jobs=ctypes.addressof(self._info), job_count=1))
            driver.call(BoWait(handle=arena, timeout_ns=time.monotonic_ns() + _PATIENCE_NS))
        except OSError as error:
            raise PluginError(f"{driver.node} did not run the job: {error}") from None
        if self._receipt[0] != self._number[0]:
            raise PluginError("the NPU stopped before the end of the job; see the kernel's log")


def sizes_for(programs: Sequence[Program]) -> list[dict[int, int]]:
    """For each part, the bytes of its regions: enough for all that share them, and for the driver.

    A TFLite model's parts share their constants too, and each part of a .pte file has its own.
    """
    shared = Counter({ARENA: 1})
    constants: defaultdict[int, Counter[int]] = defaultdict(Counter)
    for each in programs:
        own = {CONSTANTS: len(each.constants), ARENA: each.arena_size, FAST: each.fast_size}
        own |= each.apart
        asked = needs(each.payload)
        if strange := [region for region in asked if not own.get(region)]:
            raise LoadFailed(f"its commands use region {min(strange)}, which the model lacks")
        wanted = Counter(own) | asked
        constants[id(each.constants)] |= Counter({CONSTANTS: wanted.pop(CONSTANTS, 0)})
        shared |= wanted
    parts = (shared | constants[id(each.constants)] for each in programs)
    return [{region: size + -size % _RECEIPT for region, size in each.items()} for each in parts]


def _with_receipt(stream: bytes, address: int, regions: Iterable[int]) -> bytes:
    """These commands are the same on the Ethos-U65 and the Ethos-U85. Nothing may follow STOP."""
    stop = next((each.offset for each in commands(stream) if each.name == "STOP"), None)
    if stop is None:
        raise InvalidInput("the command stream ends without STOP")
    ending = [
        encode("KERNEL_WAIT"),
        encode("DMA_WAIT"),
        encode("DMA0_DST_REGION", ARENA),
        encode("DMA0_LEN", _RECEIPT),
    ]
    sources = [(region, 0, address + 2 * _RECEIPT) for region in sorted(regions)]
    for region, source, destination in [*sources, (ARENA, address, address + _RECEIPT)]:
        ending += [encode("DMA0_SRC_REGION", region), encode("DMA0_SRC", source)]
        ending += [encode("DMA0_DST", destination), encode("DMA_START"), encode("DMA_WAIT")]
    return b"".join([PREAMBLE, stream[:stop], *ending, stream[stop : stop + 4]])
