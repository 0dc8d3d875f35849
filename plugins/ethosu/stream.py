"""Turns a command stream into operations, by keeping track of the registers that it sets."""

from collections.abc import Mapping
from typing import Any

from inferd.plugins.ethosu.operations import (
    SHRAM,
    Convolution,
    Dma,
    Elementwise,
    FeatureMap,
    Operation,
    Output,
    Range,
    Scalar,
    Scale,
    Shape,
    Sliding,
    Tile,
    Window,
)
from inferd.plugins.ethosu.payload import Payload
from inferd.plugins.ethosu.registers import ACTIONS, REGISTERS, Command, bits, commands, signed
from inferd.sdk import InvalidInput

_TYPES = {0: "uint8", 1: "int8", 2: "uint16", 3: "int16", 5: "int32"}
_CLAMP_TYPES = {2: "uint8", 3: "int8", 5: "int16"}
_LAYOUTS = {0: "NHWC", 1: "NHCWB16"}
_ROUNDINGS = {0: "double", 1: "truncate", 2: "natural"}
_UPSCALES = {0: "none", 1: "nearest", 2: "zeros"}
_STRIDE_MODES = {0: "1D", 1: "2D", 2: "3D"}
_ACCUMULATORS = {0: "int32", 1: "int40", 2: "float16"}
_ACTIVATIONS = {0: "none", 3: "tanh", 4: "sigmoid"} | dict.fromkeys(range(16, 24), "table")
_POOLINGS = {0: "MAX_POOL", 1: "AVERAGE_POOL", 2: "REDUCE_SUM"}
_ELEMENTWISE = dict(
    enumerate(["MUL", "ADD", "SUB", "MIN", "MAX", "LRELU", "ABS", "CLZ", "SHR", "SHL"])
)
_UNARY = ("LRELU", "ABS", "CLZ")
_UNSCALED = ("MAX_POOL", "MIN", "MAX", "CLZ", "SHR", "SHL")


def decode(payload: Payload) -> list[Operation]:
    """The operations up to STOP. Raises `InvalidInput`, with the offset of the command at fault."""
    if payload.accelerator.product == "u85":
        raise InvalidInput(
            f"the commands of the {payload.accelerator.name} cannot be decoded, "
            "only those of the Ethos-U55 and Ethos-U65"
        )
    registers, operations = _Registers(), []
    for command in commands(payload.stream):
        if command.code in REGISTERS:
            registers.set(command)
            continue
        try:
            operations.append(registers.operation(command))
        except InvalidInput as error:
            raise InvalidInput(f"{command.name} at {command.offset:#x}: {error}") from None
        if command.name == "STOP":
            return operations
    raise InvalidInput("the command stream ends without STOP")


def _choice(what: str, value: int, choices: Mapping[int, str]) -> str:
    if value not in choices:
        raise InvalidInput(f"{value} is not a known {what}")
    return choices[value]


