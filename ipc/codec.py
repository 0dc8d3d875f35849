"""Typed, portable values in a buffer.

    "IFD1" | header length, u32 little-endian | header | blob | blob | ...

The header is a MessagePack array of the values. An array, a DataInfo or a long string stands in it
as an extension that gives its type and size. Its bytes are the next blob, which starts on the next
multiple of 64; or, if it is in shared memory already, the next buffer that travels with this one.
No offset is written down, so none can be wrong and no two values can overlap.

A stream sends a few arrays with the same header each time, so their `Layout` is worked out once.
"""

import math
import re
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from functools import lru_cache
from itertools import chain
from operator import add, attrgetter
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Struct
from msgspec.msgpack import Decoder, Ext
from numpy.typing import NDArray

from inferd.ipc.block import ALIGNMENT, Block, Span, Spans, aligned, span_of
from inferd.ipc.datainfo import Data, DataInfo, spans_of
from inferd.ipc.errors import InvalidInput, LimitExceeded
from inferd.ipc.messages import MAX_INLINE, MAX_PARTS, Count, pack
from inferd.ipc.named import copy_out
from inferd.ipc.strings import Unpadded, padded

MAX_DEPTH = 64
MAX_RANK = 32
MAX_HEADER = 16 * 2**20

_PREFIX = struct.Struct("<4sI")
_MAGIC = b"IFD1"

_ARRAY, _SCALAR, _BUFFER, _BYTES, _TEXT, _SHARED_ARRAY, _SHARED_BUFFER, _STRINGS = range(1, 9)

# Long doubles are left out: their layout depends on the machine.
_PORTABLE = re.compile(r"\|[biu]1|[<>]([iuf][248]|c8|c16|U[1-9]\d{0,7})|\|S[1-9]\d{0,7}")
_NUMBERS = {int, float, bool, type(None)}  # they stand for themselves in the header
_KEYS = {*_NUMBERS, str, bytes}
_SHORT_TEXT = MAX_INLINE // 4  # characters that fit in the header, whatever they are

_FEW, _SHORT = 16, 1024  # the arrays, and the bytes of a header, whose layout is remembered

#: A layout depends only on these. Values other than arrays mostly raise AttributeError.
form_of = attrgetter("__class__", "dtype", "shape")

_header = Decoder(list[Any])
_Plain: Any = int | float | str | bool | None
for _ in range(4):
    _Plain = int | float | str | bool | None | list[_Plain] | dict[str, _Plain]
_plain = Decoder(list[_Plain])  # what it takes is all in the header, and needs no other check
_Shape = Annotated[tuple[Count, ...], msgspec.Meta(max_length=MAX_RANK)]
_form = Decoder(tuple[str, _Shape])
_strings = Decoder(tuple[_Shape, list[Any]])


def encode(*values: object) -> bytes:
    """Return the values as plain bytes for `decode`, with nothing left in shared memory."""
    spans = encode_spans(values, Block.private, lambda block: False)
    return bytes(spans[0][0].memory)


def encode_spans(
    values: Sequence[object],
    allocate: Callable[[int], Block],
    shareable: Callable[[Block], bool],
    unpadded: bool = False,
) -> Spans:
    """Write the values to a new block, and refer to those in blocks that are `shareable`.

    `unpadded` says that the reader takes the extension for strings without padding.
    """
    writer = _Writer(shareable, unpadded)
    try:
        header = pack(writer.describe_all(values, 0))
    except OverflowError:
        raise InvalidInput("cannot encode an int that needs more than 64 bits") from None
    except UnicodeEncodeError as error:
        raise InvalidInput(f"cannot encode a str that is not valid Unicode: {error}") from None
    _check_header(len(header))
    end = start = _PREFIX.size + len(header)
    for _, size in writer.blobs:
        end += -end % ALIGNMENT + size
    block = allocate(end)
    memory = block.memory
    memory[:start] = _PREFIX.pack(_MAGIC, len(header)) + header
    for blob, size in writer.blobs:
        padding = -start % ALIGNMENT
        memory[start : start + padding] = bytes(padding)
        start += padding
        if isinstance(blob, tuple):
            copy_out(memory[start : start + size], blob[0], blob[1])
        elif size:
            np.ndarray(blob.shape, blob.dtype, memory, start)[...] = blob
        start += size
    return ((block, 0, end), *writer.shared)


def encode_inline(values: Sequence[Any]) -> bytes | None:
    """Return the bytes of a few arrays that fit inside a message, or else None."""
    try:
        layout = layout_for(*map(form_of, values))
    except (AttributeError, TypeError):
        return None
    if layout is None or layout.length > MAX_INLINE:
        return None
    return b"".join(map(add, layout.leads, map(np.ndarray.tobytes, values)))


