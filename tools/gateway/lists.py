"""Lists of numbers in JSON, to and from arrays.

msgspec does the work, a piece at a time. Decoded whole, each number would be a Python object of ten
times its size, and no other thread could run meanwhile.

Triton's client writes NaN and Infinity as bare words, which are not JSON, so msgspec refuses them.
It does read them in quotes.
"""

import json
import math
import re
from collections.abc import Iterator
from functools import cache
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from inferd.sdk import InvalidInput

PIECE = 2**16  # bytes of text, and values of an array
MAX_VALUES = 2**22  # of one tensor

_COMMA = re.compile(rb",")
_VALUE = re.compile(rb"[^\[\],\s]")
_NESTED = re.compile(rb"\[\s*+\[")
_STRING_OR_REST = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|([^"]++)', re.DOTALL)
_ALL_BUT_MARKS = bytes(set(range(256)) - set(b"[],"))
_NO_BRACKETS = bytes.maketrans(b"[]", b"  ")
_FLOATS_IN_QUOTES = msgspec.json.Decoder(list[float], strict=False)


def with_words_quoted(text: memoryview) -> bytes:
    """Put NaN and Infinity in quotes, wherever they stand outside a string."""

    def quoted(match: re.Match[bytes]) -> bytes:
        if match.lastindex is None:
            return match[0]
        words = match[0].replace(b"NaN", b'"NaN"').replace(b"Infinity", b'"Infinity"')
        return words.replace(b'-"Infinity"', b'"-Infinity"')

    return _STRING_OR_REST.sub(quoted, text)


def read(text: memoryview, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Read a list that is flat, or nested as the shape says. No value is rounded or wrapped.

    `text` is known to be a list in valid JSON.
    """
    count = occurrences(text, b",") + 1 if _VALUE.search(text) else 0
    if count != math.prod(shape):
        raise InvalidInput(f"shape {list(shape)} takes {math.prod(shape)} values, not {count}")
    if count > MAX_VALUES:
        raise InvalidInput(f"JSON holds at most {MAX_VALUES} values; send binary data")
    if not count:
        return np.empty(shape, dtype)
    nested = _NESTED.match(text)
    array, done = np.empty(count, dtype), 0
    if not nested or _is_nested_as(text, shape):
        for piece in _pieces(text[1:-1]):
            values = _decode(piece.translate(_NO_BRACKETS) if nested else piece, dtype)
            with np.errstate(over="raise"):
                array[done : done + len(values)] = np.fromiter(values, dtype, len(values))
            done += len(values)
    if done != count:
        raise InvalidInput(f"its data is neither flat nor nested as {list(shape)}")
    return array.reshape(shape)


def write(array: NDArray[Any]) -> Iterator[bytes | memoryview]:
    """Give the flat list of an array in pieces, without its brackets."""
    flat = array.ravel()
    for start in range(0, array.size, PIECE):
        piece = flat[start : start + PIECE]
        if piece.dtype.kind == "f" and not np.isfinite(piece).all():  # msgspec would write null
            text = json.dumps(piece.tolist(), separators=(",", ":")).encode()
        else:
            text = msgspec.json.encode(piece.tolist())
        if start:
            yield b","
        yield memoryview(text)[1:-1]


def occurrences(text: memoryview, character: bytes) -> int:
    """Count a character, several times as fast as `bytes.count` does."""
    codes = np.frombuffer(text, np.uint8)
    starts = range(0, len(codes), PIECE)
    return sum(int(np.count_nonzero(codes[at : at + PIECE] == character[0])) for at in starts)


def _pieces(text: memoryview) -> Iterator[bytes]:
    """Split the text at a comma after every `PIECE` bytes."""
    start = 0
    while comma := _COMMA.search(text, start + PIECE):
        yield bytes(text[start : comma.start()])
        start = comma.end()
    yield bytes(text[start:])


def _is_nested_as(text: memoryview, shape: tuple[int, ...]) -> bool:
    """Compare its brackets and commas with those that the shape calls for."""
    marks, wanted = b",".join(each.translate(None, _ALL_BUT_MARKS) for each in _pieces(text)), b""
    for size in reversed(shape):
        wanted = b"[%b%b]" % ((wanted + b",") * (size - 1), wanted)
        if len(wanted) > len(marks):
            return False
    return wanted == marks


def _decode(piece: bytes, dtype: np.dtype[Any]) -> list[Any]:
    decoder = _decoder(dtype)
    if dtype.kind == "f" and b'"' in piece:
        words = sum(map(piece.count, (b'"NaN"', b'"Infinity"', b'"-Infinity"')))
        if piece.count(b'"') == 2 * words:
            decoder = _FLOATS_IN_QUOTES
    return decoder.decode(b"[%b]" % piece)


@cache
def _decoder(dtype: np.dtype[Any]) -> "msgspec.json.Decoder[list[Any]]":
    element: Any = {"b": bool, "f": float}.get(dtype.kind)
    if element is None:
        limits = np.iinfo(dtype)
        # msgspec's bounds end at int64. numpy refuses what is larger, but numpy 1 wraps negatives.
        most = limits.max if limits.bits < 64 else None
        element = Annotated[int, msgspec.Meta(ge=limits.min, le=most)]
    return msgspec.json.Decoder(list[element])
