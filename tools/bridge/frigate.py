"""`inferd bridge frigate`: the other end of Frigate's `zmq` detector.

Frigate asks once whether its model is ready, and never detects if the answer is no. So the answer
is always yes. It then sends one frame at a time. If a frame has no answer after 200 ms, Frigate
counts it as empty, asks about its model again, and waits 30 s for that. While a worker is being
replaced, the bridge therefore holds the frame and does not answer it as empty: Frigate loses that
one and waits, instead of losing every frame until the worker is back.
"""

import math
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

from inferd.runtime.shared.log import log, printable
from inferd.sdk import (
    Client,
    DeadlineExceeded,
    InferdError,
    InvalidInput,
    Service,
    ServiceDead,
    WorkerDied,
)
from inferd.sdk.vision import Frame, ObjectDetector
from inferd.tools.bridge.running import free_path, until_stopped
from inferd.tools.commands.common import options

PATIENCE = 20.0  # for a frame, and so the longest that a handshake waits
ROWS = 20  # each is a class, a score, and top, left, bottom and right as fractions of the frame
NOTHING = bytes(ROWS * 6 * 4)
MAX_MESSAGE = 2**26
MAX_WAITING = 16  # frames; each of Frigate's detectors has one at most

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
    def __init__(
        self, router: "zmq.Socket[bytes]", client: Client, engine: str, colours: Colours
    ) -> None:
        self._router, self._client, self._engine, self._colours = router, client, engine, colours
        self._detector: ObjectDetector | None = None
        self._waiting = deque[Waiting]()
        self._complaint = ""

    def open(self) -> None:
        """A service that is not up yet is no error, but an engine that is no detector is."""
        try:
            self._detector = ObjectDetector(self._engine, client=self._client)
        except (ServiceDead, DeadlineExceeded) as error:
            self._complain(error)

    def serve(self) -> None:
        while True:
            # Handshakes come before frames. The bound keeps a flood from starving the frames.
            for _ in range(4 * MAX_WAITING):
                if not self._router.poll(0 if self._waiting else None):
                    break
                self._take(self._router.recv_multipart())
            if self._waiting:
                sender, frame, deadline = self._waiting.popleft()
                self._router.send_multipart([*sender, self._rows(frame, deadline)])

    def close(self) -> None:
        if self._detector:
            self._detector.close()

    def _take(self, message: list[bytes]) -> None:
        body = message.index(b"") + 1 if b"" in message else 1  # a REQ socket sends that delimiter
        sender, parts = message[:body], message[body:]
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
                    self._router.send_multipart([*self._waiting.popleft().sender, NOTHING])
                return
        except (msgspec.DecodeError, UnicodeError, RecursionError, InvalidInput) as error:
            self._complain(f"bad message: {error}")
            answer = {"error": str(error)[:200]}
        self._router.send_multipart([*sender, msgspec.json.encode(answer)])

    def _rows(self, frame: Frame, deadline: float) -> bytes:
        for _ in range(3):  # a frame that itself kills workers gets no more
            self._client.timeout = max(deadline - time.monotonic(), 0)
            try:
                self._detector = self._detector or ObjectDetector(self._engine, client=self._client)
                found = self._detector.detect(frame, max_results=ROWS)
            except InferdError as error:
                self._complain(error)
                if isinstance(error, WorkerDied | ServiceDead):
                    continue
                break
            self._complaint = ""
            rows, width, height = np.zeros((ROWS, 6), np.float32), frame.width, frame.height
            for row, (_, score, number, (x0, y0, x1, y1)) in zip(rows, found, strict=False):
                row[:] = number, score, y0 / height, x0 / width, y1 / height, x1 / width
            return rows.tobytes()
        return NOTHING

    def _complain(self, problem: object) -> None:
        """Once, and not for every frame."""
        if (text := str(problem)[:500]) != self._complaint:
            self._complaint = text
            log.warning("%s", text)


def _frame(header: Header, parts: list[bytes], colours: Colours) -> Frame:
    """In any of the forms that Frigate's `input_tensor` and `input_dtype` can ask for."""
    shape, dtype = header.shape or [], np.dtype(header.dtype)
    if len(parts) != 1 or len(parts[0]) != math.prod(shape) * dtype.itemsize:
        raise InvalidInput(f"a frame is a header and the bytes of {dtype} in the shape {shape}")
    pixels = np.frombuffer(parts[0], dtype).reshape(shape)
    match shape:
        case [1, height, width, 3] | [height, width, 1, 3] | [height, width, 3, 1]:
            pixels = pixels.reshape(height, width, 3)
        case [1, 3, _, _]:
            pixels = pixels[0].transpose(1, 2, 0)
        case _:
            raise InvalidInput(f"the shape {shape} is not that of one picture with three colours")
    if dtype.kind == "f":
        if not 0 <= pixels.min() <= pixels.max() <= 255:
            raise InvalidInput("a frame of floats goes from 0 to 1, or from 0 to 255")
        # `float_denorm` has whole numbers, so with none above 1 it would be all but black.
        pixels = np.rint(pixels * 255 if pixels.max() <= 1 else pixels).astype(np.uint8)
    return Frame(np.ascontiguousarray(pixels), colours, pixels.shape[1], pixels.shape[0])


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
    help="Where to listen, such as ipc:///tmp/cache/zmq_detector or tcp://127.0.0.1:5555.",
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
    with until_stopped("frigate"), ExitStack() as stack:
        router = stack.enter_context(stack.enter_context(zmq.Context()).socket(zmq.ROUTER))
        router.linger, router.maxmsgsize, router.rcvhwm = 0, MAX_MESSAGE, 2
        _bind(router, endpoint, stack)
        if config:
            folder = str(stack.enter_context(Service(config=config)).dir)
        client = stack.enter_context(Client(folder, timeout=PATIENCE))
        bridge = stack.enter_context(closing(Bridge(router, client, engine, pixel_format)))
        bridge.open()
        click.echo(f"listening on {printable(router.getsockopt_string(zmq.LAST_ENDPOINT))}")
        bridge.serve()
