"""Turns commands into operations, by keeping track of the registers that they set.

This is what all products share. `u55.py` and `u85.py` add how each describes a computation.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar

from inferd.plugins.ethosu.emulator.operations import (
    SHRAM,
    FeatureMap,
    Operation,
    Range,
    Scale,
    Shape,
    Tile,
    Window,
)
from inferd.plugins.ethosu.emulator.payload import Accelerator
from inferd.plugins.ethosu.emulator.registers import Command, bits, commands, signed
from inferd.sdk import InvalidInput

T = TypeVar("T")

_LAYOUTS = {0: "NHWC", 1: "NHCWB16"}
_UPSCALES = {0: "none", 1: "nearest", 2: "zeros"}


def choice(what: str, value: int, choices: Mapping[int, T]) -> T:
    if value not in choices:
        raise InvalidInput(f"{value} is not a known {what}")
    return choices[value]


class Decoder(ABC):
    actions: ClassVar[Mapping[int, str]]
    registers: ClassVar[Mapping[int, str]]
    types: ClassVar[Mapping[int, str]] = {
        0: "uint8",
        1: "int8",
        2: "uint16",
        3: "int16",
        5: "int32",
    }

    def __init__(self, accelerator: Accelerator) -> None:
        self.accelerator = accelerator
        self.values: dict[str, int] = {}

    def __getitem__(self, name: str) -> int:
        if name not in self.values:  # on an NPU it would hold whatever the last job left
            raise InvalidInput(f"the register {name} is not set")
        return self.values[name]

    def commands(self, stream: bytes) -> list[Command]:
        return list(commands(stream, {**self.actions, **self.registers}))

    def decode(self, stream: bytes) -> list[Operation]:
        operations = []
        for command in self.commands(stream):
            offset, code, parameter, data, name = command
            if code in self.registers:
                self.values[name] = parameter if data is None else parameter << 32 | data
                continue
            try:
                if code not in self.actions:
                    raise InvalidInput(f"the {self.accelerator.name} has no such command")
                operations.append(self.operation(command))
            except InvalidInput as error:
                raise InvalidInput(f"{name} at {offset:#x}: {error}") from None
            if name == "STOP":
                return operations
        raise InvalidInput("the command stream ends without STOP")

    @abstractmethod
    def operation(self, command: Command) -> Operation: ...

    def dma_range(self, end: str) -> Range:
        length, word = bits(self["DMA0_LEN"], 0, 40), self[f"DMA0_{end}_REGION"]
        region = SHRAM if bits(word, 8) else bits(word, 0, 3)
        return Range(region, bits(self[f"DMA0_{end}"], 0, 40), length)

    def dma_dimensions(self, end: str) -> int:
        return choice("stride mode", bits(self[f"DMA0_{end}_REGION"], 9, 2), {0: 1, 1: 2, 2: 3})

    def window(self) -> Window:
        word = self["KERNEL_STRIDE"]
        dy, dx = bits(word, 4) + 1, bits(word, 3) + 1
        top, bottom, left, right = (
            self[f"IFM_PAD_{side}"] for side in ("TOP", "BOTTOM", "LEFT", "RIGHT")
        )
        return Window(
            size=(self["KERNEL_HEIGHT_M1"] // dy + 1, self["KERNEL_WIDTH_M1"] // dx + 1),
            stride=(
                1 + bits(word, 1) + 2 * bits(word, 9, 3),
                1 + bits(word, 0) + 2 * bits(word, 6, 3),
            ),
            dilation=(dy, dx),
            padding=((top, bottom), (left, right)),
            upscale=self.upscale(),
        )

    def upscale(self) -> str:
        return choice("upscale mode", self["IFM_UPSCALE"], _UPSCALES)

    def seen(self, name: str) -> Shape:
        """No register holds the height or width of a kernel's IFM: they follow from the rest."""
        window, ofm = self.window(), self.shape("OFM")
        height, width = (
            max(span - sum(padding), 0)
            for span, padding in zip(window.span(ofm), window.padding, strict=True)
        )
        if window.upscale != "none":
            height, width = (height + 1) // 2, (width + 1) // 2
        return height, width, self["IFM_DEPTH_M1"] + 1 if name in ("CONV", "REDUCE_SUM") else ofm[2]

    def traversal(self, name: str) -> dict[str, Any]:
        order = "part-kernel" if bits(self["KERNEL_STRIDE"], 2) else "depth-first"
        return {
            "traversal": order if name == "CONV" else "depthwise",
            "subkernel": 4 if bits(self["KERNEL_STRIDE"], 5) else 8,
        }

    def broadcast(self, which: str) -> Shape:
        flags = self[f"{which}_BROADCAST"]
        height, width, depth = (
            1 if bits(flags, axis) else size for axis, size in enumerate(self.shape("OFM"))
        )
        return height, width, depth

    def feature_map(self, which: str, shape: Shape) -> FeatureMap:
        height, width, _ = shape
        split = min(self[f"{which}_WIDTH0_M1"] + 1, width)
        tiles = []
        for side, columns in enumerate((range(split), range(split, width))):
            if columns:
                upper = min(self[f"{which}_HEIGHT{side}_M1"] + 1, height)
                tiles += [
                    Tile(bits(self[f"{which}_BASE{base}"], 0, 40), rows, columns)
                    for base, rows in ((side, range(upper)), (side + 2, range(upper, height)))
                    if rows
                ]
        # Strides are negative where a model reverses an axis.
        y, x, c = (signed(self[f"{which}_STRIDE_{axis}"], 32) for axis in "YXC")
        return FeatureMap(
            shape,
            self.dtype(which),
            self.zero_point(which),
            bits(self[f"{which}_REGION"], 0, 3),
            choice("layout", bits(self[f"{which}_PRECISION"], 6, 2), _LAYOUTS),
            (y, x, c),
            tuple(tiles),
        )

    def dtype(self, which: str) -> str:
        precision = self[f"{which}_PRECISION"]
        size = bits(precision, 1 if which == "OFM" else 2, 2)
        return choice(f"{which} precision", size << 1 | bits(precision, 0), self.types)

    def zero_point(self, which: str) -> int:
        dtype = self.dtype(which)
        if which != "OFM" and dtype in ("int32", "int64"):
            return 0
        return self.number(f"{which}_ZERO_POINT", dtype)

    def number(self, name: str, dtype: str) -> int:
        return self[name] if dtype == "uint16" else signed(self[name], 16)

    def shape(self, which: str) -> Shape:
        height, width, depth = (self[f"{which}_{axis}_M1"] for axis in ("HEIGHT", "WIDTH", "DEPTH"))
        return height + 1, width + 1, depth + 1

    def scale(self, name: str) -> Scale:
        return Scale(bits(self[name], 0, 32), bits(self[name], 32, 6))

    def ranges(self, what: str, count: int) -> tuple[Range, ...]:
        region, found = bits(self[f"{what}_REGION"], 0, 3), []
        for number in ("", "1", "2", "3")[:count]:
            length = bits(self[f"{what}{number}_LENGTH"], 0, 32)
            address = bits(self[f"{what}{number}_BASE"], 0, 40) if length else 0
            found.append(Range(region, address, length))
        return tuple(found)
