"""The least that a process boundary costs, to compare a call with.

Two bare Python processes have the inputs in shared memory, send a typed message each way, and make
the same call of the runtime as an engine does. They have no deadline, ownership or recovery.
"""

import mmap
import os
import select
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from time import monotonic
from typing import Any

import msgspec
import numpy as np
import zmq
from numpy.typing import NDArray

from inferd.tools.bench.runtimes import open_onnx, open_tflite

Arrays = Sequence[NDArray[Any]]

_pack = msgspec.msgpack.Encoder().encode
_read_call = msgspec.msgpack.Decoder(tuple[int, float]).decode
_read_reply = msgspec.msgpack.Decoder(tuple[int, list[bytes]]).decode


def in_process(model: Path) -> tuple[Callable[[Arrays], Arrays], Arrays]:
    """The model on its runtime, with one thread, and inputs for it."""
    random = np.random.default_rng(0)
    if model.suffix == ".onnx":
        session = open_onnx(model)
        names = [each.name for each in session.get_inputs()]
        silero = {  # its free sizes and its rate, which no file can tell
            "input": random.normal(0, 0.1, (1, 576)).astype("float32"),
            "state": np.zeros((2, 1, 128), "float32"),
            "sr": np.array(16000),
        }
        return lambda x: session.run(None, dict(zip(names, x))), [silero[name] for name in names]  # noqa: B905

    interpreter = open_tflite(model)
    given = interpreter.get_input_details()
    sources = [each["index"] for each in given]
    targets = [each["index"] for each in interpreter.get_output_details()]

    def run(inputs: Arrays) -> Arrays:
        for index, array in zip(sources, inputs):  # noqa: B905
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return [*map(interpreter.get_tensor, targets)]

    return run, [random.integers(0, 100, each["shape"]).astype(each["dtype"]) for each in given]


@contextmanager
def across(
    model: Path, channel: str, inputs: Arrays, outputs: Arrays
) -> Iterator[tuple[Callable[[], Arrays], int]]:
    """A call of the model in another process, and that process's id."""
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="inferd-"))
        memory = stack.enter_context(os.fdopen(os.memfd_create("floor"), "r+b"))
        memory.truncate(sum(64 + each.nbytes for each in inputs))
        near, far = map(stack.enter_context, socket.socketpair(type=socket.SOCK_SEQPACKET))
        fds, address = [memory.fileno(), far.fileno()], f"ipc://{folder}/floor"
        arguments = map(str, [model, address if channel == "zmq" else "", *fds])
        worker = subprocess.Popen([sys.executable, "-P", "-m", __name__, *arguments], pass_fds=fds)
        stack.enter_context(worker)
        stack.callback(worker.kill)
        far.close()
        if not near.recv(1):
            raise RuntimeError("the floor's worker did not start")
        send: Callable[[bytes], object] = near.send
        receive: Callable[..., bytes] = near.recv
        size = [32768]
        if channel == "zmq":
            dealer = stack.enter_context(stack.enter_context(zmq.Context()).socket(zmq.DEALER))
            dealer.linger = 0
            dealer.connect(address)
            send, receive, size = dealer.send, dealer.recv, []
        slots = list(zip(_slots(memory.fileno(), inputs), inputs, strict=True))
        shapes, dtypes = [each.shape for each in outputs], [each.dtype for each in outputs]
        array: Any = np.ndarray

        def call() -> Arrays:
            for slot, value in slots:
                slot[...] = value
            send(_pack((1, monotonic() + 30)))
            return [*map(array, shapes, dtypes, _read_reply(receive(*size))[1])]

        yield call, worker.pid


def _slots(fd: int, inputs: Arrays) -> Arrays:
    memory, offset, slots = mmap.mmap(fd, 0), 0, list[NDArray[Any]]()
    for each in inputs:
        slots.append(np.ndarray(each.shape, each.dtype, memory, offset))
        offset += each.nbytes + -each.nbytes % 64
    return slots


def _serve(model: str, address: str, memory_fd: str, link_fd: str) -> None:
    run, inputs = in_process(Path(model))
    slots, link = _slots(int(memory_fd), inputs), socket.socket(fileno=int(link_fd))

    def answer(message: bytes) -> bytes:
        number, deadline = _read_call(message)
        assert deadline > monotonic()
        return _pack((number, [*map(np.ndarray.tobytes, run(slots))]))

    if address:
        router = zmq.Context().socket(zmq.ROUTER)
        router.bind(address)
        link.send(b"!")
        while True:
            peer, message = router.recv(), router.recv()
            router.send(peer, zmq.SNDMORE)
            router.send(answer(message))
    poller = select.epoll()
    poller.register(link, select.EPOLLIN)
    link.send(b"!")
    while poller.poll():
        link.send(answer(link.recv(32768)))


if __name__ == "__main__":
    _serve(*sys.argv[1:])