class _Registers:
    def __init__(self) -> None:
        self._values = {"PARALLEL_MODE": 0}  # a U55 has no such register

    def set(self, command: Command) -> None:
        _, _, parameter, data = command
        self._values[command.name] = parameter if data is None else parameter << 32 | data

    def __getitem__(self, name: str) -> int:
        if name not in self._values:  # on an NPU it would hold whatever the last job left
            raise InvalidInput(f"the register {name} is not set")
        return self._values[name]

    def operation(self, command: Command) -> Operation:
        offset, name = command.offset, command.name
        if command.code not in ACTIONS:
            raise InvalidInput("the Ethos-U55 and Ethos-U65 have no such command")
        if name == "DMA_START":
            return self._dma(offset)
        if name == "ELEMENTWISE":
            return self._elementwise(offset, _choice("mode", command.parameter, _ELEMENTWISE))
        if name == "POOL":
            name = _choice("mode", command.parameter, _POOLINGS)
            return Sliding(offset, name, **self._sliding(name))
        if name in ("CONV", "DEPTHWISE"):
            order = "part-kernel" if bits(self["KERNEL_STRIDE"], 2) else "depth-first"
            return Convolution(
                offset,
                name,
                **self._sliding(name),
                weights=self._ranges("WEIGHT"),
                traversal=order if name == "CONV" else "depthwise",
                subkernel=4 if bits(self["KERNEL_STRIDE"], 5) else 8,
            )
        return Operation(offset, name)

    def _dma(self, offset: int) -> Dma:
        length, ends = bits(self["DMA0_LEN"], 0, 40), ("SRC", "DST")
        words = [self[f"DMA0_{end}_REGION"] for end in ends]
        modes = [_choice("stride mode", bits(word, 9, 2), _STRIDE_MODES) for word in words]
        rows = self["DMA0_SIZE0"] if max(modes) >= "2D" else 1
        planes = self["DMA0_SIZE1"] if max(modes) == "3D" else 1
        ranges, strides = [], []
        for end, word, mode in zip(ends, words, modes, strict=True):
            region = SHRAM if bits(word, 8) else bits(word, 0, 3)
            ranges.append(Range(region, bits(self[f"DMA0_{end}"], 0, 40), length))
            row_gap = signed(self["DMA0_SKIP0"], 40) if mode >= "2D" else 0
            plane_gap = signed(self["DMA0_SKIP1"], 40) if mode == "3D" else 0
            strides.append((rows * length + plane_gap, length + row_gap))
        return Dma(offset, "DMA", ranges[0], ranges[1], (planes, rows), strides[0], strides[1])

    def _sliding(self, name: str) -> dict[str, Any]:
        window, ofm = self._window(), self._shape("OFM")
        # No register holds the height or width of the IFM: they follow from the rest.
        height, width = (
            max(span - sum(padding), 0)
            for span, padding in zip(window.span(ofm), window.padding, strict=True)
        )
        if window.upscale != "none":
            height, width = (height + 1) // 2, (width + 1) // 2
        depth = self["IFM_DEPTH_M1"] + 1 if name in ("CONV", "REDUCE_SUM") else ofm[2]
        # A padded average divides by the number of real elements, whatever the registers say.
        scaled = name not in _UNSCALED and not (name == "AVERAGE_POOL" and window.padded)
        return self._computation((height, width, depth), scaled) | {
            "window": window,
            "accumulator": _choice("accumulator", self["ACC_FORMAT"], _ACCUMULATORS),
        }

    def _window(self) -> Window:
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
            upscale=_choice("upscale mode", self["IFM_UPSCALE"], _UPSCALES),
        )

    def _elementwise(self, offset: int, name: str) -> Elementwise:
        precision = self["IFM_PRECISION"]
        scales: tuple[Scale | None, Scale | None] = None, None
        if name in ("ADD", "SUB"):
            mode = _choice("scale mode", bits(precision, 8, 2), {0: "both", 1: "A", 2: "B"})
            if mode == "both":
                a, b = (Scale(bits(self[f"OP{each}_SCALE"], 0, 16), 0) for each in "AB")
                scales = a, b
            else:
                fraction = self._scale("OPA_SCALE")
                scales = (fraction, None) if mode == "A" else (None, fraction)
        return Elementwise(
            offset,
            name,
            **self._computation(self._shape("OFM"), name not in _UNSCALED),
            ifm2=None if name in _UNARY else self._second_operand(),
            reversed=name not in _UNARY and bool(bits(self["IFM2_BROADCAST"], 6)),
            upscale=_choice("upscale mode", self["IFM_UPSCALE"], _UPSCALES),
            operand_scales=scales,
            operand_rounding=_choice("rounding mode", bits(precision, 14, 2), _ROUNDINGS),
        )

    def _second_operand(self) -> FeatureMap | Scalar:
        flags = self["IFM2_BROADCAST"]
        if bits(flags, 7):
            dtype = self._dtype("IFM2")
            return Scalar(self._number("IFM2_SCALAR", dtype), dtype, self._zero_point("IFM2"))
        height, width, depth = (
            1 if bits(flags, axis) else size for axis, size in enumerate(self._shape("OFM"))
        )
        return self._feature_map("IFM2", (height, width, depth))

    def _computation(self, ifm: Shape, scaled: bool) -> dict[str, Any]:
        precision, activation = self["OFM_PRECISION"], self["ACTIVATION"]
        scale: Scale | tuple[Range, ...] | None = None
        if scaled:
            scale = self._scale("OFM_SCALE") if bits(precision, 8) else self._ranges("SCALE")
        clamp_types = {0: self._dtype("OFM"), **_CLAMP_TYPES}
        clamp_type = _choice("clip range", bits(activation, 12, 3), clamp_types)
        low, high = (self._number(f"ACTIVATION_{end}", clamp_type) for end in ("MIN", "MAX"))
        return {
            "ifm": self._feature_map("IFM", ifm),
            "ofm": self._feature_map("OFM", self._shape("OFM")),
            "block": self._shape("OFM_BLK"),
            "output": Output(
                scale,
                _choice("rounding mode", bits(precision, 14, 2), _ROUNDINGS),
                clamp_type,
                (low, high),
                _choice("activation", bits(activation, 0, 12), _ACTIVATIONS),
                table=bits(activation, 0, 3),
            ),
        }

    def _feature_map(self, which: str, shape: Shape) -> FeatureMap:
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
            self._dtype(which),
            self._zero_point(which),
            bits(self[f"{which}_REGION"], 0, 3),
            _choice("layout", bits(self[f"{which}_PRECISION"], 6, 2), _LAYOUTS),
            (y, x, c),
            tuple(tiles),
        )

    def _dtype(self, which: str) -> str:
        precision = self[f"{which}_PRECISION"]
        size = bits(precision, 1 if which == "OFM" else 2, 2)
        return _choice(f"{which} precision", size << 1 | bits(precision, 0), _TYPES)

    def _zero_point(self, which: str) -> int:
        return signed(self[f"{which}_ZERO_POINT"], 16)

    def _number(self, name: str, dtype: str) -> int:
        return self[name] if dtype == "uint16" else signed(self[name], 16)

    def _shape(self, which: str) -> Shape:
        height, width, depth = (self[f"{which}_{axis}_M1"] for axis in ("HEIGHT", "WIDTH", "DEPTH"))
        return height + 1, width + 1, depth + 1

    def _scale(self, name: str) -> Scale:
        return Scale(bits(self[name], 0, 32), bits(self[name], 32, 6))

    def _ranges(self, what: str) -> tuple[Range, ...]:
        """One for each core that has output channels to compute."""
        cores = min(bits(self["PARALLEL_MODE"], 0) + 1, self["OFM_DEPTH_M1"] + 1)
        return tuple(
            Range(
                bits(self[f"{what}_REGION"], 0, 3),
                bits(self[f"{what}{core}_BASE"], 0, 40),
                bits(self[f"{what}{core}_LENGTH"], 0, 32),
            )
            for core in ("", "1")[:cores]
        )
