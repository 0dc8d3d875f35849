"""How a stream of commands is framed, and the commands of the Ethos-U55 and Ethos-U65.

A command is one little-endian word: its code in the low half, a parameter in the high half. With
bit 14 of the code set, a second word of data follows. Most commands set a register, which keeps
its value until it is set again. The few others start an operation, or wait for one.
The Ethos-U85 has the same framing, and `u85.py` says where its commands differ.
"""

import struct
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from inferd.sdk import InvalidInput

WIDE = 0x4000

ACTIONS = {
    0x00: "STOP",
    0x01: "IRQ",
    0x02: "CONV",
    0x03: "DEPTHWISE",
    0x05: "POOL",
    0x06: "ELEMENTWISE",
    0x10: "DMA_START",
    0x11: "DMA_WAIT",
    0x12: "KERNEL_WAIT",
    0x13: "PMU_MASK",
}

_PLACEMENT = "BASE0 BASE1 BASE2 BASE3 STRIDE_X STRIDE_Y STRIDE_C"
_TILES = "WIDTH0_M1 HEIGHT0_M1 HEIGHT1_M1"
_RANGES = "WEIGHT{0}_BASE WEIGHT{0}_LENGTH SCALE{0}_BASE SCALE{0}_LENGTH"


def numbered(*runs: tuple[int, str, str]) -> dict[int, str]:
    """A run of consecutive codes is the first code, a prefix and the names. A dash is a gap."""
    return {
        code: prefix + name
        for first, prefix, names in runs
        for code, name in enumerate(names.split(), first)
        if name != "-"
    }


# A register whose name ends in _M1 holds a size minus one.
REGISTERS = numbered(
    (0x100, "IFM_", "PAD_TOP PAD_LEFT PAD_RIGHT PAD_BOTTOM DEPTH_M1 PRECISION - UPSCALE"),
    (0x109, "IFM_", f"ZERO_POINT {_TILES} IB_END - REGION"),
    (0x111, "OFM_", "WIDTH_M1 HEIGHT_M1 DEPTH_M1 PRECISION"),
    (0x115, "OFM_", f"BLK_WIDTH_M1 BLK_HEIGHT_M1 BLK_DEPTH_M1 ZERO_POINT - {_TILES} - - REGION"),
    (0x120, "KERNEL_", "WIDTH_M1 HEIGHT_M1 STRIDE"),
    (0x123, "", "PARALLEL_MODE ACC_FORMAT ACTIVATION ACTIVATION_MIN ACTIVATION_MAX"),
    (0x128, "", "WEIGHT_REGION SCALE_REGION - - - AB_START - BLOCKDEP"),
    (0x130, "DMA0_", "SRC_REGION DST_REGION SIZE0 SIZE1"),
    (0x180, "IFM2_", f"BROADCAST SCALAR - - - PRECISION - - - ZERO_POINT {_TILES}"),
    (0x18D, "IFM2_", "IB_START - REGION"),
    (WIDE | 0x00, "IFM_", _PLACEMENT),
    (WIDE | 0x10, "OFM_", _PLACEMENT),
    (WIDE | 0x20, "", _RANGES.format("") + " OFM_SCALE OPA_SCALE OPB_SCALE"),
    (WIDE | 0x30, "DMA0_", "SRC DST LEN SKIP0 SKIP1"),
    (WIDE | 0x80, "IFM2_", _PLACEMENT),
    (WIDE | 0x90, "", _RANGES.format("1")),
)
NAMES = ACTIONS | REGISTERS


class Command(NamedTuple):
    offset: int  # in bytes, from the start of the stream
    code: int
    parameter: int
    data: int | None
    name: str

    def __str__(self) -> str:
        data = "" if self.data is None else f" {self.data:#010x}"
        return f"{self.offset:#08x}  {self.name:<18} {self.parameter:#06x}{data}"


def commands(stream: bytes, names: Mapping[int, str] = NAMES) -> Iterator[Command]:
    if len(stream) % 4:
        raise InvalidInput(f"a command stream is made of 4-byte words, not of {len(stream)} bytes")
    words = enumerate(struct.iter_unpack("<HH", stream))
    for index, (code, parameter) in words:
        data = None
        if code & WIDE:
            if next(words, None) is None:
                raise InvalidInput(f"the command stream ends inside the command at {4 * index:#x}")
            (data,) = struct.unpack_from("<I", stream, 4 * index + 4)
        yield Command(4 * index, code, parameter, data, names.get(code) or f"UNKNOWN_{code:#06x}")


def encode(name: str, value: int = 0, names: Mapping[int, str] = NAMES) -> bytes:
    """The command that sets a register to a value, or starts an action with it."""
    code = next(code for code, each in names.items() if each == name)
    if code & WIDE:
        return struct.pack("<HHI", code, value >> 32, bits(value, 0, 32))
    return struct.pack("<HH", code, value)


def bits(value: int, first: int, count: int = 1) -> int:
    return value >> first & (1 << count) - 1


def signed(value: int, width: int) -> int:
    """The low `width` bits of a value, read as two's complement."""
    return bits(value, 0, width - 1) - (value & 1 << width - 1)