class InlineDecoder:
    """Decodes a stream's results that come inside their messages, at any address.

    With cold caches, making one aligned array takes 6% of a small model's call, and making many
    takes little longer. So while the header stays the same, they are made ahead.
    """

    def __init__(self) -> None:
        self._head = b""
        self._spares: list[tuple[bytes, memoryview, tuple[NDArray[Any], ...]]] = []

    def decode(self, data: bytes) -> tuple[Any, ...]:
        try:
            head, memory, arrays = self._spares.pop()
            if len(data) == len(memory) and data.startswith(head):
                memory[:] = data
                return arrays
        except IndexError:  # asking first would race with other threads
            pass
        if (plain := _plain_values(data)) is not None:
            return plain
        values = decode(Block.copy_of(data).memory)
        head = data[: _PREFIX.size + _PREFIX.unpack_from(data)[1]]
        repeated, self._head, self._spares = head == self._head, head, []
        if repeated and (layout := _layout_of(head)):
            buffers = [aligned(len(data)) for _ in range(min(32, 2**14 // len(data)))]
            self._spares = [(head, each, layout.arrays(each)) for each in buffers]
        return values


def decode(data: Data) -> tuple[Any, ...]:
    """Return the values in a buffer. Arrays are views of it, and stay valid after it is freed."""
    spans = spans_of(data)
    block, start, length = spans[0]
    if block.decoded:  # a stream reuses its block, and this saves 5% of a small model's call
        whole, head, expected, arrays = block.decoded
        if length == whole and head.tobytes() == expected:
            return (*map(np.ndarray.view, arrays),)  # new ones: a caller may set another shape
    memory = block.memory[start : start + length]
    magic, size = _PREFIX.unpack_from(memory) if length >= _PREFIX.size else (b"", 0)
    if magic != _MAGIC:
        raise InvalidInput(f"these {length} bytes of data are not encoded values")
    _check_header(size)
    # A copy, because the sender can change shared memory while the parser is in it.
    head = memory[: _PREFIX.size + size].tobytes()
    if len(head) == length and len(spans) == 1 and (plain := _plain_values(head)) is not None:
        return plain
    try:
        layout = _layout_of(head) if size <= _SHORT else None
        if layout is not None and layout.length == length:
            arrays = layout.arrays(block.array(), start)
            if block.segment is not None or length != len(block.memory):
                return arrays  # which may hold the block, so it must not hold them
            block.decoded = length, block.memory[: len(head)], head, arrays
            return (*map(np.ndarray.view, arrays),)
        reader = _Reader(spans, _PREFIX.size + size)
        values = msgspec.msgpack.decode(head[_PREFIX.size :], type=list, ext_hook=reader.restore)
        if size > _SHORT:  # `_layout_of` has checked a shorter header, once for a whole stream
            _check_nesting(values)
    except InvalidInput:
        raise
    except RecursionError:
        raise _too_deep() from None
    except (msgspec.DecodeError, ValueError, TypeError, OverflowError) as error:
        raise InvalidInput(f"the encoded values are damaged: {error}") from None
    if reader.used != length:
        raise InvalidInput(f"the encoded values take {reader.used} bytes, not the {length} given")
    return tuple(values)


def _plain_values(data: bytes) -> tuple[Any, ...] | None:
    """Return None unless there are only numbers and short texts, perhaps in lists and maps."""
    if data[: _PREFIX.size] != _PREFIX.pack(_MAGIC, max(len(data) - _PREFIX.size, 0)):
        return None
    try:
        return tuple(_plain.decode(data[_PREFIX.size :]))
    except (msgspec.DecodeError, UnicodeError):
        return None


class Layout(Struct):
    """A layout says where arrays lie in a buffer that holds nothing else."""

    places: list[tuple[tuple[int, ...], np.dtype[Any], int]]  # shape, type and offset
    leads: list[bytes]  # the bytes between each array and the one before
    length: int

    def arrays(self, memory: Any, start: int = 0) -> tuple[NDArray[Any], ...]:
        return tuple([np.ndarray(shape, of, memory, start + at) for shape, of, at in self.places])

    def prepare(self, memory: memoryview) -> tuple[NDArray[Any], ...]:
        """Write all but the arrays, and return them to be filled."""
        for lead, (_, _, offset) in zip(self.leads, self.places, strict=True):
            memory[offset - len(lead) : offset] = lead
        return self.arrays(memory)


@lru_cache(maxsize=256)
def layout_for(*forms: tuple[type, np.dtype[Any], tuple[int, ...]]) -> Layout | None:
    """Return None unless these are the forms of a few plain arrays."""
    if len(forms) > _FEW or any(kind is not np.ndarray or of.hasobject for kind, of, _ in forms):
        return None
    header = pack([_extension(_ARRAY, dtype, shape) for _, dtype, shape in forms])
    return _layout_of(_PREFIX.pack(_MAGIC, len(header)) + header)


@lru_cache(maxsize=256)
def _layout_of(head: bytes) -> Layout | None:
    """Return None unless this prefix and header have only a few arrays, all in this buffer."""
    values = _header.decode(head[_PREFIX.size :])
    _check_nesting(values)
    if not 0 < len(values) <= _FEW or _PREFIX.unpack_from(head) != (_MAGIC, len(head) - 8):
        return None
    layout, lead = Layout([], [], len(head)), head
    for value in values:
        if type(value) is not Ext or value.code != _ARRAY:
            return None
        dtype, shape, size = _parse(bytes(value.data))
        padding = -layout.length % ALIGNMENT
        layout.places.append((shape, dtype, layout.length + padding))
        layout.leads.append(lead + bytes(padding))
        lead, layout.length = b"", layout.length + padding + size
    return layout


class _Writer:
    def __init__(self, shareable: Callable[[Block], bool], unpadded: bool) -> None:
        self._shareable, self._unpadded = shareable, unpadded
        self.blobs: list[tuple[Span | NDArray[Any], int]] = []
        self.shared: list[Span] = []

    def describe_all(self, values: Iterable[Any], depth: int) -> list[object]:
        return [
            each
            if type(each) in _NUMBERS or (type(each) is str and len(each) <= _SHORT_TEXT)
            else self._describe(each, depth)
            for each in values
        ]

    def _describe(self, value: object, depth: int) -> object:
        """Return what stands for a value in the header."""
        if isinstance(value, (list, tuple, dict)):
            return self._container(value, depth + 1)
        if type(value) is np.ndarray:
            if value.dtype == object and all(isinstance(each, (str, bytes)) for each in value.flat):
                return self._describe(value.tolist() if value.size else value.astype(str), depth)
            return self._array(value)
        if isinstance(value, DataInfo):
            return self._bytes(_BUFFER, value)
        if isinstance(value, np.generic) and not isinstance(value, str | bytes):
            self.blobs.append((np.asarray(value), value.nbytes))
            return _extension(_SCALAR, value.dtype, ())
        if isinstance(value, int | float):
            return int(value) if isinstance(value, int) else float(value)
        if isinstance(value, str):
            text = str.encode(value)
            return text.decode() if len(text) <= MAX_INLINE else self._bytes(_TEXT, text)
        if isinstance(value, bytes | bytearray | memoryview):
            short = memoryview(value).nbytes <= MAX_INLINE
            return bytes(value) if short else self._bytes(_BYTES, value)
        if isinstance(value, Unpadded):
            if not self._unpadded:
                return self._array(padded(value))
            return self._bytes(_STRINGS, pack((value.shape, value.ravel().tolist())))
        if isinstance(value, np.memmap):
            return self._array(np.asarray(value))
        raise InvalidInput(f"cannot encode a value of type {type(value).__name__}")

    def _container(self, value: Sequence[Any] | dict[Any, Any], depth: int) -> object:
        if depth > MAX_DEPTH:
            raise _too_deep()
        if isinstance(value, dict):
            _check_keys(value)
            return dict(zip(value, self.describe_all(value.values(), depth), strict=True))
        if len(value) > _FEW and depth < MAX_DEPTH and type(value) is list and _is_table(value):
            return value
        return self.describe_all(value, depth)

    def _array(self, array: NDArray[Any]) -> Ext:
        span = span_of(array)
        if span is not None and self._share(span):
            return _extension(_SHARED_ARRAY, array.dtype, array.shape)
        self.blobs.append((array if span is None else span, array.nbytes))
        return _extension(_ARRAY, array.dtype, array.shape)

    def _bytes(self, code: int, data: Data) -> Ext:
        span, *referred = spans_of(data)
        if referred:
            raise InvalidInput("cannot encode a DataInfo whose own values refer to other buffers")
        if code == _BUFFER and self._share(span):
            code = _SHARED_BUFFER
        else:
            self.blobs.append((span, span[2]))
        return _extension(code, np.dtype(np.uint8), (span[2],))

    def _share(self, span: Span) -> bool:
        """Past the limit on a message's buffers, values are copied like any others."""
        if len(self.shared) + 1 >= MAX_PARTS or not self._shareable(span[0]):
            return False
        self.shared.append(span)
        return True


class _Reader:
    def __init__(self, spans: Spans, used: int) -> None:
        self._body = spans[0]
        self._shared: Iterator[Span] = iter(spans[1:])
        self.used = used

    def restore(self, code: int, form: memoryview) -> object:
        """Return the value of the header's next extension."""
        dtype, shape, size = _parse(bytes(form))
        shared = code in (_SHARED_ARRAY, _SHARED_BUFFER)
        block, start, _ = span = self._next_shared(size) if shared else self._next_blob(size)
        if code in (_ARRAY, _SHARED_ARRAY):
            return np.ndarray(shape, dtype, block.array(), start)
        if code in (_BUFFER, _SHARED_BUFFER):
            return DataInfo((span,), must_free=False)
        raw = bytes(block.memory[start : start + size])
        if code == _SCALAR and not shape and dtype.kind in "biufc":
            return np.frombuffer(raw, dtype)[0]
        if code in (_BYTES, _TEXT):
            return raw if code == _BYTES else raw.decode()
        if code == _STRINGS:
            shape, items = _strings.decode(raw)
            if set(map(type, items)) in ({str}, {bytes}, set()):
                return np.array(items, object).reshape(shape)
        raise InvalidInput(f"encoded values cannot hold extension type {code}")

    def _next_blob(self, size: int) -> Span:
        block, start, length = self._body
        offset = self.used + -self.used % ALIGNMENT
        self.used = offset + size
        if self.used > length:
            raise InvalidInput(f"the encoded values need {self.used} bytes; {length} were given")
        return block, start + offset, size

    def _next_shared(self, size: int) -> Span:
        span = next(self._shared, None)
        if span is None or span[2] != size:
            raise InvalidInput(
                f"an encoded value refers to a shared buffer of {size} bytes that did not come "
                "with it: pass the DataInfo itself, not a copy of its bytes"
            )
        return span


@lru_cache(maxsize=256)
def _extension(code: int, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Ext:
    if not _PORTABLE.fullmatch(dtype.str):
        raise InvalidInput(f"cannot encode numpy values of type {dtype}")
    if len(shape) > MAX_RANK:
        raise InvalidInput(f"an array has {len(shape)} dimensions, past the limit of {MAX_RANK}")
    return Ext(code, pack((dtype.str, shape)))


@lru_cache(maxsize=256)
def _parse(form: bytes) -> tuple[np.dtype[Any], tuple[int, ...], int]:
    if len(form) > 512:  # which also bounds what the cache holds
        raise InvalidInput(f"the encoded values are damaged: a type takes {len(form)} bytes")
    name, shape = _form.decode(form)
    if not _PORTABLE.fullmatch(name):
        raise InvalidInput(f"encoded values cannot hold an array of type {name!r}")
    dtype = np.dtype(name)
    return dtype, shape, math.prod(shape) * dtype.itemsize


def _is_table(items: list[Any]) -> bool:
    """Say whether these are numbers, or rows or maps of numbers, which need no further look."""
    kinds = set(map(type, items))
    if kinds == {dict}:
        _check_keys(chain.from_iterable(items))
        kinds = set(map(type, chain.from_iterable(map(dict.values, items))))
    elif kinds <= {list, tuple}:
        kinds = set(map(type, chain.from_iterable(items)))
    return kinds <= _NUMBERS


def _check_nesting(level: list[Any]) -> None:
    """Refuse what MessagePack allows and this format does not, a whole level at a time."""
    for _ in range(MAX_DEPTH + 1):
        kinds = set(map(type, level))
        if datetime in kinds:
            raise InvalidInput("encoded values cannot hold a datetime")
        if list not in kinds and dict not in kinds:
            return
        lists, dicts = _only(list, level, kinds), _only(dict, level, kinds)
        _check_keys(set().union(*dicts))
        if len(lists) == 1 and not dicts:
            level = lists[0]
        else:
            level = list(chain.from_iterable(chain(lists, map(dict.values, dicts))))
    raise _too_deep()


def _only(kind: type, level: list[Any], kinds: set[type]) -> list[Any]:
    if kind not in kinds:
        return []
    return level if len(kinds) == 1 else [each for each in level if type(each) is kind]


def _check_keys(keys: Iterable[object]) -> None:
    for kind in set(map(type, keys)) - _KEYS:
        raise InvalidInput(f"cannot encode a dict key of type {kind.__name__}")


def _check_header(size: int) -> None:
    if size > MAX_HEADER:
        raise LimitExceeded(
            f"lists, dicts and short values take {size} bytes, past the limit of {MAX_HEADER}; "
            "put bulk data in arrays"
        )


def _too_deep() -> InvalidInput:
    return InvalidInput(f"values are nested more than {MAX_DEPTH} deep, which is the limit")
