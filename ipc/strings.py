"""Arrays of strings. numpy pads each to the longest, so one long string can cost megabytes."""

from operator import methodcaller
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferd.ipc.errors import PluginError

_ALWAYS_PADDED = 2**18  # characters, with the padding
_MOST_PADDING = 8  # times the text


class Unpadded(np.ndarray[Any, np.dtype[np.object_]]):
    """Holds `str` or `bytes` objects. The codec pads it for a reader that needs that."""


def string_array(strings: NDArray[Any], kind: type[str] | type[bytes]) -> NDArray[Any]:
    """Turn a runtime's array of `str` or `bytes` objects into an output that can be encoded.

    It has numpy's type for such strings, unless that would be large and mostly padding.
    """
    items = strings.ravel().tolist()
    if any(map(methodcaller("endswith", "\0" if kind is str else b"\0"), items)):
        raise PluginError("a string of an output ends in a zero byte, which an array would drop")
    lengths = [*map(len, items)]
    size = len(items) * max(lengths, default=0)
    if size > max(_ALWAYS_PADDED, _MOST_PADDING * sum(lengths)):
        return strings.view(Unpadded)
    return strings.astype(kind)


def padded(value: Any) -> Any:
    """Return an `Unpadded` array as one of numpy's strings, and any other value as it is."""
    if type(value) is not Unpadded:
        return value
    return np.asarray(value).astype(type(value.flat[0]) if value.size else str)
