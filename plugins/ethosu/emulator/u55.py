"""How the registers of the Ethos-U55 and Ethos-U65 describe an operation."""

from dataclasses import replace
from typing import Any

from inferd.plugins.ethosu.emulator.decoder import Decoder, choice
from inferd.plugins.ethosu.emulator.operations import (
    Computation,
    Convolution,
    Dma,
    Elementwise,
    Operation,
    Output,
    Pooling,
    Range,
    Rounding,
    Scalar,
    Scale,
    Shape,
    Sliding,
    Values,
)
from inferd.plugins.ethosu.emulator.registers import ACTIONS, REGISTERS, Command, bits, signed

_CLAMP_TYPES = {2: "uint8", 3: "int8", 5: "int16"}
_ROUNDINGS = {0: "double", 1: "truncate", 2: "natural"}
_ACCUMULATORS = {0: "int32", 1: "int40", 2: "float16"}
_ACTIVATIONS = {0: "none", 3: "tanh", 4: "sigmoid"} | dict.fromkeys(range(16, 24), "table")
_TABLES = (("int8", "int8"), ("uint8", "uint8"), ("int8", "int32"), ("int16", "int16"))
_POOLINGS = {0: "MAX_POOL", 1: "AVERAGE_POOL", 2: "REDUCE_SUM"}
_ELEMENTWISE = dict(
    enumerate(["MUL", "ADD", "SUB", "MIN", "MAX", "LRELU", "ABS", "CLZ", "SHR", "SHL"])
)
_UNARY = ("LRELU", "ABS", "CLZ")
_UNSCALED = ("MAX_POOL", "MIN", "MAX", "CLZ", "SHR", "SHL")


