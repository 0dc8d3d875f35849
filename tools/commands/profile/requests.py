"""The requests of a profile, made as the engine's own SDK would make them."""

import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from inferd.sdk import InvalidInput, Session, decode, kws, vision
from inferd.sdk.kws._audio import Converter
from inferd.sdk.kws._sound_files import read_audio
from inferd.tools.commands.common import media
from inferd.tools.commands.common.inputs import is_npy, made_up, read_npy, read_request

FRAME = (480, 640, 3)
_MOST_PIECES = 64  # of a sound file


class Sender(NamedTuple):
    send: Callable[[], object]  # one request, to its answer
    input: str  # for the reader
    made_up: bool = False


def sender(session: Session, inputs: Sequence[str]) -> Sender:
    plugin, random = session.info.plugin, np.random.default_rng(0)
    if plugin in media.PLUGINS and len(inputs) > 1:
        raise InvalidInput(f"{plugin} is profiled with one file, not {len(inputs)}")
    if plugin == kws.PLUGIN:
        return _audio(session, inputs, random)
    if plugin in media.PLUGINS:
        return _picture(session, inputs, random)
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


def _picture(session: Session, inputs: Sequence[str], random: np.random.Generator) -> Sender:
    if inputs:
        path = Path(inputs[0])
        frame = vision.to_frame(np.array(read_npy(path)) if is_npy(path) else path)
    else:
        frame = vision.to_frame(random.integers(0, 256, FRAME, np.uint8))
    name = f"{inputs[0] if inputs else 'noise'}, as a frame of {frame.width} x {frame.height}"
    return Sender(lambda: session.infer(*frame.values()), name, not inputs)


def _audio(session: Session, inputs: Sequence[str], random: np.random.Generator) -> Sender:
    """A stream that goes round and round, a hop at a time."""
    rate, hop, *_ = decode(session.prepared)
    if inputs:
        if (samples := media.bare_samples(Path(inputs[0]))) is None:
            pieces = read_audio(Path(inputs[0]), rate)
        else:
            pieces = Converter(rate, 1, rate).convert(samples)
        pcm = b"".join(itertools.islice(pieces, _MOST_PIECES))
    else:
        pcm = random.integers(-3000, 3000, max(rate, hop), np.int16).tobytes()
    size = 2 * hop
    if len(pcm) < size:
        raise InvalidInput(f"{inputs[0]} is shorter than one hop of {hop} samples")
    hops = itertools.cycle(pcm[at : at + size] for at in range(0, len(pcm) - size + 1, size))
    operations = itertools.chain([kws.BEGIN], itertools.repeat(0))
    name = f"{inputs[0] if inputs else 'noise'}, in hops of {1000 * hop / rate:g} ms"
    return Sender(
        lambda: session.process(next(hops), operation=next(operations)).free(), name, not inputs
    )
