"""inferd, on the channel that the variant names."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from player import LARGEST, Call, Place, Prepare, play

from inferd.sdk import Client


def serve(place: Place) -> None:
    config = place.folder / "inferd.toml"
    config.write_text('[engines.probe]\nplugin = "probe"\n')
    arguments = ["serve", "--config", config, "--dir", place.folder / "run"]
    os.execv(sys.executable, [sys.executable, "-m", "inferd.tools", *arguments])


@contextmanager
def connect(place: Place) -> Iterator[Prepare]:
    with (
        Client(place.folder / "run") as client,
        client.prepare("probe", channel="lane" if place.variant == "lane" else "zmq") as session,
        client.alloc(LARGEST) as region,
    ):

        def prepare(frame: bytes, copied: bool) -> Call:
            buffer = region.view(0, len(frame))
            memory = buffer.data
            memory[:] = frame

            def call() -> int:
                if copied:
                    memory[:] = frame
                result = session.process(buffer)
                answer = result.data[0]
                result.free()
                return answer

            return call

        yield prepare


if __name__ == "__main__":
    play(serve, connect)
