"""Reading the files that commands take as arrays or as raw bytes."""

import io
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferd.sdk import InvalidInput, LimitExceeded

MAX_FILE = 2**30


def is_npy(path: Path) -> bool:
    return path.suffix.lower() == ".npy"


def read_npy(path: Path) -> NDArray[Any]:
    try:
        return np.asarray(np.lib.format.open_memmap(path, mode="r"))
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror}") from None
    except Exception as error:  # numpy parses the header as Python, and lets its errors through
        raise InvalidInput(f"{path} is not a usable .npy file: {error}") from None


def read_raw(path: Path, limit: int = MAX_FILE) -> bytes:
    """In pieces, because a pipe has no size, and one `read` reserves all that it is asked for."""
    raw = io.BytesIO()
    try:
        with path.open("rb") as file:
            size = path.stat().st_size
            while max(size, raw.tell()) <= limit:
                if not raw.write(file.read(2**20)):
                    return raw.getvalue()
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror}") from None
    raise LimitExceeded(f"{path} is larger than the limit of {limit} bytes")
