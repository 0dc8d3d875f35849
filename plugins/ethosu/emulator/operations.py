"""What a command stream asks for, with every register resolved. `str` makes each one readable.

IFM and OFM are Arm's words for the input and output feature maps of an operation.
"""

from collections.abc import Iterator
from dataclasses import dataclass

#: In place of a region's number: the NPU's internal memory, which ends with the lookup tables.
SHRAM = -1
TABLE_BYTES = 2048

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
class Values:
    """What an operation reads or writes. The subclass says where they are."""

    shape: Shape
    dtype: str
    zero_point: int


@dataclass(frozen=True)
class FeatureMap(Values):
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
class Chained(Values):
    """A U85 can hand a result to the elementwise operations that follow, without storing it."""

    buffer: int

    def __str__(self) -> str:
        form = f"{_by(self.shape)} {self.dtype}"
        return f"{form} in chaining buffer {self.buffer}, zero point {self.zero_point}"


@dataclass(frozen=True)
class Accumulators(Values):
    """A U85 can leave its sums unscaled, for the next operation to continue."""

    def __str__(self) -> str:
        return f"{_by(self.shape)} in the accumulators"


@dataclass(frozen=True)
class Scalar(Values):
    value: int

    def __str__(self) -> str:
        return f"the {self.dtype} scalar {self.value}, zero point {self.zero_point}"


@dataclass(frozen=True)
class Scale:
    multiplier: int
    shift: int

    def __str__(self) -> str:
        return f"{self.multiplier} >> {self.shift}"


@dataclass(frozen=True)
class Rounding:
    """How a right shift rounds.

    "natural" takes halves up, and "symmetric" away from zero. "truncate" goes towards zero, and
    "floor" down. "double" is TFLite's: naturally after the `first` bits, and symmetrically after
    the rest. "double natural" takes halves up both times.
    """

    mode: str
    first: int = 31

    def __str__(self) -> str:
        early = self.mode.startswith("double") and self.first != 31
        return f"{self.mode} rounding" + (f" after {self.first} bits" if early else "")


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


#: The window that takes each element by itself.
POINT = Window((1, 1), (1, 1), (1, 1), ((0, 0), (0, 0)), "none")


@dataclass(frozen=True)
class Output:
    """How a result becomes the OFM: scale, add the zero point, clamp, apply the activation."""

    scale: Scale | tuple[Range, ...] | None  # one for all, or each core's records by channel
    rounding: Rounding
    clamp_type: str  # the OFM's type, or that of a table's index
    clamp: Pair | None  # without one, the bits that do not fit are dropped
    activation: str  # "none", "tanh", "sigmoid" or "table"
    table: int | None  # which 256-byte slot the activation's table starts at
    axes: Shape = (0, 1, 2)  # of the result, in the order of the OFM
    flipped: int | None = None  # an axis that is stored backwards

    @property
    def curved(self) -> bool:
        return self.activation in ("tanh", "sigmoid")

    def __str__(self) -> str:
        parts = [f"scale {self.scale}"] if isinstance(self.scale, Scale) else []
        parts.append(str(self.rounding))
        if self.clamp and self.clamp[1] < 1 << 16:
            parts.append(f"clamp {self.clamp[0]} to {self.clamp[1]}")
        if self.curved:
            parts.append(self.activation)
        if self.table is not None:
            parts.append(f"table {self.table}")
        if self.axes != (0, 1, 2):
            parts.append("transposed to " + "".join("HWC"[axis] for axis in self.axes))
        if self.flipped is not None:
            parts.append(f"reversed in {'HWC'[self.flipped]}")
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
class Branch(Operation):
    target: int
    conditional: bool

    def details(self) -> Iterator[tuple[str, object]]:
        yield "to", f"{self.target:#08x}{', if the last result is true' * self.conditional}"


@dataclass(frozen=True)
class Index:
    """32-bit row numbers, by which a DMA gathers its source or scatters its destination."""

    first: Range  # those of the first plane
    plane_stride: int
    most: int
    scatters: bool

    def __str__(self) -> str:
        return f"{self.first}, to {'scatter' if self.scatters else 'gather'} rows 0 to {self.most}"


@dataclass(frozen=True)
class Dma(Operation):
    """Copies planes of rows. The ranges are those of the first row."""

    source: Range
    destination: Range
    count: Pair  # planes, and rows in each
    source_strides: Pair
    destination_strides: Pair
    index: Index | None = None

    def details(self) -> Iterator[tuple[str, object]]:
        yield "from", self.source
        yield "to", self.destination
        if self.count != (1, 1):
            strides = f"{self.source_strides} to {self.destination_strides}"
            yield "rows", f"{_by(self.count)}, strides {strides}"
        if self.index:
            yield "index", self.index


