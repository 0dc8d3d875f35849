"""iceoryx2's request-response, blocking on events or polling. It is a transport and no more."""

import ctypes
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from time import sleep
from typing import Any

import iceoryx2 as iox2
from player import LARGEST, Call, Place, Prepare, play

SEATS = 4


def _services(place: Place) -> tuple[Any, Any, list[Any]]:
    """The requests, the event that wakes the server, and one that wakes each client."""
    config = iox2.config.default()
    config.global_cfg.root_path = iox2.Path.new(str(place.folder))
    config.global_cfg.prefix = iox2.FileName.new(place.folder.name)
    node = iox2.NodeBuilder.new().config(config).create(iox2.ServiceType.Ipc)

    def named(name: str) -> Any:
        return node.service_builder(iox2.ServiceName.new(f"{place.folder.name}/{name}"))

    requests = named("probe").request_response(iox2.Slice[ctypes.c_uint8], ctypes.c_uint8)
    events = [named(f"event{index}").event().open_or_create() for index in range(SEATS + 1)]
    return requests.request_header(ctypes.c_uint8).open_or_create(), events.pop(), events


def serve(place: Place) -> None:
    requests, asked, answered = _services(place)
    server, listener = requests.server_builder().create(), asked.listener_builder().create()
    notifiers = [event.notifier_builder().create() for event in answered]
    blocking = place.variant == "blocking"
    (place.folder / "ready").touch()
    byte_at = ctypes.c_uint8.from_address
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt, iox2.ListenerWaitError):
        while True:
            while (request := server.receive()) is not None:
                request.send_copy(byte_at(request.payload_ptr))
                if blocking:
                    notifiers[byte_at(request.user_header_ptr).value].notify()
                request.delete()
            if blocking:
                listener.blocking_wait()


@contextmanager
def connect(place: Place) -> Iterator[Prepare]:
    while not (place.folder / "ready").exists():
        sleep(0.05)
    requests, asked, answered = _services(place)
    client = requests.client_builder().initial_max_slice_len(LARGEST).create()
    notifier = asked.notifier_builder().create()
    listener = answered[place.seat].listener_builder().create()
    blocking = place.variant == "blocking"
    byte_at = ctypes.c_uint8.from_address

    def prepare(frame: bytes, copied: bool) -> Call:
        size, written = len(frame), len(frame) if copied else 1  # each loan may be other memory

        def call() -> int:
            request = client.loan_slice_uninit(size)
            ctypes.memmove(request.payload_ptr, frame, written)
            if blocking:
                byte_at(request.user_header_ptr).value = place.seat
            pending = request.assume_init().send()
            if blocking:
                notifier.notify()
            while (response := pending.receive()) is None:
                if blocking:
                    listener.blocking_wait()
            return byte_at(response.payload_ptr).value

        return call

    yield prepare


if __name__ == "__main__":
    play(serve, connect)
