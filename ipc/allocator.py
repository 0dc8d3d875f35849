"""The three ways to get a buffer, which clients and plugins share."""

import math
from typing import Any

from numpy.typing import DTypeLike, NDArray

from inferd.ipc.arguments import count
from inferd.ipc.block import Block
from inferd.ipc.codec import encode_spans
from inferd.ipc.datainfo import DataInfo, Shape, dimensions, plain_dtype
from inferd.ipc.errors import InvalidInput


class Allocator:
    """Subclasses say where blocks come from, and which need no copy to be sent."""

    __slots__ = ()

    def _block(self, length: int) -> Block:
        raise NotImplementedError

    def _shareable(self, block: Block) -> bool:
        raise NotImplementedError

    def alloc(self, length: int) -> DataInfo:
        """Return a buffer of `length` bytes. It may hold what you wrote to an earlier one."""
        length = count("length", length)
        return DataInfo(((self._block(length), 0, length),))

    def empty(self, shape: Shape, dtype: DTypeLike = "float64") -> NDArray[Any]:
        """Return an array that is sent without a copy, and frees itself with its last view."""
        kind, dims = plain_dtype(dtype), dimensions(shape)
        if min(dims, default=0) < 0:
            raise InvalidInput(f"cannot allocate an array of shape {dims}")
        return self._block(math.prod(dims) * kind.itemsize).array().view(kind).reshape(dims)

    def encode(self, *values: object) -> DataInfo:
        """Return a buffer with these values, for `decode`. Shared memory is not copied."""
        return DataInfo(encode_spans(values, self._block, self._shareable))
