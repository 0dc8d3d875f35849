"""`inferd bridge frigate`: the other end of Frigate's `zmq` detector.

Frigate asks once whether its model is ready, and never detects if the answer is no. So the answer
is always yes. It then sends one frame at a time. If a frame has no answer after 200 ms, Frigate
counts it as empty, asks about its model again, and waits 30 s for that. While a worker is being
replaced, the bridge therefore holds the frame and does not answer it as empty: Frigate loses that
one and waits, instead of losing every frame until the worker is back. But Frigate's watchdog
restarts a detector whose call has lasted 10 s, and the new one may never get a frame. So no frame
is held for nearly that long.
"""

import math
import struct
import time
from collections import deque
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import click
import msgspec
import numpy as np
import zmq
from msgspec import Meta, Struct
from numpy.typing import NDArray

from inferd.runtime.shared.log import log, printable
from inferd.sdk import (
    ConfigError,
    DeadlineExceeded,
    InferdError,
    InvalidInput,
    ServiceDead,
    WorkerDied,
)
from inferd.sdk.vision import Frame
from inferd.tools.bridge.detecting import Detecting, time_until
from inferd.tools.bridge.running import free_path, until_stopped
from inferd.tools.commands.common import options

PATIENCE = 5.0  # seconds for a frame, and so the longest that a handshake waits
FIRST_LOAD = 20.0  # seconds; Frigate's first handshake waits 30, and no watchdog times it
ROWS = 20  # each is a class, a score, and top, left, bottom and right as fractions of the frame
NOTHING = bytes(ROWS * 6 * 4)
MAX_MESSAGE = 2**26
MAX_WAITING = 16  # frames; each of Frigate's detectors has one at most

_ROW = struct.Struct("6f")

Colours = Literal["rgb", "bgr"]


class Header(Struct):
    model_request: bool = False
    model_data: bool = False
    shape: Annotated[list[Annotated[int, Meta(ge=1, le=2**16)]], Meta(max_length=4)] | None = None
    dtype: Literal["uint8", "float32"] = "uint8"


class Waiting(NamedTuple):
    sender: list[bytes]
    frame: Frame
    deadline: float


class Bridge:
    def __init__(self, router: "zmq.Socket[bytes]", engine: Detecting, colours: Colours) -> None:
        self._router, self._engine, self._colours = router, engine, colours
        self._waiting = deque[Waiting]()
        self._complaint = ""

    def open(self) -> None:
        """A service that is not up yet is no error, but an engine that is no detector is."""
        try:
            self._engine.detector(time.monotonic() + FIRST_LOAD)
        except (ServiceDead, DeadlineExceeded) as error:
            self._complain(error)

    def serve(self, stopped: int) -> None:
        """Serve until the descriptor `stopped` is readable."""
        poller = zmq.Poller()
        poller.register(self._router, zmq.POLLIN)
        poller.register(stopped, zmq.POLLIN)
        while True:
            # Handshakes come before frames. The bound keeps a flood from starving the frames.
            for _ in range(4 * MAX_WAITING):
                if not (ready := dict(poller.poll(0 if self._waiting else None))):
                    break
                if stopped in ready:
                    return
                self._take(self._router.recv_multipart(copy=False))
            if self._waiting:
                sender, frame, deadline = self._waiting.popleft()
                self._send(sender, self._rows(frame, deadline))

    def _take(self, message: list[zmq.Frame]) -> None:
        sizes = [*map(len, message)]
        body = sizes.index(0) + 1 if 0 in sizes else 1  # a REQ socket sends an empty delimiter
        sender, parts = [it.bytes for it in message[:body]], [it.buffer for it in message[body:]]
        answer: dict[str, object]
        try:
            header = msgspec.json.decode(parts[0] if parts else b"", type=Header)
            if header.model_request:
                answer = {"model_available": True, "model_loaded": True}
            elif header.model_data:
                answer = {"model_saved": False, "model_loaded": True}
            else:
                frame = _frame(header, parts[1:], self._colours)
                self._waiting.append(Waiting(sender, frame, time.monotonic() + PATIENCE))
                if len(self._waiting) > MAX_WAITING:
                    self._send(self._waiting.popleft().sender, NOTHING)
                return
        except (msgspec.DecodeError, UnicodeError, RecursionError, InvalidInput) as error:
            self._complain(f"bad message: {error}")
            answer = {"error": str(error)[:200]}
        self._send(sender, msgspec.json.encode(answer))

    def _send(self, sender: list[bytes], answer: bytes) -> None:
        for part in sender:
            self._router.send(part, zmq.SNDMORE)
        self._router.send(answer)

    def _rows(self, frame: Frame, deadline: float) -> bytes:
        for _ in range(3):  # a frame that itself kills workers gets no more
            try:
                detector = self._engine.detector(deadline)
                found = detector.detect(frame, time_until(deadline), max_results=ROWS)
            except ConfigError:
                raise  # the private service is gone for good, and whoever started us must know
            except InferdError as error:
                self._complain(error)
                if isinstance(error, WorkerDied | ServiceDead):
                    continue
                break
            self._complaint, width, height = "", frame.width, frame.height
            rows = [
                _ROW.pack(number, score, top / height, left / width, bottom / height, right / width)
                for _, score, number, (left, top, right, bottom) in found
            ]
            return b"".join(rows).ljust(len(NOTHING), b"\0")
        return NOTHING

    def _complain(self, problem: object) -> None:
        """Once, and not for every frame."""
        if (text := str(problem)[:500]) != self._complaint:
            self._complaint = text
            log.warning("%s", text)


