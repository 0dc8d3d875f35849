"""Runs Ethos-U command streams in numpy, to the bit.

Operations run one after the other, and each reads all of its input before it writes. So waits,
block dependencies and the layout of the NPU's buffers have no effect, and nothing can be learned
about timing or hazards. The stream is decoded, and its addresses are checked, before the first run.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache

import numpy as np

from inferd.plugins.ethosu.emulator import (
    arithmetic,
    elementwise,
    sliding,
    tables,
    u55,
    u55_weights,
    u85,
    u85_weights,
)
from inferd.plugins.ethosu.emulator.arithmetic import Array, Function
from inferd.plugins.ethosu.emulator.memory import Buffer, Memory
from inferd.plugins.ethosu.emulator.operations import (
    SHRAM,
    TABLE_BYTES,
    Computation,
    Convolution,
    Dma,
    Elementwise,
    FeatureMap,
    MatrixProduct,
    Operation,
    Pooling,
    Resize,
    Scalar,
    Sliding,
)
from inferd.plugins.ethosu.emulator.payload import Payload
from inferd.plugins.ethosu.emulator.stream import decode
from inferd.plugins.ethosu.emulator.weights import Order
from inferd.sdk import InvalidInput

#: The most elements that one operation may cover. It needs some 30 bytes for each.
MAX_ELEMENTS = 1 << 27

_Read = Callable[[], Array]


class Emulator:
    """One job. Regions are used in place, and one that is read-only here is so for the NPU."""

    def __init__(self, payload: Payload, regions: Mapping[int, Buffer]) -> None:
        self.operations = decode(payload)
        self._macs, newer = payload.accelerator.macs, payload.accelerator.product == "u85"
        self._shram_size = payload.accelerator.shram_size or TABLE_BYTES
        self.memory = Memory(regions, self._shram_size)
        self._unimplemented = u85.unimplemented if newer else u55.unimplemented
        self._scales = u85_weights.scales if newer else u55_weights.scales
        unpack = u85_weights.weights if newer else u55_weights.weights
        # Weights pass through buffers that are reused, so it is their content that is cached.
        convolutions = sum(isinstance(op, Convolution) for op in self.operations)
        self.weights = lru_cache(convolutions)(lambda *key: sliding.Weights.of(unpack(*key)))
        self._plans: dict[object, Function] = {}
        self._steps: list[tuple[Operation, Sequence[_Read], Callable[[], Array]]] = []
        self._preparations: list[tuple[Operation, Callable[[], object]]] = []
        try:
            for op in self.operations:
                self._add(op)
        except InvalidInput as error:
            raise _blamed(op, error) from None

    def prepare(self) -> None:
        """Fetch and decode the weights. A run on made-up inputs could fail, as a gather does."""
        for op, preparation in self._preparations:
            try:
                preparation()
            except InvalidInput as error:
                raise _blamed(op, error) from None

    def run(self) -> None:
        try:
            for op, _, step in self._steps:  # noqa: B007
                step()
        except InvalidInput as error:
            raise _blamed(op, error) from None

    def steps(self) -> Iterator[tuple[Operation, Sequence[Array], Array]]:
        """Run, and yield each operation that moves data, with copies of its inputs and output.

        These are by row, column and channel. A DMA has only an output: the bytes that it moves.
        """
        for op, readers, step in self._steps:
            inputs = [read().copy() for read in readers]
            try:
                output = step().copy()
            except InvalidInput as error:
                raise _blamed(op, error) from None
            yield op, inputs, output

    def _add(self, op: Operation) -> None:
        if feature := self._unimplemented(op) or _unimplemented(op):
            raise InvalidInput(f"the emulator does not implement {feature}")
        if isinstance(op, Dma):
            if op.count != (1, 1):
                _check_size((*op.count, op.source.length))
            self._steps.append((op, (), copy := self.memory.copier(op)))
            if op.index is None:
                self._preparations.append((op, copy))
        elif isinstance(op, Computation):
            _check_size(op.shape)
            seen = op.window.span(op.shape) if isinstance(op, Sliding) else op.ifm.shape[:2]
            _check_size((*seen, op.ifm.shape[2]))
            readers = [self.memory.reader(each) for each in op.inputs.values()]
            self._steps.append((op, readers, self._step(op, readers)))

    def _step(self, op: Computation, readers: Sequence[_Read]) -> Callable[[], Array]:
        write, table, output = self.memory.writer(op.ofm), self._table(op), op.output
        compute: Function | None
        if isinstance(op, Convolution) or isinstance(output.scale, tuple):
            compute = self._deferred(op, table)
        elif not (compute := self._plans.get(form := _form(op))):
            compute = self._plans[form] = self._plan(op, [], [], table)
        looks_up, shape = output.activation == "table", op.shape
        moved = output.axes != (0, 1, 2) or output.flipped is not None

        def step() -> Array:
            values = compute(*[read() for read in readers])
            if looks_up and table is not None:
                values = tables.look_up(values, table, op.ofm.dtype)
            if values.shape != shape:  # every operand was broadcast along some axis
                values = np.broadcast_to(values, shape).copy()
            if moved:
                values = values if output.flipped is None else np.flip(values, output.flipped)
                values = values.transpose(output.axes).copy()
            write(values)
            return values

        return step

    def _deferred(self, op: Computation, table: Array | None) -> Function:
        """Weights and scales may arrive by DMA, so the plan is made when they are first there."""
        scale = op.output.scale
        records = [self.memory.range(each) for each in scale] if isinstance(scale, tuple) else []
        streams = (
            [self.memory.range(each) for each in op.weights] if isinstance(op, Convolution) else []
        )
        changing = [each for each in records + streams if each.flags.writeable]
        planned: tuple[list[bytes], Function] | None = None

        def current() -> Function:
            nonlocal planned
            content = [each.tobytes() for each in changing]
            if planned is None or planned[0] != content:
                planned = content, self._plan(op, streams, records, table)
            return planned[1]

        self._preparations.append((op, current))
        return lambda *inputs: current()(*inputs)

    def _plan(
        self, op: Computation, streams: list[Array], records: list[Array], table: Array | None
    ) -> Function:
        """From the stored inputs to the clamp's type."""
        if isinstance(op, Elementwise):
            return elementwise.plan(op, table)
        if isinstance(op, Pooling) and not records and (direct := sliding.pointwise(op, table)):
            return direct
        if isinstance(op, Convolution):
            data = tuple(each.tobytes() for each in streams)
            sums = sliding.convolution(op, self.weights(data, Order.of(op, self._macs)))
        elif isinstance(op, MatrixProduct):
            sums = sliding.matrix_product(op)
        elif isinstance(op, Pooling):
            sums = sliding.pooling(op)
        else:
            assert isinstance(op, Resize)
            sums = sliding.resize(op)
        scales = None
        if isinstance(op, Sliding):
            sums = sliding.accumulated(op, sums)
            scales = self._scales([each.tobytes() for each in records], op) if records else None
        narrow = arithmetic.narrower(op, scales, sums.bound, table, sums.offset)
        return lambda *inputs: narrow(sums.compute(*inputs))

    def _table(self, op: Computation) -> Array | None:
        """A view of it in SHRAM, where a DMA puts it."""
        if op.output.table is None:
            return None
        address = self._shram_size - TABLE_BYTES + 256 * op.output.table
        if op.output.clamp_type == "int16":
            return self.memory.view(SHRAM, address, "int16", (512, 2), (4, 2))
        size = np.dtype(op.ofm.dtype).itemsize
        return self.memory.view(SHRAM, address, op.ofm.dtype, (256,), (size,))


