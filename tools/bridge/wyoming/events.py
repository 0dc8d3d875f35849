"""Events on the wire: a line of JSON, which gives the lengths of more JSON and of a payload.

The `wyoming` package writes them. Its reader takes as much as a header tells it to, and for small
chunks of audio it costs more than a wake word does, so they are read here.
"""

import importlib.metadata
import io
from typing import Annotated, Any, BinaryIO

import msgspec
import numpy as np
from msgspec import Meta, Struct

from inferd.sdk import InvalidInput, LimitExceeded
from inferd.sdk.extras import require

MAX_HEADER = 2**16  # bytes
MAX_PART = 2**22  # of an event's data, and of its payload

Length = Annotated[int, Meta(ge=0)] | None


class Event(Struct):
    type: str
    data: dict[str, Any]
    payload: bytes


class Format(Struct):
    """The form of the audio in an event."""

    rate: Annotated[int, Meta(ge=1)]
    width: Annotated[int, Meta(ge=1, le=4)]
    channels: Annotated[int, Meta(ge=1, le=256)]


class _Header(Struct):
    type: str
    data: dict[str, Any] | None = None
    data_length: Length = None
    payload_length: Length = None


_header, _data = msgspec.json.Decoder(_Header).decode, msgspec.json.Decoder(dict[str, Any]).decode


def library(module: str) -> Any:
    """A module of `wyoming`. It is imported late, so that `--help` works without the extra."""
    return require(f"wyoming.{module}", "voice")


def program(description: str) -> dict[str, Any]:
    """The fields with which each of the bridge's services names itself."""
    return {
        "name": "inferd",
        "attribution": library("info").Attribution("inferd", ""),
        "installed": True,
        "description": f"{description} of the inferd service",
        "version": importlib.metadata.version("inferd"),
    }


def read(source: BinaryIO) -> Event:
    """The next event. The end of the connection is an `EOFError`, even inside one."""
    line = source.readline(MAX_HEADER + 1)
    if len(line) > MAX_HEADER:
        raise LimitExceeded(f"an event's header is past the limit of {MAX_HEADER} bytes")
    if not line.endswith(b"\n"):
        raise EOFError
    try:
        header = _header(line)
        data = header.data or {}
        if header.data_length:
            data |= _data(_part(source, header.data_length))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InvalidInput(f"that is not a Wyoming event: {error}") from None
    return Event(header.type, data, _part(source, header.payload_length or 0))


def written(message: Any) -> bytes:
    """The bytes of one of the library's messages, to be sent in one piece."""
    library("event").write_event(message.event(), whole := io.BytesIO())
    return whole.getvalue()


def to_16_bit(raw: bytes, width: int) -> bytes:
    """As in a WAV file, samples of one byte are unsigned, and wider ones signed."""
    if width == 2:
        return raw
    samples = np.frombuffer(raw, np.uint8).reshape(-1, width)
    if width == 1:
        return bytes((samples.astype("<i2") - 128) * 256)
    return samples[:, -2:].tobytes()


def _part(source: BinaryIO, size: int) -> bytes:
    if size > MAX_PART:
        raise LimitExceeded(f"an event of {size} bytes is past the limit of {MAX_PART}")
    if len(part := source.read(size)) < size:
        raise EOFError
    return part