def _frame(header: Header, parts: list[memoryview], colours: Colours) -> Frame:
    """In any of the forms that Frigate's `input_tensor` and `input_dtype` can ask for."""
    shape, dtype = header.shape or [], np.dtype(header.dtype)
    if len(parts) != 1 or len(parts[0]) != math.prod(shape) * dtype.itemsize:
        raise InvalidInput(f"a frame is a header and the bytes of {dtype} in the shape {shape}")
    pixels = np.frombuffer(parts[0], dtype).reshape(shape)
    pixels = _bytes_of(pixels) if dtype.kind == "f" else pixels
    match shape:
        case [1, height, width, 3] | [height, width, 1, 3] | [height, width, 3, 1]:
            pixels = pixels.reshape(height, width, 3)
        case [1, 3, height, width]:
            pixels = np.stack(list(pixels[0]), axis=-1)  # several times as fast as transposing
        case _:
            raise InvalidInput(f"the shape {shape} is not that of one picture with three colours")
    return Frame(pixels, colours, width, height)


def _bytes_of(floats: NDArray[np.float32]) -> NDArray[np.uint8]:
    if not 0 <= floats.min() <= (brightest := floats.max()) <= 255:
        raise InvalidInput("a frame of floats goes from 0 to 1, or from 0 to 255")
    # `float_denorm` has whole numbers, so with none above 1 it would be all but black.
    scaled = floats * np.float32(255 if brightest <= 1 else 1)
    return np.asarray(np.rint(scaled, out=scaled), np.uint8)


def _bind(router: "zmq.Socket[bytes]", endpoint: str, stack: ExitStack) -> None:
    """ZeroMQ would delete whatever is at an ipc path, be it a file or another program's socket."""
    path = Path(endpoint.removeprefix("ipc://"))
    named = endpoint.startswith("ipc://") and not endpoint.startswith(("ipc://@", "ipc://*"))
    try:
        if named:
            free_path(path)
        router.bind(endpoint)
    except (zmq.ZMQError, OSError) as error:
        raise InvalidInput(f"cannot listen on {endpoint}: {error.strerror}") from None
    if named:
        stack.callback(path.unlink, missing_ok=True)


@click.command()
@click.argument("engine")
@click.option(
    "--endpoint",
    required=True,
    help="Where to listen, such as ipc:///run/inferd-frigate/detector or tcp://127.0.0.1:5555.",
)
@click.option(
    "--pixel-format",
    type=click.Choice(["rgb", "bgr"]),
    default="rgb",
    show_default=True,
    help="Frigate's input_pixel_format.",
)
@options.config
@options.folder
def command(
    engine: str, endpoint: str, pixel_format: Colours, config: str | None, folder: str | None
) -> None:
    """Serve an object-detection engine to Frigate's zmq detector.

    With --config, the engine gets a private service.
    """
    with until_stopped("frigate") as stopped, ExitStack() as stack:
        router = stack.enter_context(stack.enter_context(zmq.Context()).socket(zmq.ROUTER))
        router.linger, router.maxmsgsize, router.rcvhwm = 0, MAX_MESSAGE, 2
        _bind(router, endpoint, stack)
        detecting = stack.enter_context(closing(Detecting(engine, folder, config)))
        bridge = Bridge(router, detecting, pixel_format)
        bridge.open()
        click.echo(f"listening on {printable(router.getsockopt_string(zmq.LAST_ENDPOINT))}")
        bridge.serve(stopped)
