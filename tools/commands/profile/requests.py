"""The requests of a profile, made as the engine's own SDK would make them."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from inferd.sdk import InvalidInput, Session, decode
from inferd.tools.commands.common import tasks
from inferd.tools.commands.common.inputs import made_up, read_request


class Sender(NamedTuple):
    send: Callable[[], object]  # one request, to its answer
    input: str  # for the reader
    made_up: bool = False


def sender(session: Session, inputs: Sequence[str]) -> Sender:
    plugin, random = session.info.plugin, np.random.default_rng(0)
    if task := tasks.of(plugin):
        if len(inputs) > 1:
            raise InvalidInput(f"{plugin} is profiled with one file, not {len(inputs)}")
        send, how = task.repeat(session, tasks.read(Path(inputs[0])) if inputs else None)
        return Sender(send, f"{inputs[0] if inputs else 'noise'}, {how}", not inputs)
    if not inputs and session.inputs:
        arrays = [made_up(spec, random) for spec in session.inputs]
        shapes = ", ".join(f"{each.dtype} {each.shape}" for each in arrays)
        return Sender(lambda: session.infer(*arrays), f"made-up {shapes}", True)
    names = ", ".join(inputs) or "an empty request"
    with read_request(session, inputs) as request:
        if session.inputs:
            values = [*map(_private, decode(request))]
            return Sender(lambda: session.infer(*values), names)
        data = bytes(request)
    return Sender(lambda: session.process(data).free(), names, not inputs)


def _private(value: Any) -> Any:
    """A caller's arrays are seldom in shared memory already, and copying them takes time."""
    if isinstance(value, dict):
        return {name: _private(each) for name, each in value.items()}
    return value.copy() if isinstance(value, np.ndarray) else value