@dataclass(frozen=True)
class Computation(Operation):
    """An operation that writes a feature map."""

    ifm: Values
    ofm: Values
    output: Output
    block: Shape  # the part of the OFM that the NPU computes at a time

    @property
    def shape(self) -> Shape:
        """Of the result, before it is transposed into the OFM."""
        height, width, depth = (self.ofm.shape[self.output.axes.index(axis)] for axis in range(3))
        return height, width, depth

    @property
    def inputs(self) -> dict[str, Values]:
        return {"ifm": self.ifm}

    def details(self) -> Iterator[tuple[str, object]]:
        yield "ifm", self.ifm
        yield from self.operands()
        if isinstance(self.output.scale, tuple):
            yield from (("scales", each) for each in self.output.scale)
        yield "output", self.output
        yield "ofm", self.ofm
        yield "block", _by(self.block)

    def operands(self) -> Iterator[tuple[str, object]]:
        raise NotImplementedError


@dataclass(frozen=True)
class Sliding(Computation):
    """An operation that moves a kernel over the IFM."""

    window: Window
    accumulator: str  # "int32", "int40", "int48" or "float16"
    start: Values | None  # what the accumulators begin with

    @property
    def inputs(self) -> dict[str, Values]:
        return super().inputs | ({"start": self.start} if self.start else {})

    def operands(self) -> Iterator[tuple[str, object]]:
        yield "kernel", self.window
        if self.start:
            yield "start", self.start


@dataclass(frozen=True)
class Pooling(Sliding):
    """MAX_POOL, MIN_POOL, ARGMAX_X or ARGMAX_Y, or a sum. REDUCE_SUM adds the channels too."""

    divides: bool  # by the number of elements that are not padding


@dataclass(frozen=True)
class MatrixProduct(Sliding):
    """A CONV whose weights are a feature map, indexed by row, output channel and input channel."""

    ifm2: Values

    @property
    def inputs(self) -> dict[str, Values]:
        return super().inputs | {"ifm2": self.ifm2}

    def operands(self) -> Iterator[tuple[str, object]]:
        yield from super().operands()
        yield "weights", self.ifm2


@dataclass(frozen=True)
class Convolution(Sliding):
    """CONV or DEPTHWISE."""

    weights: tuple[Range, ...]  # for each core, or each weight decoder of a U85
    traversal: str  # "depth-first", "part-kernel" or "depthwise"
    subkernel: int  # a kernel is split into squares of this side
    lanes: int  # output channels that the NPU computes at once
    fast: bool = False  # the weights have a fixed width
    sparse: bool = False  # of every four input channels, two have the weight zero

    def operands(self) -> Iterator[tuple[str, object]]:
        yield from super().operands()
        form = self.traversal + ", fast" * self.fast + ", sparse" * self.sparse
        yield from (("weights", f"{each}, {form}") for each in self.weights)


@dataclass(frozen=True)
class Elementwise(Computation):
    """A function of the operands A and B, or of A alone."""

    ifm2: Values | None
    reversed: bool  # IFM2 is A
    upscale: str

    #: For A and B. LRELU takes the first for positive values and the second for negative ones.
    operand_scales: tuple[tuple[Scale, Rounding] | None, ...]

    @property
    def inputs(self) -> dict[str, Values]:
        return super().inputs | ({"ifm2": self.ifm2} if self.ifm2 else {})

    def operands(self) -> Iterator[tuple[str, object]]:
        if self.ifm2 is not None:
            yield "ifm2", f"{self.ifm2}{', as operand A' if self.reversed else ''}"
        for operand, scale in zip("AB", self.operand_scales, strict=True):
            if scale is not None:
                yield f"scale {operand}", ", ".join(map(str, scale))


@dataclass(frozen=True)
class Sampling:
    """Place i of an axis of the OFM lies at (i * step + offset) / parts in the IFM."""

    step: int
    offset: int
    parts: int

    def __str__(self) -> str:
        return f"from {self.offset}/{self.parts} in steps of {self.step}/{self.parts}"


@dataclass(frozen=True)
class Resize(Computation):
    """RESIZE_BILINEAR, RESIZE_NEAREST or RESIZE_REPLICATE."""

    rows: Sampling
    columns: Sampling

    def operands(self) -> Iterator[tuple[str, object]]:
        yield "rows", self.rows
        yield "columns", self.columns
