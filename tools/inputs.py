"""From input files to what an engine takes."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferd.sdk import DataInfo, InvalidInput, LimitExceeded, Session, TensorSpec

MAX_FILE = 2**30


def read_request(session: Session, arguments: Sequence[str]) -> DataInfo | bytes:
    """Each argument is a path, or NAME=PATH for one of the engine's inputs."""
    if session.inputs:
        paths = _match(session.inputs, arguments)
        return session.client.encode(*map(read_tensor, paths, session.inputs))
    values = [_read_npy(p) if _is_npy(p) else _read_raw(p) for p in map(Path, arguments)]
    if len(values) == 1 and isinstance(values[0], bytes):
        return values[0]
    return session.client.encode(*values) if values else b""


def read_tensor(path: Path, spec: TensorSpec) -> NDArray[Any]:
    """A .npy file as it is. Any other holds raw elements, in this machine's byte order."""
    if _is_npy(path):
        return _read_npy(path)
    raw, dtype, shape = _read_raw(path), np.dtype(spec.dtype), spec.shape
    if shape is None or shape.count(None) > 1 or dtype.kind not in "biufc":
        raise InvalidInput(f"{path} is raw, so it cannot give {spec.name!r} its shape; use .npy")
    step = math.prod(size for size in shape if size is not None) * dtype.itemsize
    fits = raw and len(raw) % step == 0 if None in shape and step else len(raw) == step
    if not fits:
        need = f"{'a multiple of ' if None in shape else ''}{step}"
        raise InvalidInput(
            f"{path} has {len(raw)} bytes, and input {spec.name!r} "
            f"({spec.dtype} of shape {shape}) needs {need}".replace("None", "any")
        )
    return np.frombuffer(raw, dtype).reshape([-1 if size is None else size for size in shape])


def _match(specs: Sequence[TensorSpec], arguments: Sequence[str]) -> list[Path]:
    names = [spec.name for spec in specs]
    if len(arguments) != len(names):
        raise InvalidInput(f"the engine takes {len(names)} inputs, {names}; given {len(arguments)}")
    named, others = {}, []
    for argument in arguments:
        name, equals, path = argument.partition("=")
        if equals and name in names:
            if name in named:
                raise InvalidInput(f"input {name!r} is given twice")
            named[name] = path
        else:
            others.append(argument)
    return [Path(named[name] if name in named else others.pop(0)) for name in names]


def _is_npy(path: Path) -> bool:
    return path.suffix.lower() == ".npy"


def _read_npy(path: Path) -> NDArray[Any]:
    try:
        return np.asarray(np.lib.format.open_memmap(path, mode="r"))
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror}") from None
    except Exception as error:  # numpy parses the header as Python, and lets its errors through
        raise InvalidInput(f"{path} is not a usable .npy file: {error}") from None


def _read_raw(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            raw = b"" if path.stat().st_size > MAX_FILE else file.read(MAX_FILE + 1)
            if max(len(raw), path.stat().st_size) > MAX_FILE:
                raise LimitExceeded(f"{path} is larger than the limit of {MAX_FILE} bytes")
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror}") from None
    return raw