class U55(Decoder):
    actions, registers = ACTIONS, REGISTERS

    def operation(self, command: Command) -> Operation:
        offset, name = command.offset, command.name
        if name == "DMA_START":
            return self._dma(offset)
        if name == "ELEMENTWISE":
            return self._elementwise(offset, choice("mode", command.parameter, _ELEMENTWISE))
        if name == "POOL":
            name = choice("mode", command.parameter, _POOLINGS)
            # A padded average divides by the number of real elements, whatever the registers say.
            divides = name == "AVERAGE_POOL" and self.window().padded
            scaled = name not in _UNSCALED and not divides
            return Pooling(offset, name, **self._sliding(name, scaled), divides=divides)
        if name in ("CONV", "DEPTHWISE"):
            return Convolution(
                offset,
                name,
                **self._sliding(name, True),
                **self.traversal(name),
                weights=self._by_core("WEIGHT"),
                lanes=4 if self.accelerator.macs == 32 else 8,
            )
        return Operation(offset, name)

    def _dma(self, offset: int) -> Dma:
        source, destination = self.dma_range("SRC"), self.dma_range("DST")
        dimensions = [self.dma_dimensions(end) for end in ("SRC", "DST")]
        rows = self["DMA0_SIZE0"] if max(dimensions) > 1 else 1
        planes = self["DMA0_SIZE1"] if max(dimensions) > 2 else 1
        strides = []
        for count in dimensions:
            row_gap = signed(self["DMA0_SKIP0"], 40) if count > 1 else 0
            plane_gap = signed(self["DMA0_SKIP1"], 40) if count > 2 else 0
            strides.append((rows * source.length + plane_gap, source.length + row_gap))
        return Dma(offset, "DMA", source, destination, (planes, rows), strides[0], strides[1])

    def _sliding(self, name: str, scaled: bool) -> dict[str, Any]:
        return self._computation(self.seen(name), scaled) | {
            "window": self.window(),
            "accumulator": choice("accumulator", self["ACC_FORMAT"], _ACCUMULATORS),
            "start": None,
        }

    def _elementwise(self, offset: int, name: str) -> Elementwise:
        common = self._computation(self.shape("OFM"), name not in _UNSCALED)
        output, scales = common["output"], self._operand_scales(name)
        if isinstance(output.scale, Scale):
            # The multiplier is bypassed on the 32-bit path, although Vela often sets one.
            if "int32" in (self.dtype("IFM"), self.dtype("OFM")):
                output = replace(output, scale=Scale(1, output.scale.shift))
            if name == "LRELU":
                output, scales = (
                    replace(output, scale=None),
                    (None, (output.scale, output.rounding)),
                )
        return Elementwise(
            offset,
            name,
            **common | {"output": output},
            ifm2=None if name in _UNARY else self._second_operand(),
            reversed=name not in _UNARY and bool(bits(self["IFM2_BROADCAST"], 6)),
            upscale=self.upscale(),
            operand_scales=scales,
        )

    def _operand_scales(self, name: str) -> tuple[tuple[Scale, Rounding] | None, ...]:
        """These bring the operands of a sum to the scale that both share."""
        if name not in ("ADD", "SUB"):
            return None, None
        precision, dtype = self["IFM_PRECISION"], self.dtype("IFM")
        mode = choice("scale mode", bits(precision, 8, 2), {0: "both", 1: "A", 2: "B"})
        rounding = self._rounding("IFM")
        if mode == "both":
            factors = [Scale(bits(self[f"OP{each}_SCALE"], 0, 16), 0) for each in "AB"]
            return tuple(None if dtype == "int32" else (each, rounding) for each in factors)
        # Both are shifted left, and then one is halved and the other is scaled by a fraction.
        headroom = 20 if dtype in ("int8", "uint8") else 15
        fraction = self.scale("OPA_SCALE"), Rounding(rounding.mode, 31 - headroom)
        half = Scale(1 << headroom - 1, 0), rounding
        return (fraction, half) if mode == "A" else (half, fraction)

    def _second_operand(self) -> Values:
        if bits(self["IFM2_BROADCAST"], 7):
            dtype = self.dtype("IFM2")
            value = self.number("IFM2_SCALAR", dtype)
            return Scalar((1, 1, 1), dtype, self.zero_point("IFM2"), value)
        return self.feature_map("IFM2", self.broadcast("IFM2"))

    def _computation(self, ifm: Shape, scaled: bool) -> dict[str, Any]:
        word, ofm = self["ACTIVATION"], self.feature_map("OFM", self.shape("OFM"))
        scale: Scale | tuple[Range, ...] | None = None
        if scaled:
            shared = bits(self["OFM_PRECISION"], 8)
            scale = self.scale("OFM_SCALE") if shared else self._by_core("SCALE")
        clamp_type = choice("clip range", bits(word, 12, 3), {0: ofm.dtype, **_CLAMP_TYPES})
        low, high = (self.number(f"ACTIVATION_{end}", clamp_type) for end in ("MIN", "MAX"))
        if clamp_type == "int32":
            ofm, low, high = replace(ofm, zero_point=0), -1 << 31, (1 << 31) - 1
        activation = choice("activation", bits(word, 0, 12), _ACTIVATIONS)
        table = bits(word, 0, 3) if activation == "table" else None
        return {
            "ifm": self.feature_map("IFM", ifm),
            "ofm": ofm,
            "block": self.shape("OFM_BLK"),
            "output": Output(
                scale, self._rounding("OFM"), clamp_type, (low, high), activation, table
            ),
        }

    def _rounding(self, which: str) -> Rounding:
        mode = bits(self[f"{which}_PRECISION"], 14, 2)
        return Rounding(choice("rounding mode", mode, _ROUNDINGS))

    def _by_core(self, what: str) -> tuple[Range, ...]:
        """One for each core that has output channels to compute. A U55 has no PARALLEL_MODE."""
        cores = bits(self.values.get("PARALLEL_MODE", 0), 0) + 1
        return self.ranges(what, min(cores, self["OFM_DEPTH_M1"] + 1))


def unimplemented(op: Operation) -> str | None:
    """What the emulator refuses, since nothing is there to check it against."""
    if isinstance(op, Dma) and op.count != (1, 1):
        return "a DMA in two or three dimensions"
    if not isinstance(op, Computation):
        return None
    output = op.output
    if output.curved and op.ofm.dtype != "int16":
        return f"the built-in {output.activation} activation for {op.ofm.dtype}"
    if output.activation == "table" and (output.clamp_type, op.ofm.dtype) not in _TABLES:
        return f"a table from {output.clamp_type} to {op.ofm.dtype}"
    if isinstance(op, Elementwise) and op.ifm.dtype == "int32" and all(op.operand_scales):
        return "scaling of a 32-bit operand"
    if isinstance(op, Sliding):
        if op.accumulator == "float16" and op.name != "MAX_POOL":
            return "floating-point accumulators"
        if op.name != "REDUCE_SUM" and op.ifm.dtype == "int32":
            return "a 32-bit input to this operation"
    return None
