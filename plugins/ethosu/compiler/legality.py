"""What an operation must satisfy before Vela sees it.

Vela masks each value to its register's width, and leaves a register alone when a field is missing.
So most mistakes would give a stream that runs and computes something else. Every error here starts
with the name of the field.
"""

import math
from collections.abc import Iterator
from typing import SupportsFloat, TypeVar

from inferd.plugins.ethosu.compiler.footprint import Box, boxes_of, strides_of
from inferd.sdk import InvalidInput
from inferd.sdk.npu import (
    INTERNAL_REGION,
    ByteAlignmentError,
    ByteSizeError,
    NpuAccelerator,
    NpuActivationOp,
    NpuAddressRange,
    NpuBlockOperation,
    NpuConv2DOperation,
    NpuConvDepthWiseOperation,
    NpuDataType,
    NpuDmaOperation,
    NpuElementWiseOp,
    NpuElementWiseOperation,
    NpuFeatureMap,
    NpuKernel,
    NpuLayout,
    NpuPoolingOp,
    NpuPoolingOperation,
    NpuResamplingMode,
)

T = TypeVar("T")

CONVOLUTIONS = (NpuConv2DOperation, NpuConvDepthWiseOperation)
MAX_SIZE = 2**16  # of a dimension, whose register holds the size minus 1
BIAS_BYTES = 10

_UNARY = (NpuElementWiseOp.ABS, NpuElementWiseOp.LRELU, NpuElementWiseOp.CLZ)
_CURVES = (NpuActivationOp.TANH, NpuActivationOp.SIGMOID)


def within(field: str, value: int, low: int, high: int) -> None:
    if not low <= value <= high:
        raise InvalidInput(f"{field} is {value}, and must be from {low} to {high}")


def check_dma(op: NpuDmaOperation, accelerator: NpuAccelerator) -> None:
    ends = {"src": op.src, "dest": op.dest}
    strict = [
        n for n, end in ends.items() if end.region == INTERNAL_REGION or not accelerator.is_u65
    ]
    for name in strict:
        _aligned(f"{name}.address", ends[name].address, 16)
    _multiple("src.length", op.src.length, 16 if "dest" in strict else 1)
    if op.dest.length < op.src.length:
        raise ByteSizeError(f"dest.length is {op.dest.length}, and {op.src.length} bytes go there")
    for name, end in ends.items():
        _addressable(name, Box.of(end), accelerator, internal=True)
    if Box.of(op.src).overlaps(Box.of(op.dest)):
        raise InvalidInput("dest overlaps src")
    within("channel", op.channel, 0, 15)
    within("mode", op.mode, 0, 1)


def check_shapes(op: NpuBlockOperation) -> None:
    """The part of `check_block` that the search for block configs depends on."""
    for name, fm in _maps(op):
        for axis, size in fm.shape._asdict().items():
            within(f"{name}.shape.{axis}", size, 1, MAX_SIZE)
    if op.kernel is not None or not isinstance(op, NpuElementWiseOperation):
        _check_kernel(op, _given("kernel", op.kernel))


def check_block(op: NpuBlockOperation, accelerator: NpuAccelerator) -> None:
    ifm, ofm = _given("ifm", op.ifm), _given("ofm", op.ofm)
    check_shapes(op)
    _check_bytes(op)
    for name, fm in _maps(op):
        _check_map(name, fm, accelerator)
    for name, each in (("ifm", ifm), ("ifm2", op.ifm2), ("ofm", ofm)):
        if each is not None and each.quantization is not None:
            scale, zero_point = each.quantization
            _positive(f"{name}.quantization.scale_f32", scale)
            low = -(2**15) if each.data_type.is_signed() else 0
            within(f"{name}.quantization.zero_point", zero_point, low, low + 2**16 - 1)
    _check_constants(op, ofm, accelerator)
    _check_activation(op, ofm)
    if op.padding is not None:
        for side, size in op.padding._asdict().items():
            within(f"padding.{side}", size, 0, 127 if side in ("top", "left") else 128)
    if isinstance(op, NpuElementWiseOperation):
        _check_elementwise(op, ifm, ofm)
    else:
        _check_window(op, ifm, ofm)
    if isinstance(op, NpuPoolingOperation):
        _check_pooling(op, ifm, ofm)
    _check_overlap(op, ofm)


def _given(field: str, value: T | None) -> T:
    if value is None:
        raise InvalidInput(f"{field} is not set, and this operation needs it")
    return value


