"""From input files to what an engine takes."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferd.sdk import Client, DataInfo, InvalidInput, Session, TensorSpec
from inferd.tools.commands.common import tasks
from inferd.tools.commands.common.files import is_npy, read_npy, read_raw

MAX_MADE_UP = 2**26  # elements of one input


def read_request(session: Session, arguments: Sequence[str]) -> DataInfo:
    """Each argument is a path, or NAME=PATH for one of the engine's inputs."""
    client: Client = session.client
    if session.inputs or session.info.plugin == "model":
        specs = {spec.name: spec for spec in session.inputs}
        arrays = {
            name: read_tensor(path, specs[name]) if name in specs else read_npy(path)
            for name, path in _match([*specs], arguments, session.info.plugin == "model").items()
        }
        values = map(arrays.get, specs) if arrays.keys() == specs.keys() else [arrays]
        return client.encode(*values)
    files = [read_npy(p) if is_npy(p) else read_raw(p) for p in map(Path, arguments)] or [b""]
    if len(files) == 1 and isinstance(raw := files[0], bytes):
        request = client.alloc(len(raw))
        request.data[:] = raw
        return request
    return client.encode(*files)


def paths_in(arguments: Sequence[str]) -> list[str]:
    """All that the arguments of `read_request` may name, whatever the engine's inputs are."""
    return [*arguments, *(each.partition("=")[2] for each in arguments)]


def read_tensor(path: Path, spec: TensorSpec) -> NDArray[Any]:
    """A .npy file as it is. Any other holds raw elements, in this machine's byte order."""
    if is_npy(path):
        return read_npy(path)
    if plugin := next(iter(tasks.taking(path)), None):
        raise InvalidInput(f'{path} is not a tensor; give it to an engine with plugin = "{plugin}"')
    raw, dtype, shape = read_raw(path), np.dtype(spec.dtype), spec.shape
    if shape is None and len(raw) == dtype.itemsize:  # older TFLite files do not mark scalars
        shape = ()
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


def made_up(spec: TensorSpec, random: np.random.Generator) -> NDArray[Any]:
    """Wide integers are usually indices or masks, for which a one will do."""
    shape = [1 if size is None else size for size in spec.shape or ()]
    unusable = spec.shape is None or spec.dtype in ("bytes", "str", "object")
    if unusable or np.prod(shape, dtype=float) > MAX_MADE_UP:
        raise InvalidInput(f"the input {spec.name!r} cannot be made up; give it as a .npy file")
    dtype = np.dtype(spec.dtype)
    if dtype.kind in "fc":
        return np.asarray(random.random(shape, np.float32), dtype)
    if dtype.name in ("int8", "uint8"):
        return np.asarray(random.integers(0, 256, shape, np.uint8)).view(dtype)
    return np.ones(shape, dtype)


def _match(names: Sequence[str], arguments: Sequence[str], is_model: bool) -> dict[str, Path]:
    """A model says itself which inputs may be left out, and which further ones have defaults."""
    named, others = {}, []
    for argument in arguments:
        name, equals, path = argument.partition("=")
        if equals and (name in names or (is_model and not Path(argument).exists())):
            if name in named:
                raise InvalidInput(f"input {name!r} is given twice")
            named[name] = path
        else:
            others.append(argument)
    rest = [name for name in names if name not in named]
    if len(others) > len(rest) or (len(others) < len(rest) and not (is_model and arguments)):
        raise InvalidInput(f"the engine takes {len(names)} inputs, {names}; given {len(arguments)}")
    named.update(zip(rest, others, strict=False))
    return {name: Path(path) for name, path in named.items()}
