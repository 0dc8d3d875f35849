"""Protobuf's wire format, read in place and with no library.

Reading what is no message raises `ValueError` or `LookupError`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from typing import TypeVar

P = TypeVar("P", bound=Sized)


def fields(message: memoryview) -> Iterator[tuple[int, memoryview, memoryview]]:
    """Each field's number, the bytes of its value, and all its bytes."""
    end = 0
    while (first := end) < len(message):
        key, start = varint(message, first)
        if key & 7 == 0:
            _, end = varint(message, start)
        elif key & 7 == 2:
            size, start = varint(message, start)
            end = start + size
        else:
            end = start + {1: 8, 5: 4}[key & 7]
        if key < 8 or end > len(message):
            raise ValueError("not a field")
        yield key >> 3, message[start:end], message[first:end]


def values(message: memoryview, *way: int) -> list[memoryview]:
    """Those at the end of a way of field numbers."""
    found = [message]
    for wanted in way:
        found = [value for each in found for number, value, _ in fields(each) if number == wanted]
    return found


def texts(message: memoryview, numbers: Sequence[int]) -> list[str]:
    """The first of a repeated field."""
    first = {number: value for number, value, _ in reversed(list(fields(message)))}
    return [str(first.get(number, b""), "utf-8", "replace") for number in numbers]


def varint(data: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for place in range(10):
        value |= (data[at + place] & 0x7F) << 7 * place
        if data[at + place] < 0x80:
            return value, at + place + 1
    raise ValueError("not a number")


def amended(
    message: memoryview, changes: Mapping[int, Callable[[memoryview], Sequence[P]]]
) -> list[bytes | memoryview | P]:
    """The message in pieces, with the values of some fields changed."""
    pieces: list[bytes | memoryview | P] = []
    for number, value, whole in fields(message):
        if number in changes:
            inside = changes[number](value)
            pieces += [head(number, sum(map(len, inside))), *inside]
        else:
            pieces.append(whole)
    return pieces


def field(number: int, value: bytes) -> bytes:
    return head(number, len(value)) + value


def head(number: int, size: int) -> bytes:
    """What comes before a string or a nested message."""
    head = bytearray()
    for value in (number << 3 | 2, size):
        while value >= 0x80:
            head.append(value & 0x7F | 0x80)
            value >>= 7
        head.append(value)
    return bytes(head)
