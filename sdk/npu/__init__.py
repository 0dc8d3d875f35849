"""The typed client of the engine `npu-codegen`, which compiles for Arm Ethos-U NPUs.

Whole models go through `Codegen.compile`. The methods that start with `npu_`, and the classes that
start with `Npu`, are those of Vela's external API. Vela itself is only ever imported by the worker.
"""

from inferd.sdk.npu._codegen import Call as Call  # for the built-in engine, like each `as` here
from inferd.sdk.npu._codegen import Codegen
from inferd.sdk.npu._models import (
    ACCELERATORS,
    Compilation,
    CpuOperator,
    Report,
    Table,
    VelaSettings,
)
from inferd.sdk.npu._models import UNCHECKED as UNCHECKED
from inferd.sdk.npu._models import check_accelerator as check_accelerator
from inferd.sdk.npu._operations import (
    INTERNAL_REGION,
    ByteAlignmentError,
    ByteSizeError,
    NpuAccelerator,
    NpuAccumulatorType,
    NpuActivation,
    NpuActivationOp,
    NpuAddressRange,
    NpuBlockOperation,
    NpuBlockTraversal,
    NpuConv2DOperation,
    NpuConvDepthWiseOperation,
    NpuDataType,
    NpuDmaOperation,
    NpuElementWiseOp,
    NpuElementWiseOperation,
    NpuFeatureMap,
    NpuKernel,
    NpuLayout,
    NpuOperation,
    NpuPadding,
    NpuPoolingOp,
    NpuPoolingOperation,
    NpuQuantization,
    NpuResamplingMode,
    NpuRoundingMode,
    NpuShape3D,
    NpuTileBox,
)

__all__ = [
    "ACCELERATORS",
    "INTERNAL_REGION",
    "ByteAlignmentError",
    "ByteSizeError",
    "Codegen",
    "Compilation",
    "CpuOperator",
    "NpuAccelerator",
    "NpuAccumulatorType",
    "NpuActivation",
    "NpuActivationOp",
    "NpuAddressRange",
    "NpuBlockOperation",
    "NpuBlockTraversal",
    "NpuConv2DOperation",
    "NpuConvDepthWiseOperation",
    "NpuDataType",
    "NpuDmaOperation",
    "NpuElementWiseOp",
    "NpuElementWiseOperation",
    "NpuFeatureMap",
    "NpuKernel",
    "NpuLayout",
    "NpuOperation",
    "NpuPadding",
    "NpuPoolingOp",
    "NpuPoolingOperation",
    "NpuQuantization",
    "NpuResamplingMode",
    "NpuRoundingMode",
    "NpuShape3D",
    "NpuTileBox",
    "Report",
    "Table",
    "VelaSettings",
]
