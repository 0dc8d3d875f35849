"""mosec, with a route and a worker for each model, and tensors in MessagePack.

The client is `http.client` on a kept-alive connection, which is quicker than the manual's httpx.
The variant "fork" shares the runtimes among workers, by a setting that the manual warns against.
"""

import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any

import models
import numpy as np
from models import Run, Tensors
from mosec import Runtime, Server, Worker
from msgspec import msgpack
from player import TIMEOUT, Place, play


def pack(tensors: Tensors) -> bytes:
    return msgpack.encode([(each.dtype.str, each.shape, each.data) for each in tensors])


def unpack(data: bytes) -> Tensors:
    return [np.ndarray(shape, dtype, raw) for dtype, shape, raw in msgpack.decode(data)]


class Model(Worker):
    serialize, deserialize = staticmethod(pack), staticmethod(unpack)

    def __init__(self) -> None:
        super().__init__()
        self._run = models.load(Path(os.environ["MODEL"]))

    def forward(self, data: Any) -> Any:
        return models.run_together(self._run, data) if self.max_batch_size > 1 else self._run(data)


def serve(place: Place) -> None:
    sys.argv[1:] = ["--address=127.0.0.1", f"--port={place.port}", "--log-level=error"]
    sys.argv += [f"--path={place.folder / 'mosec'}"]
    settings = {"max_batch_size": place.batch}
    if place.variant == "fork":
        settings["start_method"] = "fork"
        for runtime in ("ai_edge_litert.interpreter", "onnxruntime"):
            importlib.import_module(runtime)
    routes = {
        f"/{file.stem}": [Runtime(Model, env=[{"MODEL": str(file)}], **settings)]
        for file in place.files
    }
    server = Server()
    server.register_runtime(routes)
    server.run()


@contextmanager
def connect(place: Place, file: Path) -> Iterator[Run]:
    route = f"/{file.stem}"
    with closing(HTTPConnection("127.0.0.1", place.port, TIMEOUT)) as http:

        def call(inputs: Tensors) -> Tensors:
            try:
                http.request("POST", route, pack(inputs))
                response = http.getresponse()
                body = response.read()
            except OSError:
                http.close()  # so that the next call connects again
                raise
            if response.status != 200:
                raise HTTPException(response.status, body)
            return unpack(body)

        yield call


if __name__ == "__main__":
    play(serve, connect, (OSError, HTTPException))
