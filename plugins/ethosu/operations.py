"""What a command stream asks for, with every register resolved. `str` makes each one readable.

IFM and OFM are Arm's words for the input and output feature maps of an operation.
"""

from collections.abc import Iterator
from dataclasses import dataclass

#: In place of a region's number: the NPU's internal memory, which holds the lookup tables.
SHRAM = -1

Pair = tuple[int, int]  # y, x
Shape = tuple[int, int, int]  # height, width, depth


def region_name(region: int) -> str:
    return "SHRAM" if region == SHRAM else f"region {region}"


def _by(sizes: tuple[int, ...]) -> str:
    return "x".join(map(str, sizes))


@dataclass(frozen=True)
class Range:
    region: int
    address: int
    length: int

    def __str__(self) -> str:
        return f"{self.length} bytes in {region_name(self.region)} at {self.address:#x}"


@dataclass(frozen=True)
class Tile:
    """A rectangle of a feature map that has an address of its own."""

    address: int
    rows: range
    columns: range


@dataclass(frozen=True)
class FeatureMap:
    shape: Shape
    dtype: str
    zero_point: int
    region: int
    layout: str  # "NHWC", or "NHCWB16": each row in bricks of 16 channels
    strides: Shape  # bytes to the next row, column and brick
    tiles: tuple[Tile, ...]

    def __str__(self) -> str:
        places = [f"{tile.address:#x}" for tile in self.tiles]
        if len(places) > 1:
            sizes = [_by((len(tile.rows), len(tile.columns))) for tile in self.tiles]
            places = [f"{place} ({size})" for place, size in zip(places, sizes, strict=True)]
        return (
            f"{_by(self.shape)} {self.dtype} {self.layout} in {region_name(self.region)} at "
            f"{', '.join(places)}, strides {self.strides}, zero point {self.zero_point}"
        )


@dataclass(frozen=True)
class Scalar:
    value: int
    dtype: str
    zero_point: int

    def __str__(self) -> str:
        return f"the {self.dtype} scalar {self.value}, zero point {self.zero_point}"


@dataclass(frozen=True)
class Scale:
    multiplier: int
    shift: int

    def __str__(self) -> str:
        return f"{self.multiplier} >> {self.shift}"


@dataclass(frozen=True)
class Window:
    """How a kernel moves over the IFM, once that is upscaled and padded."""

    size: Pair
    stride: Pair
    dilation: Pair
    padding: tuple[Pair, Pair]  # before and after, for rows and for columns
    upscale: str  # "none", or by two: "nearest" or "zeros"

    def span(self, ofm: Shape) -> Pair:
        """The rows and columns that it covers, padding included."""
        height, width = (
            (ofm[axis] - 1) * self.stride[axis] + (self.size[axis] - 1) * self.dilation[axis] + 1
            for axis in (0, 1)
        )
        return height, width

    @property
    def padded(self) -> bool:
        return self.padding != ((0, 0), (0, 0))

    def __str__(self) -> str:
        (top, bottom), (left, right) = self.padding
        parts = [_by(self.size), f"stride {_by(self.stride)}"]
        if self.dilation != (1, 1):
            parts.append(f"dilation {_by(self.dilation)}")
        if self.padded:
            parts.append(f"padding top {top} left {left} bottom {bottom} right {right}")
        if self.upscale != "none":
            parts.append(f"upscale {self.upscale}")
        return ", ".join(parts)


@dataclass(frozen=True)
class Output:
    """How a result becomes the OFM: scale, add the zero point, clamp, apply the activation."""

    scale: Scale | tuple[Range, ...] | None  # one for all, or each core's records by channel
    rounding: str  # "double", "truncate" or "natural"
    clamp_type: str  # the OFM's type, or a narrower one. Nothing clamps "int32".
    clamp: Pair
    activation: str  # "none", "tanh", "sigmoid" or "table"
    table: int  # which 256-byte slot the table starts at

    def __str__(self) -> str:
        parts = [f"scale {self.scale}"] if isinstance(self.scale, Scale) else []
        parts.append(f"{self.rounding} rounding")
        if self.clamp_type != "int32":
            parts.append(f"clamp {self.clamp[0]} to {self.clamp[1]}")
        if self.activation != "none":
            parts.append(f"table {self.table}" if self.activation == "table" else self.activation)
        return ", ".join(parts)


@dataclass(frozen=True)
class Operation:
    """Waits and stops are of this class itself."""

    offset: int  # of the command that starts it, in bytes, as in Vela's debug database
    name: str

    def details(self) -> Iterator[tuple[str, object]]:
        return iter(())

    def __str__(self) -> str:
        lines = [f"{'':10}{label:<8}{value}" for label, value in self.details()]
        return "\n".join([f"{self.offset:#08x}  {self.name}", *lines])


@dataclass(frozen=True)
class Dma(Operation):
    """Copies planes of rows. The ranges are those of the first row."""

    source: Range
    destination: Range
    count: Pair  # planes, and rows in each
    source_strides: Pair
    destination_strides: Pair

    def details(self) -> Iterator[tuple[str, object]]:
        yield "from", self.source
        yield "to", self.destination
        if self.count != (1, 1):
            strides = f"{self.source_strides} to {self.destination_strides}"
            yield "rows", f"{_by(self.count)}, strides {strides}"


@dataclass(frozen=True)
class Computation(Operation):
    """An operation that writes a feature map."""

    ifm: FeatureMap
    ofm: FeatureMap
    output: Output
    block: Shape  # the part of the OFM that the NPU computes at a time

    def details(self) -> Iterator[tuple[str, object]]:
        yield "ifm", self.ifm
        yield from self.operands()
        if isinstance(self.output.scale, tuple):
            yield from (("scales", each) for each in self.output.scale)
        yield "output", self.output
        yield "ofm", self.ofm
        yield "block", _by(self.block)

    def operands(self) -> Iterator[tuple[str, object]]:
        return iter(())


@dataclass(frozen=True)
class Sliding(Computation):
    """The poolings are of this class itself: MAX_POOL, AVERAGE_POOL and REDUCE_SUM."""

    window: Window
    accumulator: str  # "int32", "int40" or "float16"

    def operands(self) -> Iterator[tuple[str, object]]:
        yield "kernel", self.window


@dataclass(frozen=True)
class Convolution(Sliding):
    """CONV or DEPTHWISE."""

    weights: tuple[Range, ...]  # for each core
    traversal: str  # "depth-first", "part-kernel" or "depthwise"
    subkernel: int  # a kernel is split into squares of this side

    def operands(self) -> Iterator[tuple[str, object]]:
        yield from super().operands()
        yield from (("weights", f"{each}, {self.traversal}") for each in self.weights)


@dataclass(frozen=True)
class Elementwise(Computation):
    """MUL, ADD, SUB, MIN, MAX, SHR or SHL of operands A and B; or LRELU, ABS or CLZ of A."""

    ifm2: FeatureMap | Scalar | None
    reversed: bool  # IFM2 is A
    upscale: str

    #: For ADD and SUB: multipliers for A and B, or a fraction for one of them and None.
    operand_scales: tuple[Scale | None, Scale | None]
    operand_rounding: str

    def operands(self) -> Iterator[tuple[str, object]]:
        if self.ifm2 is not None:
            yield "ifm2", f"{self.ifm2}{', as operand A' if self.reversed else ''}"
        for operand, scale in zip("AB", self.operand_scales, strict=True):
            if scale is not None:
                yield f"scale {operand}", scale
