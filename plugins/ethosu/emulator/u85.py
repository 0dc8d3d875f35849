"""How the registers of the Ethos-U85 describe an operation."""

from dataclasses import replace
from typing import Any

from inferd.plugins.ethosu.emulator.decoder import Decoder, choice
from inferd.plugins.ethosu.emulator.operations import (
    POINT,
    Accumulators,
    Branch,
    Chained,
    Computation,
    Convolution,
    Dma,
    Elementwise,
    Index,
    MatrixProduct,
    Operation,
    Output,
    Pooling,
    Range,
    Resize,
    Rounding,
    Sampling,
    Scalar,
    Scale,
    Shape,
    Values,
)
from inferd.plugins.ethosu.emulator.registers import (
    ACTIONS,
    REGISTERS,
    WIDE,
    Command,
    bits,
    numbered,
    signed,
)
from inferd.sdk import InvalidInput

_DROPPED = ("IFM_IB_END", "PARALLEL_MODE", "IFM2_SCALAR", "IFM2_IB_START")
_REGISTERS = {code: name for code, name in REGISTERS.items() if name not in _DROPPED} | numbered(
    (0x108, "IFM_", "BROADCAST"),
    (0x12A, "RESIZE_", "X_SCALE_N_M1 Y_SCALE_N_M1 X_OFFSET Y_OFFSET"),
    (0x12E, "WEIGHT_", "FORMAT"),
    (0x134, "DMA0_", "IDX_REGION"),
    (WIDE | 0x25, "", "IFM_SCALE IFM2_SCALE OP_SCALAR"),
    (WIDE | 0x33, "DMA0_", "SRC_STRIDE0 SRC_STRIDE1 DST_STRIDE0 DST_STRIDE1 IDX IDX_MAX IDX_SKIP1"),
    (WIDE | 0x92, "WEIGHT", "2_BASE 2_LENGTH 3_BASE 3_LENGTH"),
    (WIDE | 0x96, "RESIZE_", "X_STEP Y_STEP"),
)

_POOLINGS = numbered(
    (0, "", "MAX_POOL AVERAGE_POOL REDUCE_SUM SUM_POOL NULL_POOL MIN_POOL ARGMAX_X ARGMAX_Y")
)
_ELEMENTWISE = numbered(
    (0, "", "MUL ADD SUB MIN MAX LRELU ABS CLZ SHR SHL LSR DIV"),
    (16, "CMP_", "EQ NE GE GT"),
    (33, "", "AND OR XOR NOT - - - - - AND_NOT"),
)
_UNARY = ("LRELU", "ABS", "CLZ", "NOT")
_RESIZES = numbered((0, "RESIZE_", "BILINEAR REPLICATE NEAREST"))
_ROUNDINGS = dict(
    enumerate(["double", "natural", "double natural", "symmetric", "truncate", "floor"])
)
_STORAGES = ("memory", "three tiles", "chained", "none")
_AXES = {0: (0, 1, 2), 1: (1, 0, 2), 2: (0, 2, 1), 3: (1, 2, 0), 6: (2, 0, 1), 7: (2, 1, 0)}
_MICROBLOCK_AREAS = {0: 1, 1: 2, 2: 4, 3: 4, 4: 8, 5: 16}
WEIGHT_DECODERS = {128: 1, 256: 1, 512: 2, 1024: 4, 2048: 4}

# The activation, the types of its table's index and result, and the table's 256-byte slots.
_TABLES = {
    1: ("table", "uint8", "uint8", 1),
    4: ("table", "int8", "int8", 1),
    5: ("table", "int8", "int16", 2),
    7: ("table", "int8", "int32", 4),
    8: ("table", "int16", "int16", 8),
    9: ("table", "int16", "int32", 8),
    10: ("tanh", "int16", "int16", 8),
    11: ("sigmoid", "int16", "int16", 8),
}