def _aligned(field: str, address: int, alignment: int) -> None:
    if address % alignment:
        raise ByteAlignmentError(f"{field} is {address}, and must be aligned to {alignment} bytes")


def _multiple(field: str, length: int, unit: int) -> None:
    if length <= 0 or length % unit:
        rule = f"a positive multiple of {unit} bytes" if unit > 1 else "positive"
        raise ByteSizeError(f"{field} is {length}, and must be {rule}")


def _positive(field: str, value: SupportsFloat | None) -> None:
    if value is not None and not 2.0**-126 <= float(value) < 2.0**127:
        raise InvalidInput(f"{field} is {value}, and must be a positive, finite float32")


def _addressable(field: str, box: Box, accelerator: NpuAccelerator, internal: bool = False) -> None:
    if not (internal and box.region == INTERNAL_REGION):
        within(f"{field}.region", box.region, 0, 7)
    bits = _address_bits(accelerator)
    if box.address < 0 or box.end > 2**bits:
        span = f"bytes {box.address} to {box.end}"
        raise InvalidInput(f"{field} takes {span}, and addresses have {bits} bits and no sign")


def _address_bits(accelerator: NpuAccelerator) -> int:
    return 40 if accelerator.is_u65 else 32


def _maps(op: NpuBlockOperation) -> Iterator[tuple[str, NpuFeatureMap]]:
    """The feature maps that are in memory."""
    yield "ifm", _given("ifm", op.ifm)
    if op.ifm2 is not None and op.ifm2_scalar is None:
        yield "ifm2", op.ifm2
    yield "ofm", _given("ofm", op.ofm)


def _ranges(op: NpuBlockOperation) -> Iterator[tuple[str, NpuAddressRange]]:
    for name, ranges in (("weights", op.weights), ("biases", op.biases)):
        yield from ((f"{name}[{core}]", each) for core, each in enumerate(ranges))


def _scale(fm: NpuFeatureMap | None) -> float | None:
    scale = fm.quantization.scale_f32 if fm is not None and fm.quantization else None
    return None if scale is None else float(scale)


def _quantised(field: str, value: SupportsFloat, fm: NpuFeatureMap) -> int:
    steps = float(value) / (_scale(fm) or 1)
    if not abs(steps) < 2.0**127:
        raise InvalidInput(f"{field} is {value}, and must be finite once it is quantised")
    zero_point = fm.quantization.zero_point if fm.quantization else 0
    return zero_point + int(steps + math.copysign(0.5, steps))


def _register_range(kind: NpuDataType) -> tuple[int, int]:
    """The values of a type that fit a 16-bit register."""
    return (
        (-(2**15), 2**15 - 1) if kind is NpuDataType.INT32 else (kind.min_value(), kind.max_value())
    )


def _check_bytes(op: NpuBlockOperation) -> None:
    """Arm's rules for alignment and size."""
    for name, fm in _maps(op):
        bricks = fm.layout is NpuLayout.NHCWB16
        unit = 16 if bricks else fm.data_type.size_in_bytes()
        for tile, address in enumerate(fm.tiles.addresses):
            _aligned(f"{name}.tiles.addresses[{tile}]", address, unit)
        for axis in ("height", "depth" if bricks else "width"):
            _multiple(f"{name}.strides.{axis}", getattr(strides_of(fm), axis), unit)
    for core, each in enumerate(op.weights):
        _aligned(f"weights[{core}].address", each.address, 16)
    for name, each in _ranges(op):
        _multiple(f"{name}.length", each.length, 16)
    for core, each in enumerate(op.biases):
        _aligned(f"biases[{core}].address", each.address, 16)


def _check_map(name: str, fm: NpuFeatureMap, accelerator: NpuAccelerator) -> None:
    tiles, highest = fm.tiles, 2 ** _address_bits(accelerator) - 1
    within(f"the length of {name}.tiles.addresses", len(tiles.addresses), 4, 4)
    within(f"{name}.tiles.height_0", tiles.height_0, 1, MAX_SIZE)
    within(f"{name}.tiles.width_0", tiles.width_0, 1, MAX_SIZE)
    within(f"{name}.tiles.height_1", tiles.height_1, int(tiles.width_0 < fm.shape.width), MAX_SIZE)
    for tile, address in enumerate(tiles.addresses):
        within(f"{name}.tiles.addresses[{tile}]", address, 0, highest)
    for axis, stride in strides_of(fm)._asdict().items():
        if not 0 <= stride <= highest:
            raise ByteSizeError(f"{name}.strides.{axis} is {stride}, and must be 0 to {highest}")
    for box in boxes_of(fm):
        _addressable(name, box, accelerator)


