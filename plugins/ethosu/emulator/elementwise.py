"""The elementwise operations."""

import math
from collections.abc import Callable

import numpy as np

from inferd.plugins.ethosu.emulator import arithmetic, tables
from inferd.plugins.ethosu.emulator.arithmetic import Array, Function
from inferd.plugins.ethosu.emulator.operations import Elementwise, Rounding, Scale
from inferd.sdk import InvalidInput

_INT32 = np.iinfo(np.int32)

# True has all bits set.
_BINARY: dict[str, Callable[[Array, Array], Array]] = {
    "MUL": np.multiply,
    "ADD": np.add,
    "SUB": np.subtract,
    "MIN": np.minimum,
    "MAX": np.maximum,
    "CMP_EQ": lambda a, b: (a == b) * np.int64(-1),
    "CMP_NE": lambda a, b: (a != b) * np.int64(-1),
    "CMP_GE": lambda a, b: (a >= b) * np.int64(-1),
    "CMP_GT": lambda a, b: (a > b) * np.int64(-1),
    "AND": np.bitwise_and,
    "OR": np.bitwise_or,
    "XOR": np.bitwise_xor,
    "AND_NOT": lambda a, b: a & ~b,
}
_UNARY: dict[str, Callable[[Array], Array]] = {
    "ABS": np.abs,
    "NOT": np.invert,
    "CLZ": lambda a: 32 - np.frexp(a & 0xFFFFFFFF)[1].astype(np.int64),
}


def plan(op: Elementwise, table: Array | None) -> Function:
    """From the stored operands to the clamp's type."""
    sources = list(op.inputs.values())
    first, second = (sources[::-1] if op.reversed else sources * 2)[:2]
    (scale_a, reach_a), (scale_b, reach_b) = (
        _operand(scaling, arithmetic.reach(source))
        for scaling, source in zip(op.operand_scales, (first, second), strict=True)
    )
    bound = reach_a * reach_b if op.name == "MUL" else 2 * (reach_a + reach_b)
    narrow = arithmetic.narrower(op, None, bound << 31 if op.name == "SHL" else bound, table)
    centred = arithmetic.centred

    if op.name == "LRELU":

        def compute(*inputs: Array) -> Array:
            a = centred(inputs[0], first)
            return narrow(np.where(a < 0, scale_b(a.copy()), scale_a(a)))

    elif op.name in _UNARY:

        def compute(*inputs: Array) -> Array:
            return narrow(_UNARY[op.name](scale_a(centred(inputs[0], first))))

    else:
        combine = _BINARY.get(op.name) or (_divided if op.name == "DIV" else _shifter(op))

        def compute(*inputs: Array) -> Array:
            a, b = inputs[::-1] if op.reversed else inputs
            return narrow(combine(scale_a(centred(a, first)), scale_b(centred(b, second))))

    if op.name in ("DIV", "SHR", "SHL", "LSR") or op.output.curved:
        return compute  # some operands are errors, or the curve may change
    return tables.tabulated(compute, sources, math.prod(op.shape))


def _operand(scaling: tuple[Scale, Rounding] | None, bound: int) -> tuple[Function, int]:
    if scaling is None:
        return lambda values: values, bound
    scale, rounding = scaling
    function = arithmetic.scaler(scale.multiplier, scale.shift, rounding, bound)
    return function, (bound * scale.multiplier >> scale.shift) + 1


def _divided(a: Array, b: Array) -> Array:
    """Towards zero. A divisor of zero gives zero."""
    quotient: Array = np.abs(a) // np.maximum(np.abs(b), 1) * np.sign(a) * np.sign(b)
    return quotient


def _shifter(op: Elementwise) -> Callable[[Array, Array], Array]:
    most = 63 if op.name == "SHR" else 31
    nudge, negative = arithmetic.nudges(np.arange(most + 1), op.output.rounding)
    mask = (1 << 8 * np.dtype(op.ifm.dtype).itemsize) - 1

    def shifted(values: Array, amounts: Array) -> Array:
        if amounts.view(np.uint64).max() > most:
            raise InvalidInput(f"the emulator does not implement shifts outside 0 to {most}")
        result: Array
        if op.name == "LSR":
            result = (values & mask) >> amounts
        elif op.name == "SHR":
            result = values + nudge[amounts] + (values >> 63 & negative[amounts]) >> amounts
        else:
            result = values << amounts
            if op.output.clamp and (result.min() < _INT32.min or result.max() > _INT32.max):
                raise InvalidInput(
                    "the emulator does not implement a left shift that overflows 32 bits"
                )
        return result

    return shifted
