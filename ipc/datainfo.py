"""DataInfo: one buffer with one owner."""

import math
import warnings
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from inferd.ipc.arguments import integer, seconds
from inferd.ipc.block import Block, Spans, bytes_of, is_lent, wait_returned
from inferd.ipc.errors import InvalidInput, OwnershipError

Shape = int | Sequence[int]

# Not a `__del__`, which would run Python code for every buffer and swallow a signal's exception.
_unfreed: dict[weakref.ref["DataInfo"], int] = {}


class DataInfo:
    """This is a buffer. Whoever allocates or receives one frees it, with `free` or a `with` block.

    `bytes(buffer)` makes a copy of its contents.

    Attributes:
        length (int): Its size in bytes.
    """

    __slots__ = ("__weakref__", "_spans", "length")

    _GONE = "was freed"

    def __init__(self, spans: Spans, must_free: bool = True) -> None:
        self._spans: Spans | None = spans
        self.length = spans[0][2]
        if must_free:
            _unfreed[weakref.ref(self, _warn)] = self.length

    def spans(self) -> Spans:
        """Return the memory of this buffer. This is for inferd's own use."""
        if self._spans is None:
            raise OwnershipError(f"this buffer of {self.length} bytes {self._GONE}")
        return self._spans

    @property
    def data(self) -> memoryview:
        """The bytes, in place. Those of a plugin's input are read-only."""
        block, start, length = self.spans()[0]
        return block.view()[start : start + length]

    def array(self, dtype: DTypeLike = "uint8", shape: Shape = -1) -> NDArray[Any]:
        """Return the bytes as an array, in place. A shape without -1 may cover just the start."""
        block, start, length = self.spans()[0]
        kind, dims = plain_dtype(dtype), dimensions(shape)
        if min(dims, default=0) < -1:
            raise InvalidInput(f"no array has the shape {dims}")
        size = length if -1 in dims else math.prod(dims) * kind.itemsize
        try:
            return block.array()[start : start + min(size, length)].view(kind).reshape(dims)
        except ValueError:
            raise InvalidInput(
                f"a buffer of {length} bytes does not hold {kind} of shape {dims}"
            ) from None

    def view(self, offset: int, length: int) -> "DataInfo":
        """Return a part, such as one slot of a ring. It has its own loans, and needs no free."""
        self.spans()
        offset, length = integer("offset", offset), integer("length", length)
        if offset < 0 or length < 0 or offset + length > self.length:
            raise InvalidInput(
                f"length {length} at offset {offset} is outside this buffer of {self.length} bytes"
            )
        return _View(self, offset, length)

    @property
    def lent(self) -> bool:
        """Whether a worker may still read any of these bytes."""
        return is_lent(self.spans())

    def wait_returned(self, timeout: float | None = None) -> bool:
        """Wait until the buffer is no longer lent. False means that the time ran out."""
        return wait_returned(self.spans(), math.inf if timeout is None else seconds(timeout))

    def free(self) -> None:
        """Give the buffer up. Its memory is reused once no loan, array or memoryview is left."""
        if self._spans is None:
            raise OwnershipError(f"this buffer of {self.length} bytes was freed already")
        self._spans = None
        _unfreed.pop(weakref.ref(self), None)

    def __bytes__(self) -> bytes:
        return bytes_of(self.spans()[0])

    def __enter__(self) -> Self:
        self.spans()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._spans is not None:
            self.free()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a DataInfo has one owner and cannot be copied; bytes(buffer) can")

    def __repr__(self) -> str:
        return f"<DataInfo of {self.length} bytes{', freed' if self._spans is None else ''}>"


def _warn(gone: weakref.ref[DataInfo]) -> None:
    message = f"a DataInfo of {_unfreed.pop(gone)} bytes was never freed"
    warnings.warn(message, ResourceWarning, stacklevel=2)


class _View(DataInfo):
    """A view holds its parent and not the memory, so that freeing the parent is enough."""

    __slots__ = ("_offset", "_parent")

    def __init__(self, parent: DataInfo, offset: int, length: int) -> None:
        self._spans = ()
        self._parent = parent
        self._offset = offset
        self.length = length

    def spans(self) -> Spans:
        super().spans()
        block, start, _ = self._parent.spans()[0]
        return ((block, start + self._offset, self.length),)


class Borrowed(DataInfo):
    """A plugin may read its input until it answers."""

    __slots__ = ()

    _GONE = "was only borrowed until the answer; copy what you need to keep"

    def __init__(self, spans: Spans) -> None:
        self._spans, self.length = spans, spans[0][2]

    def free(self) -> None:
        raise OwnershipError("a plugin borrows its input and cannot free it")

    def __exit__(self, *exception: object) -> None:
        pass

    def revoke(self) -> None:
        self._spans = None


class Inline(DataInfo):
    """A result that will travel inside its message stays bytes unless someone looks at it."""

    __slots__ = ("raw",)

    def __init__(self, raw: bytes) -> None:
        self.raw = raw
        self._spans = ()
        self.length = len(raw)

    def spans(self) -> Spans:
        if self._spans == ():
            self._spans, self.raw = ((Block.copy_of(self.raw), 0, self.length),), b""
        return super().spans()


Data = DataInfo | bytes | bytearray | memoryview | NDArray[Any]


def spans_of(data: Data, name: str = "data") -> Spans:
    """Return the memory behind anything that can be sent, without a copy if it is contiguous."""
    if isinstance(data, DataInfo):
        return data.spans()
    try:
        memory = memoryview(data)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        raise InvalidInput(
            f"{name} must be a DataInfo or bytes, not {type(data).__name__}"
        ) from None
    if type(data) is not bytes:
        if "O" in "".join(memory.format.split(":")[::2]):  # fields' names stand between colons
            raise InvalidInput(f"{name} holds Python objects, which have no bytes to send")
        flat = memory.c_contiguous and memory.nbytes
        memory = memory.cast("B") if flat else memoryview(memory.tobytes())
    return ((Block(memory), 0, len(memory)),)


def plain_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    try:
        kind = np.dtype(dtype)
    except (TypeError, ValueError) as error:
        raise InvalidInput(f"bad dtype: {error}") from None
    if kind.hasobject or not kind.itemsize:
        raise InvalidInput(f"shared memory cannot hold Python objects or sizeless dtype {kind}")
    return kind


def dimensions(shape: Shape) -> tuple[int, ...]:
    sizes = shape if isinstance(shape, Iterable) and not isinstance(shape, bytes) else (shape,)
    return tuple([integer("a size in shape", size) for size in sizes])