def _check_kernel(op: NpuBlockOperation, kernel: NpuKernel) -> None:
    convolution = isinstance(op, CONVOLUTIONS)
    for axis in "xy":
        within(f"kernel.stride_{axis}", getattr(kernel, f"stride_{axis}"), 1, 3)
        within(f"kernel.dilation_{axis}", getattr(kernel, f"dilation_{axis}"), 1, 1 + convolution)
    within("kernel.height", kernel.height, 1, MAX_SIZE)
    within("kernel.width", kernel.width, 1, MAX_SIZE)
    (height, width), most = _reach(kernel), 64 if convolution else 256
    within("kernel.height, with dilation,", height, 1, most)
    within("kernel.height times kernel.width, with dilation,", height * width, 1, most**2)


def _reach(kernel: NpuKernel) -> tuple[int, int]:
    return (kernel.height - 1) * kernel.dilation_y + 1, (kernel.width - 1) * kernel.dilation_x + 1


def _check_constants(
    op: NpuBlockOperation, ofm: NpuFeatureMap, accelerator: NpuAccelerator
) -> None:
    """Cores take turns at the output channels, and each has its own weights and biases."""
    cores, depth = accelerator.cores, ofm.shape.depth
    wanted = min(cores, depth) if isinstance(op, CONVOLUTIONS) else 0
    for name, ranges in (("weights", op.weights), ("biases", op.biases)):
        if not wanted <= len(ranges) <= (cores if wanted else 0):
            why = f"one for each core of {accelerator} in use" if wanted else "it is no convolution"
            raise InvalidInput(f"{name} has {len(ranges)} ranges, and needs {wanted}: {why}")
        if len({each.region for each in ranges}) > 1:
            raise InvalidInput(f"{name} has ranges in two regions, and the cores share one")
    for name, each in _ranges(op):
        within(f"{name}.length", each.length, 1, 2**32 - 1)
        _addressable(name, Box.of(each), accelerator)
    for core, each in enumerate(op.biases):
        channels = len(range(core, depth, cores))
        if each.length < (needed := channels * BIAS_BYTES):
            have = f"biases[{core}].length is {each.length}"
            raise ByteSizeError(f"{have}, and {channels} output channels take {needed} bytes")


def _check_activation(op: NpuBlockOperation, ofm: NpuFeatureMap) -> None:
    if (activation := op.activation) is None:
        return
    within("activation.lookup_table_index", activation.lookup_table_index, 0, 7)
    low, high = _register_range(ofm.data_type)
    if activation.min is not None:
        low = max(low, _quantised("activation.min", activation.min, ofm))
    if activation.max is not None:
        high = min(high, _quantised("activation.max", activation.max, ofm))
    if low > high:
        raise InvalidInput(f"activation leaves no value of the output: {low} is above {high}")


def _check_window(op: NpuBlockOperation, ifm: NpuFeatureMap, ofm: NpuFeatureMap) -> None:
    """The NPU is not told the input's size. It reads what the output and the kernel imply."""
    kernel, (top, left, bottom, right) = _given("kernel", op.kernel), _given("padding", op.padding)
    if op.ifm2 is not None or op.ifm2_scalar is not None:
        raise InvalidInput("ifm2 and ifm2_scalar are for elementwise operations")
    factor = 1 if op.ifm_upscale is NpuResamplingMode.NONE else 2
    axes = (("height", kernel.stride_y, top + bottom), ("width", kernel.stride_x, left + right))
    for index, (axis, stride, padding) in enumerate(axes):
        read = (ofm.shape[index] - 1) * stride + _reach(kernel)[index] - padding
        if not 1 <= read <= ifm.shape[index] * factor:
            have = f"ifm.shape.{axis} is {ifm.shape[index]}"
            raise InvalidInput(f"{have}, and kernel, padding and ofm imply {-(-read // factor)}")
    summing = isinstance(op, NpuPoolingOperation) and op.sub_op_type is NpuPoolingOp.REDUCE_SUM
    if ifm.data_type is NpuDataType.INT32 and not summing:
        raise InvalidInput("ifm.data_type is INT32, which only REDUCE_SUM and elementwise can read")
    depth = 1 if summing else ifm.shape.depth
    if ofm.shape.depth != depth and not isinstance(op, NpuConv2DOperation):
        raise InvalidInput(f"ofm.shape.depth is {ofm.shape.depth}, and must be {depth}")