def _unimplemented(op: Operation) -> str | None:
    """On any product."""
    if isinstance(op, Elementwise) and op.upscale != "none":
        return "upscaling in an elementwise operation"
    if isinstance(op, Elementwise | Resize) and isinstance(op.output.scale, tuple):
        return "scales by channel in this operation"
    if isinstance(op, Sliding | Resize) and any(
        isinstance(each, Scalar) for each in op.inputs.values()
    ):
        return "a scalar input to this operation"
    if isinstance(op, Pooling) and op.name == "REDUCE_SUM" and op.shape[2] != 1:
        return "a sum into more than one channel"
    return None


def _form(op: Computation) -> object:
    """All of an operation but its places. Vela may cut a layer into thousands that are alike."""
    return tuple(
        (each.shape, each.dtype, each.zero_point) if isinstance(each, FeatureMap) else each
        for name, each in vars(op).items()
        if name != "offset"
    )


def _check_size(shape: tuple[int, ...]) -> None:
    if not 0 < math.prod(shape) <= MAX_ELEMENTS:
        raise InvalidInput(
            f"it covers {math.prod(shape)} elements, and the emulator takes 1 to {MAX_ELEMENTS}"
        )


def _blamed(op: Operation, error: InvalidInput) -> InvalidInput:
    return InvalidInput(f"{op.name} at {op.offset:#x}: {error}")
