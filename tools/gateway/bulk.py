"""Long lists of numbers in JSON, a piece at a time.

Parsed whole, each number would be a Python object of ten times its size, and no other thread could
run meanwhile. So such lists are cut out of a request before the rest is parsed.
"""

import json
import math
import re
import secrets
from collections.abc import Iterator
from typing import Any

from numpy.typing import NDArray

from inferd.sdk import InvalidInput

PIECE = 2**16  # bytes of text, and values of an array

_LONG_DATA = re.compile(rb'"data"\s*+:\s*+(\[[^"{}]{%d,})' % PIECE)
_ALL_BUT_MARKS = bytes(set(range(256)) - set(b"[],"))
_NO_BRACKETS = bytes.maketrans(b"[]", b"  ")


def cut_out(text: memoryview) -> tuple[list[memoryview | bytes], dict[str, memoryview]]:
    """The text in parts, with a list of one made-up word for each long list; and those by word."""
    parts: list[memoryview | bytes] = []
    lists, done = {}, 0
    for match in _LONG_DATA.finditer(text):
        start, end = match.span(1)
        tail = bytes(text[end - PIECE : end]).rstrip(b", \t\r\n")
        if tail.endswith(b"]"):
            word, end = secrets.token_hex(16), end - PIECE + len(tail)
            parts += [text[done:start], f'["{word}"]'.encode()]
            lists[word], done = text[start:end], end
    return [*parts, text[done:]], lists


def values(text: memoryview, shape: tuple[int, ...]) -> Iterator[list[Any]]:
    """Those of a list that is flat, or nested as the shape says."""
    marks = b"".join(piece.translate(None, _ALL_BUT_MARKS) for piece in _pieces(text))
    count = marks.count(b",") + 1
    if count != math.prod(shape):
        raise InvalidInput(f"shape {list(shape)} takes {math.prod(shape)} values, not {count}")
    if len(marks) != count + 1:
        nested = b""
        for size in reversed(shape):
            nested = b"[%b%b]" % ((nested + b",") * (size - 1), nested)
            if len(nested) > len(marks):
                break
        if nested != marks:
            raise InvalidInput(f"its data is neither flat nor nested as {list(shape)}")
    rest = b""
    for piece in _pieces(text):
        whole, comma, rest = (rest + piece.translate(_NO_BRACKETS)).rpartition(b",")
        rest = rest.lstrip()
        if len(rest.rstrip()) > PIECE:
            raise InvalidInput(f"a value is longer than {PIECE} characters")
        if comma:
            yield json.loads(b"[%b,0]" % whole)[:-1]  # the 0 makes a missing value an error
        rest = rest[: len(rest.rstrip()) + 1]
    yield [json.loads(rest)]


def text_of(array: NDArray[Any]) -> Iterator[bytes]:
    """The flat list of an array of numbers, without its brackets."""
    for start in range(0, array.size, PIECE):
        text = json.dumps(array.flat[start : start + PIECE].tolist(), separators=(",", ":"))
        yield f"{',' if start else ''}{text[1:-1]}".encode()


def _pieces(text: memoryview) -> Iterator[bytes]:
    return (bytes(text[start : start + PIECE]) for start in range(0, len(text), PIECE))
