"""What every operator asks of its operands."""

import operator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferd.ipc.errors import InvalidInput

Array = NDArray[Any]

#: The dtype kinds that an operand may have.
NUMBERS, FLOATS, INTEGERS = "iuf", "f", "iu"

_KINDS = {NUMBERS: "integers or floats", FLOATS: "floats", INTEGERS: "integers"}
_SCALARS = (int, float, np.integer, np.floating)
_LARGEST = {size: float(np.finfo(f"f{size}").max) for size in (2, 4, 8)}


def flat(name: str, array: Array, kinds: str = NUMBERS, written: bool = False) -> Array:
    """Return the operand's elements in one dimension, and never a copy of them."""
    if not isinstance(array, np.ndarray):
        raise InvalidInput(f"{name} must be an array, not {type(array).__name__}")
    dtype = array.dtype
    if dtype.kind not in kinds or dtype.itemsize > 8 or not dtype.isnative:
        raise InvalidInput(f"{name} must hold {_KINDS[kinds]} in native byte order, not {dtype}")
    if not array.flags.c_contiguous:
        raise InvalidInput(f"{name} must be contiguous; see block_stride and repeat_stride")
    if written and not array.flags.writeable:
        raise InvalidInput(f"{name} is read-only")
    return array.ravel()


def whole(name: str, value: Any, most: int | None = None) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise InvalidInput(f"{name} must be a whole number, not {value!r}") from None
    if number < 0 or (most is not None and number > most):
        raise InvalidInput(f"{name} goes from 0 {'up' if most is None else f'to {most}'}: {number}")
    return number


def first(operands: dict[str, Array], count: int | None) -> list[Array]:
    """Return `count` elements of each flat operand. Without it they must be equally long."""
    if count is None:
        if len(set(map(len, operands.values()))) > 1:
            sizes = {name: len(each) for name, each in operands.items()}
            raise InvalidInput(f"the operands have different sizes, {sizes}; give a count")
        return list(operands.values())
    count = whole("count", count)
    for name, each in operands.items():
        if count > len(each):
            raise InvalidInput(f"count is {count}, and {name} has {len(each)} elements")
    return [each[:count] for each in operands.values()]


def address(array: Array) -> int:
    start: int = array.__array_interface__["data"][0]
    return start


def check_overlap(written: str, dst: Array, read: str, src: Array, in_place: bool = True) -> None:
    """With `in_place`, the two may be the very same elements."""
    if not np.may_share_memory(dst, src):
        return
    if not in_place:
        raise InvalidInput(f"{written} and {read} must not overlap")
    if address(dst) != address(src) or dst.itemsize != src.itemsize:
        raise InvalidInput(f"{written} and {read} overlap without being the same elements")


def scalar_of(dtype: np.dtype[Any], value: float, name: str = "scalar") -> Any:
    """Refuse a value that the type would turn into quite another."""
    if not isinstance(value, _SCALARS):
        raise InvalidInput(f"{name} must be a number, not {type(value).__name__}")
    number = value.item() if isinstance(value, np.generic) else value
    if dtype.kind == "f":
        fits = not _LARGEST[dtype.itemsize] < abs(number) < np.inf
    else:
        fits = np.iinfo(dtype).min <= number <= np.iinfo(dtype).max and number == int(number)
    if not fits:
        raise InvalidInput(f"the {name} {value} does not fit in {dtype}")
    return dtype.type(number)
