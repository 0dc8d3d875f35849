"""A plugin with next to no work of its own, for measuring and stressing the service."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from time import thread_time

from inferd.sdk.plugin import Context, Plugin, Request, Response, plugin_interface_impl

FIRST_BYTE, ECHO, CHECKSUM = range(3)


@plugin_interface_impl(name="probe", version=1, api="1.0")
class Probe(Plugin):
    """Answers with its input's first byte, all of it or its CRC-32, as the operation says.

    A stream gives the input back in pieces, whose length is the operation.
    """

    stateless = True

    @dataclass
    class Options:
        work: float = 0.0  # seconds of CPU time to spend on each request or chunk

    def load(self, context: Context) -> None:
        self._work: float = context.options.work

    def sync_process(self, request: Request) -> Response:
        if self._work:
            self._spend_time()
        if request.operation == FIRST_BYTE:
            return Response(bytes(request.msg.data[:1]))
        if request.operation == ECHO:
            return Response(request.msg)
        return Response(zlib.crc32(request.msg.data).to_bytes(4, "little"))

    def stream_process(self, request: Request) -> Iterator[Response]:
        length = max(request.operation, 1)
        for start in range(0, request.msg.length, length):
            self._spend_time()
            yield Response(request.msg.data[start : start + length])

    def _spend_time(self) -> None:
        until = thread_time() + self._work
        while thread_time() < until:
            pass
