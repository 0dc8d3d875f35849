"""NPU operations as plain data, under the names of Vela's external API.

Set the fields by keyword or by assignment. Nothing is checked until the worker gets them.
"""

from dataclasses import dataclass
from enum import StrEnum, auto
from typing import NamedTuple, SupportsFloat

from msgspec import Struct, field

from inferd.ipc.errors import InvalidInput

#: The region of the NPU's own memory (SHRAM), which holds lookup tables. Only DMA can name it.
INTERNAL_REGION = 0x103


class ByteAlignmentError(InvalidInput):
    """An address is not aligned as the NPU needs it."""


class ByteSizeError(InvalidInput):
    """A length or a stride is not one that the NPU can take."""


class NpuAccelerator(StrEnum):
    Ethos_U55_32 = "ethos-u55-32"
    Ethos_U55_64 = "ethos-u55-64"
    Ethos_U55_128 = "ethos-u55-128"
    Ethos_U55_256 = "ethos-u55-256"
    Ethos_U65_256 = "ethos-u65-256"
    Ethos_U65_512 = "ethos-u65-512"

    @property
    def is_u65(self) -> bool:
        return "u65" in self

    @property
    def cores(self) -> int:
        return 2 if self is NpuAccelerator.Ethos_U65_512 else 1


class NpuElementWiseOp(StrEnum):
    ADD = auto()
    SUB = auto()
    MUL = auto()
    ABS = auto()
    MIN = auto()
    MAX = auto()
    LRELU = auto()
    CLZ = auto()
    SHR = auto()
    SHL = auto()


class NpuPoolingOp(StrEnum):
    MAX = auto()
    AVERAGE = auto()
    REDUCE_SUM = auto()


class NpuActivationOp(StrEnum):
    NONE_OR_RELU = auto()
    TANH = auto()
    SIGMOID = auto()
    TABLE_LOOKUP = auto()


class NpuRoundingMode(StrEnum):
    TFL = auto()
    TRUNCATE = auto()
    NATURAL = auto()


class NpuLayout(StrEnum):
    NHWC = auto()
    NHCWB16 = auto()


class NpuResamplingMode(StrEnum):
    NONE = auto()
    NEAREST = auto()
    TRANSPOSE = auto()


class NpuBlockTraversal(StrEnum):
    DEPTH_FIRST = auto()
    PART_KERNEL_FIRST = auto()


class NpuAccumulatorType(StrEnum):
    Default = auto()
    Int32 = auto()
    Int40 = auto()


class NpuDataType(StrEnum):
    """The values are numpy's names for the types."""

    UINT8 = auto()
    INT8 = auto()
    UINT16 = auto()
    INT16 = auto()
    INT32 = auto()

    def is_signed(self) -> bool:
        return self.startswith("int")

    def size_in_bits(self) -> int:
        return int(self.partition("int")[2])

    def size_in_bytes(self) -> int:
        return self.size_in_bits() // 8

    def min_value(self) -> int:
        return -(1 << self.size_in_bits() - 1) if self.is_signed() else 0

    def max_value(self) -> int:
        return self.min_value() + (1 << self.size_in_bits()) - 1


class NpuAddressRange(NamedTuple):
    region: int
    address: int
    length: int


class NpuTileBox(NamedTuple):
    """Columns from `width_0` on are in tiles 1 and 3. Tiles 0 and 1 are the upper ones."""

    height_0: int
    height_1: int
    width_0: int
    #: Four addresses, with 0 for a tile that is not used.
    addresses: list[int]


class NpuShape3D(NamedTuple):
    height: int
    width: int
    depth: int


class NpuQuantization(NamedTuple):
    #: A numpy float keeps its precision, as it would in Vela.
    scale_f32: SupportsFloat | None
    zero_point: int


class NpuPadding(NamedTuple):
    top: int
    left: int
    bottom: int
    right: int


@dataclass(init=False, slots=True)
class NpuKernel:
    width: int
    height: int
    stride_x: int
    stride_y: int
    dilation_x: int
    dilation_y: int

    def __init__(
        self,
        w: int,
        h: int,
        stride_x: int = 1,
        stride_y: int = 1,
        dilation_x: int = 1,
        dilation_y: int = 1,
    ) -> None:
        self.width, self.height = w, h
        self.stride_x, self.stride_y = stride_x, stride_y
        self.dilation_x, self.dilation_y = dilation_x, dilation_y


class NpuActivation(Struct):
    """`min` and `max` are real values, which the output's quantization turns into limits."""

    op_type: NpuActivationOp
    min: SupportsFloat | None = None
    max: SupportsFloat | None = None
    lookup_table_index: int = 0


class NpuFeatureMap(Struct, kw_only=True):
    data_type: NpuDataType = NpuDataType.UINT8
    region: int = 0
    shape: NpuShape3D = NpuShape3D(0, 0, 0)
    tiles: NpuTileBox = field(default_factory=lambda: NpuTileBox(0, 0, 0, [0, 0, 0, 0]))
    quantization: NpuQuantization | None = None
    layout: NpuLayout = NpuLayout.NHWC
    #: In bytes. None packs the values densely.
    strides: NpuShape3D | None = None
    name: str | None = None


class NpuOperation(Struct, kw_only=True, tag=True):
    #: A name for error messages.
    name: str | None = None


class NpuDmaOperation(NpuOperation):
    src: NpuAddressRange
    dest: NpuAddressRange
    channel: int = 0
    mode: int = 0


class NpuBlockOperation(NpuOperation, kw_only=True):
    ifm: NpuFeatureMap | None = None
    ifm2: NpuFeatureMap | None = None
    #: A real value in place of `ifm2`'s memory.
    ifm2_scalar: SupportsFloat | None = None
    ofm: NpuFeatureMap | None = None
    kernel: NpuKernel | None = None
    #: One for each core.
    weights: list[NpuAddressRange] = []
    biases: list[NpuAddressRange] = []
    padding: NpuPadding | None = None
    activation: NpuActivation | None = None
    #: None lets the worker choose.
    block_config: NpuShape3D | None = None
    rounding_mode: NpuRoundingMode = NpuRoundingMode.TFL
    fused_quantize: bool = False
    ifm_upscale: NpuResamplingMode = NpuResamplingMode.NONE
    accumulator_type: NpuAccumulatorType = NpuAccumulatorType.Default


class NpuConv2DOperation(NpuBlockOperation, kw_only=True):
    block_traversal: NpuBlockTraversal = NpuBlockTraversal.PART_KERNEL_FIRST


class NpuConvDepthWiseOperation(NpuBlockOperation):
    pass


class NpuPoolingOperation(NpuBlockOperation):
    sub_op_type: NpuPoolingOp
    rescale: SupportsFloat | None = None


class NpuElementWiseOperation(NpuBlockOperation):
    sub_op_type: NpuElementWiseOp
    reversed_operands: bool = False
    #: A multiplier and a shift.
    rescale: tuple[int, int] | None = None
