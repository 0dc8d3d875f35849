"""inferd through `infer`, on the channel that the variant names, or with one "shared" worker."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from models import Run, Tensors
from player import TIMEOUT, Place, play

from inferd.sdk import Client, WorkerDied

PLUGIN = """
from inferd.sdk.plugin import Plugin, Response, decode, plugin_interface_impl

@plugin_interface_impl(name="trivial", version=1, api="1.0")
class Trivial(Plugin):
    stateless = True

    def sync_process(self, request):
        (frame,) = decode(request.msg)
        return Response(request.encode(frame[:1]))
"""


def serve(place: Place) -> None:
    (place.folder / "plugins").mkdir()
    lines = ['plugin_path = ["plugins"]']
    for file in place.files:
        lines += [f"[engines.{file.stem}]", "preload = true"]
        if place.variant == "shared":
            lines += ['process = "all"']
        if file.suffix:
            lines += [f"model = {json.dumps(str(file))}", f"max_batch = {place.batch}"]
        else:
            lines += ['plugin = "trivial"']
            (place.folder / "plugins/trivial.py").write_text(PLUGIN)
    (config := place.folder / "inferd.toml").write_text("\n".join(lines))
    arguments = ["serve", "--config", config, "--dir", place.folder / "run"]
    os.execv(sys.executable, [sys.executable, "-P", "-m", "inferd.tools", *arguments])


@contextmanager
def connect(place: Place, file: Path) -> Iterator[Run]:
    channel = "lane" if place.variant == "lane" else "zmq"
    with (
        Client(place.folder / "run", timeout=TIMEOUT) as client,
        client.prepare(file.stem, channel=channel, timeout=60) as session,
    ):

        def call(inputs: Tensors) -> Tensors:
            outputs = session.infer(*inputs)
            return outputs if isinstance(outputs, tuple) else (outputs,)

        yield call


if __name__ == "__main__":
    play(serve, connect, (WorkerDied,))