class U85(Decoder):
    actions = ACTIONS | {0x07: "RESIZE", WIDE | 0x100: "BRANCH"}
    registers = _REGISTERS
    types = {**Decoder.types, 7: "int64"}  # noqa: RUF012

    def operation(self, command: Command) -> Operation:
        offset, _, parameter, data, name = command
        match name:
            case "DMA_START":
                return self._dma(offset)
            case "ELEMENTWISE":
                return self._elementwise(offset, choice("mode", parameter, _ELEMENTWISE))
            case "POOL":
                return self._pooling(offset, choice("mode", parameter, _POOLINGS))
            case "CONV" if bits(parameter, 0):
                rows, _, channels = self.shape("OFM")
                ifm2 = self._values("IFM2", (rows, channels, self["IFM_DEPTH_M1"] + 1))
                return MatrixProduct(offset, name, **self._sliding(name), ifm2=ifm2)
            case "CONV" | "DEPTHWISE":
                return self._convolution(offset, name)
            case "RESIZE":
                return self._resize(offset, choice("mode", parameter, _RESIZES))
            case "BRANCH":
                return Branch(offset, name, data or 0, bool(bits(parameter, 0)))
        return Operation(offset, name)

    def _dma(self, offset: int) -> Dma:
        source, destination = self.dma_range("SRC"), self.dma_range("DST")
        dimensions = self.dma_dimensions("SRC")
        rows = self["DMA0_SIZE0"] if dimensions > 1 else 1
        planes = self["DMA0_SIZE1"] if dimensions > 2 else 1
        strides, index = [], None
        for end in ("SRC", "DST"):
            indexed = bits(self[f"DMA0_{end}_REGION"], 11)
            row = signed(self[f"DMA0_{end}_STRIDE0"], 40) if dimensions > 1 or indexed else 0
            plane = signed(self[f"DMA0_{end}_STRIDE1"], 40) if dimensions > 2 else 0
            strides.append((plane, row))
            if indexed and index:
                raise InvalidInput("both of its ends are indexed")
            if indexed:
                region, address = bits(self["DMA0_IDX_REGION"], 0, 3), bits(self["DMA0_IDX"], 0, 40)
                gap = signed(self["DMA0_IDX_SKIP1"], 40) if dimensions > 2 else 0
                most = bits(self["DMA0_IDX_MAX"], 0, 31)
                index = Index(Range(region, address, 4 * rows), 4 * rows + gap, most, end == "DST")
        count = planes, rows
        return Dma(offset, "DMA", source, destination, count, strides[0], strides[1], index)

    def _convolution(self, offset: int, name: str) -> Convolution:
        macs, form = self.accelerator.macs, self["WEIGHT_FORMAT"]
        area = choice("microblock", bits(self["ACC_FORMAT"], 8, 3), _MICROBLOCK_AREAS)
        fast, decoders = bool(bits(form, 0)), choice("size of the U85", macs, WEIGHT_DECODERS)
        return Convolution(
            offset,
            name,
            **self._sliding(name),
            **self.traversal(name),
            weights=self.ranges("WEIGHT", 1 if fast else decoders),
            lanes=macs // (8 * area),
            fast=fast,
            sparse=bool(bits(form, 4)),
        )

    def _pooling(self, offset: int, name: str) -> Pooling:
        fields = self._sliding(name)
        if name == "NULL_POOL":  # it passes on what the accumulators start with
            fields["ifm"] = fields["start"] or Scalar((1, 1, 1), "int32", 0, 0)
            fields["start"] = None
            fields["window"] = POINT
        return Pooling(offset, name, **fields, divides=name == "AVERAGE_POOL")

    def _sliding(self, name: str) -> dict[str, Any]:
        word, shape = self["ACC_FORMAT"], self.shape("OFM")
        accumulator = choice("accumulator", bits(word, 0, 2), {0: "int32", 1: "int48"})
        source = choice("accumulator input", bits(word, 4, 2), {0: "reset", 1: "keep", 2: "ifm2"})
        fields = self._computation(self._values("IFM", self.seen(name)))
        kept = Accumulators(shape, "int64", 0)
        if bits(word, 6):
            fields["ofm"] = kept
            fields["output"] = Output(None, Rounding("floor"), "int64", None, "none", None)
        start: Values | None = kept if source == "keep" else None
        if source == "ifm2":
            start = self._values("IFM2", shape)
        return fields | {"window": self.window(), "accumulator": accumulator, "start": start}

    def _elementwise(self, offset: int, name: str) -> Elementwise:
        fields = self._computation(self._values("IFM", self.broadcast("IFM")))
        scale = fields["output"].scale
        if name == "MUL" and self.dtype("IFM") == "int32" and isinstance(scale, Scale):
            fields["output"] = replace(fields["output"], scale=Scale(1, scale.shift))
        second = name == "LRELU" or name not in _UNARY
        return Elementwise(
            offset,
            name,
            **fields,
            ifm2=None if name in _UNARY else self._values("IFM2", self.broadcast("IFM2")),
            reversed=False,
            upscale=self.upscale(),
            operand_scales=(self._scaling("IFM"), self._scaling("IFM2") if second else None),
        )

    def _resize(self, offset: int, name: str) -> Resize:
        height, width = self["KERNEL_HEIGHT_M1"] + 1, self["KERNEL_WIDTH_M1"] + 1
        ifm, axes = self._values("IFM", (height, width, self["OFM_DEPTH_M1"] + 1)), []
        for axis in "YX":
            parts = bits(self[f"RESIZE_{axis}_SCALE_N_M1"], 0, 11) + 1
            word = self[f"RESIZE_{axis}_STEP"]
            step = bits(word, 32, 4) * parts + bits(word, 0, 11)
            axes.append(Sampling(step, signed(self[f"RESIZE_{axis}_OFFSET"], 12), parts))
        return Resize(offset, name, **self._computation(ifm), rows=axes[0], columns=axes[1])

    def _computation(self, ifm: Values) -> dict[str, Any]:
        precision, word, dtype = self["OFM_PRECISION"], self["ACTIVATION"], self.dtype("OFM")
        activation, clamp_type, table = "none", dtype, None
        if function := bits(word, 0, 5):
            activation, clamp_type, result, slots = choice("activation", function, _TABLES)
            table = bits(word, 5, 3) * slots
            if result != dtype:
                raise InvalidInput(f"its table gives {result}, and its OFM has {dtype}")
        low, high = (self.number(f"ACTIVATION_{end}", clamp_type) for end in ("MIN", "MAX"))
        axes = choice("transposition", bits(precision, 11, 3), _AXES)
        height, width, depth = (self.shape("OFM")[axis] for axis in axes)
        output = Output(
            self.scale("OFM_SCALE") if bits(precision, 8) else self.ranges("SCALE", 1),
            self._rounding("OFM"),
            clamp_type,
            None if bits(word, 12) else (low, high),
            activation,
            table,
            axes,
            flipped=(None, 0, 1, 2)[bits(precision, 9, 2)],
        )
        ofm = self._values("OFM", (height, width, depth))
        return {"ifm": ifm, "ofm": ofm, "output": output, "block": self.shape("OFM_BLK")}

    def _values(self, which: str, shape: Shape) -> Values:
        storage = _STORAGES[bits(self[f"{which}_PRECISION"], 14, 2)]
        if storage == "three tiles":
            raise InvalidInput("feature maps in three tiles are not supported")
        if storage == "memory":
            return self.feature_map(which, shape)
        dtype, zero_point = self.dtype(which), self.zero_point(which)
        if storage == "chained":
            return Chained(shape, dtype, zero_point, bits(self[f"{which}_REGION"], 0, 3))
        if which == "OFM":
            return Accumulators(shape, dtype, zero_point)
        return Scalar((1, 1, 1), dtype, zero_point, signed(self["OP_SCALAR"], 32))

    def _scaling(self, which: str) -> tuple[Scale, Rounding] | None:
        scale = self.scale(f"{which}_SCALE")
        return None if scale.multiplier == 1 << scale.shift else (scale, self._rounding(which))

    def _rounding(self, which: str) -> Rounding:
        word = self[f"{which}_SCALE"]
        mode = choice("rounding mode", bits(word, 45, 3 if which == "OFM" else 1), _ROUNDINGS)
        return Rounding(mode, 31 - bits(word, 38, 5))


def unimplemented(op: Operation) -> str | None:
    """What the emulator refuses, since nothing is there to check it against."""
    if isinstance(op, Branch):
        return "branches"
    if op.name == "RESIZE_REPLICATE":
        return "this mode of resizing"
    if isinstance(op, MatrixProduct) and (
        op.window.size != (1, 1) or op.ifm.shape[0] != op.shape[0]
    ):
        return "a kernel whose weights are a feature map, unless it is 1x1"
    if isinstance(op, Computation) and op.ifm.dtype == "int64" and op.name != "NULL_POOL":
        return "a 64-bit input to this operation"
    if isinstance(op, Pooling) and op.start and (op.divides or op.name.startswith("ARGMAX")):
        return "continuing from the accumulators in this operation"
    return None
