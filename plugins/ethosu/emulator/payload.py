"""The driver payload: a header that names the accelerator, then the command stream."""

import struct
from dataclasses import dataclass

from inferd.plugins.ethosu.emulator.registers import bits
from inferd.sdk import InvalidInput

MAGICS = (b"COP1", b"COP2")

_PRODUCTS = ("u55", "u65", "u85")
_CONFIG, _STREAM, _NOP = 1, 2, 5  # the actions of COP1
_SHARED_ENDS, _SEPARATE_ENDS = 1, 2  # what the feature word of COP2 can be


@dataclass(frozen=True)
class Accelerator:
    """What the NPU's CONFIG register says, or the word in a payload that must match it."""

    product: str  # "u55", "u65" or "u85"
    macs: int
    shram_size: int  # the bytes of each core's internal memory; the U85 does not tell

    @classmethod
    def from_config(cls, word: int) -> "Accelerator":
        if bits(word, 28, 4) >= len(_PRODUCTS):
            raise InvalidInput(f"the configuration word {word:#010x} names no known Ethos-U")
        product, macs = _PRODUCTS[bits(word, 28, 4)], 1 << bits(word, 0, 4)
        shram_size = 0 if product == "u85" else 1024 * bits(word, 8, 8)
        return cls(product, macs, shram_size // 2 if macs == 512 else shram_size)

    @property
    def name(self) -> str:
        """As Vela and the setting `accelerator` spell it."""
        return f"ethos-{self.product}-{self.macs}"


@dataclass(frozen=True)
class Payload:
    accelerator: Accelerator
    stream: bytes  # the bare command words
    separate_ends: bool = False  # inputs and outputs have regions of their own

    @classmethod
    def parse(cls, data: bytes | memoryview) -> "Payload":
        magic = bytes(data[:4])
        if magic not in MAGICS:
            raise InvalidInput(f"an Ethos-U payload starts with COP1 or COP2, not with {magic!r}")
        try:
            config, start, length, separate = _cop1(data) if magic == b"COP1" else _cop2(data)
        except struct.error:
            raise InvalidInput(f"the payload ends in its header, after {len(data)} bytes") from None
        if not 0 <= length <= len(data) - start:
            raise InvalidInput(
                f"the payload announces {length} bytes of commands, but holds {len(data) - start}"
            )
        return cls(Accelerator.from_config(config), bytes(data[start : start + length]), separate)


def _cop1(data: bytes | memoryview) -> tuple[int, int, int, bool]:
    """The configuration word, the start and length of the stream, and `separate_ends`."""
    config, at = None, 4
    while True:
        action, high, low = struct.unpack_from("<BBH", data, at)
        at += 4
        if action == _CONFIG:
            config, _architecture = struct.unpack_from("<II", data, at)
            at += 8
        elif action == _STREAM and config is not None:
            return config, at, 4 * (high << 16 | low), False
        elif action != _NOP:
            raise InvalidInput(f"the payload has the unexpected action {action} at byte {at - 4}")


def _cop2(data: bytes | memoryview) -> tuple[int, int, int, bool]:
    entry, length, skip, maker, config, features = struct.unpack_from("<16x3I4s8xI4xI", data)
    if (entry, maker) != (1, b"VEUM"):
        raise InvalidInput("the COP2 payload does not start with a command stream from Vela")
    if features not in (_SHARED_ENDS, _SEPARATE_ENDS):
        raise InvalidInput(f"the COP2 payload has the unknown feature word {features}")
    return config, 28 + skip, length - 4 - skip, features == _SEPARATE_ENDS