def _check_pooling(op: NpuPoolingOperation, ifm: NpuFeatureMap, ofm: NpuFeatureMap) -> None:
    kernel = _given("kernel", op.kernel)
    _positive("rescale", op.rescale)
    if op.sub_op_type is NpuPoolingOp.MAX:
        return
    if any(_given("padding", op.padding)):  # the NPU then divides by a count of its own
        within("kernel.height, with padding,", kernel.height, 1, 8)
        within("kernel.width, with padding,", kernel.width, 1, 8)
        return
    if op.activation is not None and op.activation.op_type in _CURVES:
        _given("ifm.quantization.scale_f32", _scale(ifm))
    elif op.fused_quantize or op.rescale is None:
        for name, fm in (("ifm", ifm), ("ofm", ofm)):
            _given(f"{name}.quantization", fm.quantization)
        scale, count = _scale(ifm), kernel.height * kernel.width
        # Vela gives the multiplier for 1/count all 32 bits, and then multiplies it by this ratio.
        ratio = scale / (_scale(ofm) or scale) if scale else 1
        most = (
            2**31 if op.fused_quantize or count == 1 else 2 * count / 2 ** (count - 1).bit_length()
        )
        if ratio >= most:
            have = f"ifm's scale_f32 is {ratio:g} times ofm's"
            raise InvalidInput(f"{have}, and from {most:g} on the multiplier overflows")


def _check_elementwise(op: NpuElementWiseOperation, ifm: NpuFeatureMap, ofm: NpuFeatureMap) -> None:
    if ofm.shape != ifm.shape and op.ifm_upscale is NpuResamplingMode.NONE:
        raise InvalidInput(f"ofm.shape is {tuple(ofm.shape)}, and ifm.shape is {tuple(ifm.shape)}")
    if op.rescale is not None:
        within("rescale[0]", op.rescale[0], 0, 2**32 - 1)
        within("rescale[1]", op.rescale[1], 0, 63)
    if op.sub_op_type in _UNARY:
        if op.ifm2 is not None or op.ifm2_scalar is not None:
            raise InvalidInput(f"ifm2 or ifm2_scalar is set, and {op.sub_op_type.name} is unary")
        if op.sub_op_type is not NpuElementWiseOp.CLZ:
            _multiplier("ofm's scale_f32", _given("ofm.quantization.scale_f32", _scale(ofm)))
        return
    ifm2 = _given("ifm2", op.ifm2)
    if op.ifm2_scalar is not None:
        scalar = _quantised("ifm2_scalar", op.ifm2_scalar, ifm2)
        within("ifm2_scalar, quantised,", scalar, *_register_range(ifm2.data_type))
    elif any(size not in (1, full) for size, full in zip(ifm2.shape, ifm.shape, strict=True)):
        shapes = f"{tuple(ifm2.shape)}, which does not broadcast to {tuple(ifm.shape)}"
        raise InvalidInput(f"ifm2.shape is {shapes}")
    a, b, out = _scale(ifm), _scale(ifm2), _scale(ofm)
    if a and b and out and op.rescale is None:
        gain = a * b if op.sub_op_type is NpuElementWiseOp.MUL else max(a, b)
        _multiplier("the inputs' scale_f32 over ofm's", gain / out)


def _multiplier(field: str, value: float) -> None:
    if value >= 2**31:  # Vela would put 0 in its place
        raise InvalidInput(f"{field} is {value:g}, which overflows the 31-bit multiplier")


def _check_overlap(op: NpuBlockOperation, ofm: NpuFeatureMap) -> None:
    """Only an elementwise operation may work in place, each output over its own input."""
    written = boxes_of(ofm)
    read = {name: boxes_of(fm) for name, fm in _maps(op) if name != "ofm"}
    read |= {name: [Box.of(each)] for name, each in _ranges(op)}
    for name, boxes in read.items():
        if isinstance(op, NpuElementWiseOperation) and boxes == written:
            continue
        if any(box.overlaps(other) for box in boxes for other in written):
            raise InvalidInput(f"ofm overlaps {name}, which it would overwrite before it is read")
