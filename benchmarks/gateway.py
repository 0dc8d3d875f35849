"""The gateway with JSON, against Starlette, msgspec and LiteRT in one process.

The caller sends a ready body on an open connection, and decodes no answer while it is timed.
"""

import http.client
import re
import socket
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import msgspec
import numpy as np
import uvicorn
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

from inferd.sdk import Service
from inferd.tools.bench.measure import Figure, Settings, helper, take_turns
from inferd.tools.bench.runtimes import open_tflite
from inferd.tools.gateway.tensors import datatype
from tests.support.tflite import add_constant

_PLAIN = "import sys, benchmarks.gateway as it; it.serve_plainly(sys.argv[1])"
_GATEWAY = (
    "import os, sys; os.dup2(1, 2); os.environ['INFERD_LOG'] = 'info'\n"
    "from inferd.tools.cli import main; main(['gateway', '--port=0', '--dir', sys.argv[1]])"
)


def measure(settings: Settings) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory(prefix="inferd-bench-") as folder:
        for width in (16, 10_000, 150_528):
            model = add_constant(Path(folder, "add.tflite"), width=width)
            yield _compare(f"{width:,} floats each way", model, settings)
    if settings.model is not None:
        yield _compare(settings.model.stem, settings.model, settings)


def _compare(title: str, model: Path, settings: Settings) -> Figure:
    (given,) = open_tflite(model).get_input_details()
    values = (np.random.default_rng(0).random(given["shape"]) * 100).astype(given["dtype"])
    with ExitStack() as stack:
        service = stack.enter_context(Service(config={"engines": {"it": {"model": model}}}))
        search = f"import sys; sys.path.insert(0, {str(Path(__file__).parents[1])!r}); "
        ours = _caller(stack.enter_context(helper(_GATEWAY, service.dir)), stack)
        plain = _caller(stack.enter_context(helper(search + _PLAIN, model)), stack)
        (tensor,) = msgspec.json.decode(ours("GET", "/v2/models/it"))["inputs"]
        tensor |= {"shape": values.shape, "data": values.ravel().tolist()}
        request = "POST", "/v2/models/it/infer", msgspec.json.encode({"inputs": [tensor]})
        calls = {"ours": partial(ours, *request), "plain": partial(plain, *request)}
        first, second = (msgspec.json.decode(call())["outputs"][0] for call in calls.values())
        assert first["data"] == second["data"], "the answers differ"
        times = take_turns(calls, settings.count(6), max(2, min(50, 500_000 // values.size)))
    against = ("Starlette, msgspec and LiteRT", times["plain"])
    return times["ours"].figure(f"JSON over HTTP, {title}", against)


def _caller(server: "subprocess.Popen[str]", stack: ExitStack) -> Callable[..., bytes]:
    port = int(re.search(r"127\.0\.0\.1:(\d+)", server.stdout.readline())[1])
    connection = stack.enter_context(closing(http.client.HTTPConnection("127.0.0.1", port)))

    def call(*request: object) -> bytes:
        connection.request(*request)
        response = connection.getresponse()
        answer = response.read()
        assert response.status == 200, answer
        return answer

    return call


def serve_plainly(model: str) -> None:
    """What an engineer writes by hand for one model, with no limits and no recovery."""
    interpreter = open_tflite(Path(model))
    (given,), outputs = interpreter.get_input_details(), interpreter.get_output_details()
    number = float if np.dtype(given["dtype"]).kind == "f" else int
    tensor = msgspec.defstruct("Tensor", [("shape", list[int]), ("data", list[number])])
    decode = msgspec.json.Decoder(msgspec.defstruct("Body", [("inputs", list[tensor])])).decode
    heads = [{"name": each["name"], "datatype": datatype(each["dtype"])} for each in outputs]

    async def infer(request):
        (x,) = decode(await request.body()).inputs
        interpreter.set_tensor(given["index"], np.array(x.data, given["dtype"]).reshape(x.shape))
        interpreter.invoke()
        arrays = (interpreter.get_tensor(each["index"]) for each in outputs)
        answers = [
            {**head, "shape": array.shape, "data": array.ravel().tolist()}
            for head, array in zip(heads, arrays, strict=True)
        ]
        return Response(msgspec.json.encode({"outputs": answers}), media_type="application/json")

    app = Starlette(routes=[Route("/v2/models/it/infer", infer, methods=["POST"])])
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    print("{}:{}".format(*listener.getsockname()), flush=True)
    uvicorn.Server(uvicorn.Config(app, http="h11", log_level="warning")).run([listener])
