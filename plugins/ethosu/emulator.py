"""Runs Ethos-U55 and Ethos-U65 command streams in numpy, to the bit.

Operations run one after the other, and each reads all of its input before it writes. So waits,
block dependencies and the layout of the NPU's buffers have no effect, and nothing can be learned
about timing or hazards. The stream is decoded, and its addresses are checked, before the first run.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from inferd.plugins.ethosu import arithmetic
from inferd.plugins.ethosu.arithmetic import Array
from inferd.plugins.ethosu.memory import Buffer, Mapped, Memory
from inferd.plugins.ethosu.operations import (
    SHRAM,
    Computation,
    Convolution,
    Dma,
    Elementwise,
    FeatureMap,
    Operation,
    Scale,
    Sliding,
)
from inferd.plugins.ethosu.payload import Accelerator, Payload
from inferd.plugins.ethosu.stream import decode
from inferd.plugins.ethosu.weights import Order, decode_scales, decode_weights
from inferd.sdk import InvalidInput

#: The most elements that one operation may cover. It needs some 30 bytes for each.
MAX_ELEMENTS = 1 << 27

_Step = Callable[[], tuple[Sequence[Array], Array]]


class Emulator:
    """One job. Regions are used in place, and one that is read-only here is so for the NPU."""

    def __init__(self, payload: Payload, regions: Mapping[int, Buffer]) -> None:
        self.operations = decode(payload)
        self._accelerator = payload.accelerator
        self.memory = Memory(regions, payload.accelerator.shram_size)
        # Weights pass through buffers that are reused, so it is their content that is cached.
        convolutions = sum(isinstance(op, Convolution) for op in self.operations)
        self.weights = lru_cache(convolutions)(_weights)
        self._steps: list[tuple[Operation, _Step]] = []
        for op in self.operations:
            with _blaming(op):
                if isinstance(op, Dma):
                    self._steps.append((op, self._copy(op)))
                elif isinstance(op, Computation):
                    self._steps.append((op, self._compute(op)))

    def run(self) -> None:
        for _ in self.steps():
            pass

    def steps(self) -> Iterator[tuple[Operation, Sequence[Array], Array]]:
        """Run, and yield each operation that moves data, with copies of its inputs and output.

        Those of a DMA are bytes. All others are indexed by row, column and channel.
        """
        for op, step in self._steps:
            with _blaming(op):
                inputs, output = step()
            yield op, inputs, output

    def _copy(self, op: Dma) -> _Step:
        if op.count != (1, 1):
            raise InvalidInput("the emulator does not implement a DMA in two or three dimensions")
        source, destination = self.memory.range(op.source), self.memory.range(op.destination, True)

        def step() -> tuple[Sequence[Array], Array]:
            destination[...] = data = source.copy()
            return [data], data

        return step

    def _compute(self, op: Computation) -> _Step:
        if feature := _unimplemented(op):
            raise InvalidInput(f"the emulator does not implement {feature}")
        _check_size(op.ofm.shape)
        sources = [Mapped(self.memory, op.ifm)]
        if isinstance(op, Elementwise) and isinstance(op.ifm2, FeatureMap):
            sources.append(Mapped(self.memory, op.ifm2))
        ofm, table = Mapped(self.memory, op.ofm, write=True), self._table(op)
        compute = self._slide(op) if isinstance(op, Sliding) else None

        def step() -> tuple[Sequence[Array], Array]:
            inputs = [source.read() for source in sources]
            if compute is None:
                assert isinstance(op, Elementwise)
                wide = arithmetic.elementwise(op, *inputs)
            else:
                wide = compute(*inputs)
            output = arithmetic.finish(op, wide, table)
            ofm.write(output)
            return inputs, output

        return step

    def _slide(self, op: Sliding) -> Callable[[Array], Array]:
        """A convolution or pooling, up to and including the output scale."""
        _check_size((*op.window.span(op.ofm.shape), op.ifm.shape[2]))
        scale, rounding = op.output.scale, op.output.rounding
        records = [self.memory.range(each) for each in scale] if isinstance(scale, tuple) else []
        streams = []
        if isinstance(op, Convolution):
            streams = [self.memory.range(each) for each in op.weights]
            orders = _orders(op, self._accelerator)

        def compute(ifm: Array) -> Array:
            if isinstance(op, Convolution):
                weights = self.weights(tuple(each.tobytes() for each in streams), orders)
                total = arithmetic.convolve(op, ifm, *weights)
            else:
                total = arithmetic.pool(op, ifm)
            if scale is None:
                return total
            if isinstance(scale, Scale):
                return arithmetic.rescale(total, scale.multiplier, scale.shift, rounding)
            bias, multiplier, shift = _scales(records, op.ofm.shape[2])
            return arithmetic.rescale(total + bias, multiplier, shift, rounding)

        return compute

    def _table(self, op: Computation) -> Array | None:
        """Tables are in the last two kilobytes of SHRAM, where a DMA puts them."""
        if op.output.activation != "table":
            return None
        address = self._accelerator.shram_size - 2048 + 256 * op.output.table
        if op.output.clamp_type == "int16":
            return self.memory.view(SHRAM, address, "int16", (512, 2), (4, 2))
        size = np.dtype(op.ofm.dtype).itemsize
        return self.memory.view(SHRAM, address, op.ofm.dtype, (256,), (size,))


def _unimplemented(op: Computation) -> str | None:
    output = op.output
    if output.activation in ("tanh", "sigmoid") and op.ofm.dtype != "int16":
        return f"the built-in {output.activation} activation for {op.ofm.dtype}"
    if output.activation == "table" and (output.clamp_type, op.ofm.dtype) not in (
        ("int8", "int8"),
        ("uint8", "uint8"),
        ("int8", "int32"),
        ("int16", "int16"),
    ):
        return f"a table from {output.clamp_type} to {op.ofm.dtype}"
    if isinstance(op, Elementwise):
        if op.upscale != "none":
            return "upscaling in an elementwise operation"
        if isinstance(output.scale, tuple):
            return "scales by channel in an elementwise operation"
        if op.ifm.dtype == "int32" and op.operand_scales.count(None) == 1:
            return "scaling of a 32-bit operand"
    elif isinstance(op, Sliding):
        if op.accumulator == "float16" and op.name != "MAX_POOL":
            return "floating-point accumulators"
        if op.name == "REDUCE_SUM" and op.ofm.shape[2] != 1:
            return "a sum into more than one channel"
        if op.name != "REDUCE_SUM" and op.ifm.dtype == "int32":
            return "a 32-bit input to this operation"
    return None


def _check_size(shape: tuple[int, ...]) -> None:
    if not 0 < math.prod(shape) <= MAX_ELEMENTS:
        raise InvalidInput(
            f"it covers {math.prod(shape)} elements, and the emulator takes 1 to {MAX_ELEMENTS}"
        )


def _orders(op: Convolution, accelerator: Accelerator) -> tuple[Order, ...]:
    """Two cores take the output channels in turns, and so each has half of every block."""
    cores, (dy, dx) = len(op.weights), op.window.dilation
    inputs = 1 if op.traversal == "depthwise" else op.ifm.shape[2]
    if op.block[2] < cores:
        raise InvalidInput(f"a block of depth {op.block[2]} cannot be shared by {cores} cores")
    return tuple(
        Order(
            (*op.window.size, inputs, len(range(core, op.ofm.shape[2], cores))),
            op.traversal,
            (op.subkernel // dy, op.subkernel // dx),
            block_depth=len(range(core, op.block[2], cores)),
            lanes=4 if accelerator.macs == 32 else 8,
            wide_input=np.dtype(op.ifm.dtype).itemsize == 2,
        )
        for core in range(cores)
    )


def _weights(
    streams: tuple[bytes, ...], orders: tuple[Order, ...]
) -> tuple[NDArray[np.float32], int]:
    """The arguments of `convolve`."""
    parts = [decode_weights(*each) for each in zip(streams, orders, strict=True)]
    weights = _interleaved(parts)
    return weights.astype(np.float32), int(np.abs(weights).sum(axis=(0, 1, 2)).max())


def _scales(records: Sequence[Array], channels: int) -> Array:
    return _interleaved(
        [
            decode_scales(each.tobytes(), len(range(core, channels, len(records))))
            for core, each in enumerate(records)
        ]
    )


def _interleaved(parts: Sequence[Array]) -> Array:
    """Merge the cores' output channels, which are on the last axis."""
    channels = sum(part.shape[-1] for part in parts)
    whole = np.empty((*parts[0].shape[:-1], channels), parts[0].dtype)
    for core, part in enumerate(parts):
        whole[..., core :: len(parts)] = part
    return whole


@contextmanager
def _blaming(op: Operation) -> Iterator[None]:
    try:
        yield
    except InvalidInput as error:
        raise InvalidInput(f"{op.name} at {op.offset:#x}: {error}") from None
