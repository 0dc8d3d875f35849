"""mosec, with raw bytes over a kept-alive HTTP connection. It has no way to send in place."""

import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from time import sleep

from mosec import Server, Worker
from player import Call, Place, Prepare, play


class Probe(Worker):
    def deserialize(self, data: bytes) -> bytes:
        return data

    def forward(self, data: bytes) -> bytes:
        return data[:1]

    def serialize(self, data: bytes) -> bytes:
        return data


def serve(place: Place) -> None:
    sys.argv[1:] = ["--address=127.0.0.1", f"--port={place.port}", "--log-level=error"]
    sys.argv += [f"--path={place.folder / 'mosec'}", "--timeout=30000"]
    server = Server()
    server.append_worker(Probe)
    server.run()


@contextmanager
def connect(place: Place) -> Iterator[Prepare]:
    with closing(HTTPConnection("127.0.0.1", place.port)) as http:

        def prepare(frame: bytes, copied: bool) -> Call:
            def call() -> int:
                http.request("POST", "/inference", frame)
                return http.getresponse().read()[0]

            return call

        while True:
            with suppress(ConnectionError):
                if prepare(b"\1", True)() == 1:
                    break
            http.close()
            sleep(0.05)
        yield prepare


if __name__ == "__main__":
    play(serve, connect)
