"""iceoryx2's request-response, blocking on events or polling. It is a transport and no more.

It plays only the trivial case, and with bare bytes, since it knows nothing of tensors.
"""

import ctypes
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import iceoryx2 as iox2
import models
import numpy as np
from models import Run, Tensors
from player import Place, play


def _services(place: Place) -> tuple[Any, ...]:
    """The requests, the event that wakes the server, and one that wakes the client."""
    config = iox2.config.default()
    config.global_cfg.root_path = iox2.Path.new(str(place.folder))
    config.global_cfg.prefix = iox2.FileName.new(place.folder.name)
    node = iox2.NodeBuilder.new().config(config).create(iox2.ServiceType.Ipc)

    def named(name: str) -> Any:
        return node.service_builder(iox2.ServiceName.new(f"{place.folder.name}/{name}"))

    requests = named("trivial").request_response(iox2.Slice[ctypes.c_uint8], ctypes.c_uint8)
    builders = requests, named("asked").event(), named("answered").event()
    return tuple(each.open_or_create() for each in builders)


def serve(place: Place) -> None:
    requests, asked, answered = _services(place)
    server, listener = requests.server_builder().create(), asked.listener_builder().create()
    notifier = answered.notifier_builder().create()
    blocking = place.variant == "blocking"
    (place.folder / "ready").touch()
    byte_at = ctypes.c_uint8.from_address
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt, iox2.ListenerWaitError):
        while True:
            while (request := server.receive()) is not None:
                request.send_copy(byte_at(request.payload_ptr))
                if blocking:
                    notifier.notify()
                request.delete()
            if blocking:
                listener.blocking_wait()


@contextmanager
def connect(place: Place, file: Path) -> Iterator[Run]:
    (place.folder / "ready").stat()
    requests, asked, answered = _services(place)
    size = models.cases(file)[0][0][0].nbytes
    client = requests.client_builder().initial_max_slice_len(size).create()
    notifier, listener = asked.notifier_builder().create(), answered.listener_builder().create()
    blocking = place.variant == "blocking"

    def call(inputs: Tensors) -> Tensors:
        request = client.loan_slice_uninit(size)
        ctypes.memmove(request.payload_ptr, inputs[0].ctypes.data, size)
        pending = request.assume_init().send()
        if blocking:
            notifier.notify()
        while (response := pending.receive()) is None:
            if blocking:
                listener.blocking_wait()
        return [np.frombuffer(ctypes.string_at(response.payload_ptr, 1), np.uint8)]

    yield call


if __name__ == "__main__":
    play(serve, connect, (FileNotFoundError,))
