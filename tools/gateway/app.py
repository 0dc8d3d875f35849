"""The gateway's endpoints."""

import asyncio
import json
import signal
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager
from functools import partial
from importlib import metadata
from pathlib import PurePath
from time import monotonic
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from inferd import sdk
from inferd.runtime.shared.log import log, start_logging
from inferd.tools.gateway import guard, metrics, tensors
from inferd.tools.gateway.abandoning import to_its_end, unless_abandoned
from inferd.tools.gateway.connections import Connection, most_connections
from inferd.tools.gateway.engines import Engines, Status, served
from inferd.tools.gateway.generate import Generation, event
from inferd.tools.gateway.lists import PIECE
from inferd.tools.gateway.protocol import JSON_LENGTH, Inference

KEEP_ALIVE = 120  # seconds; a load balancer must be the one that closes an idle connection

_BULK = 2**18  # bytes that take a few milliseconds, and so are worth the way to a thread
_USABLE = ("ready", "idle")  # an idle engine starts on its next request
_PLATFORMS = {".onnx": "onnx_onnxv1", ".ort": "onnx_onnxv1", ".tflite": "tensorflow_lite"}
_EVENTS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
_CODES: dict[type[Exception], int] = {
    sdk.InvalidInput: 400,
    sdk.AccessDenied: 403,
    sdk.EngineNotFound: 404,
    ClientDisconnect: 499,  # which only the metrics see
    sdk.LimitExceeded: 503,
    sdk.LoadFailed: 503,
    sdk.QueueFull: 503,
    sdk.ServiceDead: 503,
    sdk.StateLost: 503,
    sdk.WorkerDied: 503,
    sdk.DeadlineExceeded: 504,
}


class Gateway:
    def __init__(self, client: sdk.Client, max_body: int, priority: int) -> None:
        self._client = client
        self._max_body = max_body
        self._engines = Engines(client, priority)
        self._memory = guard.Memory(max_body)
        self._bodies = guard.Bodies(max_body, client.timeout, self._memory)
        self._bulk_turn = asyncio.Lock()
        self._metrics = metrics.Metrics()
        self._version = metadata.version("inferd")

    def serve(self, listener: socket.socket, token: str | None) -> None:
        """Until SIGTERM or Ctrl-C, and then until the accepted requests are answered."""
        routes = self._routes()

        async def app(scope: Scope, receive: Receive, send: Send) -> None:
            async def counted(message: Message) -> None:
                if message["type"] == "http.response.start":
                    self._metrics.responses.labels(message["status"]).inc()
                await send(message)

            refusal = guard.refusal(Headers(scope=scope), token)
            holder = scope["holder"] = object()
            try:
                await (_failure(refusal) if refusal else routes)(scope, receive, counted)
            finally:
                self._memory.release(holder)

        Connection.read_time = self._client.timeout
        config = uvicorn.Config(
            app,
            http=Connection,
            backlog=max(most_connections() // 2, 1),  # asyncio accepts this many at a time
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE,
            timeout_graceful_shutdown=int(self._client.timeout) + 1,
        )
        server = _Server(config)
        for number in (signal.SIGINT, signal.SIGTERM):  # uvicorn raises it again when it is done
            signal.signal(number, server.handle_exit)
        start_logging("gateway")
        host, port = listener.getsockname()[:2]
        log.info("listening on http://%s:%d", f"[{host}]" if ":" in host else host, port)
        server.run([listener])

    def _routes(self) -> Starlette:
        routes = []
        for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
            routes += [
                Route(f"{model}/infer", self._infer, methods=["POST"]),
                Route(f"{model}/generate", self._generate, methods=["POST"]),
                Route(f"{model}/generate_stream", self._generate_stream, methods=["POST"]),
                Route(f"{model}/ready", self._model_ready),
                Route(f"{model}/config", self._model_config),
                Route(model, self._model_metadata),
            ]
        routes += [
            Route("/v2/health/live", self._live),
            Route("/v2/health/ready", self._ready),
            Route("/v2/repository/index", self._index, methods=["POST"]),
            Route("/v2", self._server_metadata),
            Route("/v2/", self._server_metadata),
            Route("/metrics", self._scrape),
        ]
        # Starlette logs what only the last of these catches.
        caught = (HTTPException, sdk.InferdError, ClientDisconnect, Exception)
        app = Starlette(routes=routes, exception_handlers=dict.fromkeys(caught, _on_error))
        app.router.redirect_slashes = False
        return app

    async def _infer(self, request: Request) -> Response:
        started, name, holder = monotonic(), request.path_params["name"], request.scope["holder"]
        body = await self._bodies.read(request, holder)
        async with unless_abandoned(request), self._engines.session(name) as session:
            await self._check_version(request, session.info.version)
            _check_tensors(session)
            how = request.headers.get(JSON_LENGTH), session.inputs, session.outputs
            parse = partial(Inference, body, *how, by_name=session.info.plugin == "model")
            async with self._bulk_work(len(body)) as run:
                inference = await run(parse)
                self._memory.hold(holder, max(len(body), _size(inference.arrays)))
            del body, parse
            values = await self._run(session, inference)
            await self._check_version(request, session.info.version)  # which is now the latest
        self._memory.hold(holder, size := _size(values))
        async with self._bulk_work(size) as run:
            parts = await run(partial(inference.respond, name, session.info.version, values))
            self._memory.hold(holder, sum(map(len, parts)))
        self._metrics.latency.labels(name).observe(monotonic() - started)
        return _Pieces(parts)

    @asynccontextmanager
    async def _bulk_work(self, size: int) -> AsyncIterator[Callable[..., Awaitable[Any]]]:
        """Large requests take turns on a thread, so that neither probes nor memory feel them."""

        async def here(work: Callable[[], Any]) -> Any:
            return work()

        if size <= _BULK:
            yield here
        else:
            async with self._bulk_turn:
                yield lambda work: to_its_end(asyncio.create_task(asyncio.to_thread(work)))

    async def _run(self, session: sdk.Session, inference: Inference) -> Sequence[Any]:
        client = self._client
        timeout = min(inference.timeout or client.timeout, client.timeout)
        with client.encode(*inference.arrays) as data:
            inference.arrays = []
            with await session.process_async(data, timeout) as result:
                return sdk.decode(result)

    async def _generate(self, request: Request) -> Response:
        whole = bytearray()
        async with self._generating(request) as (generation, texts):
            async for text in texts:
                whole += text.encode()
                if len(whole) > self._max_body:
                    raise sdk.LimitExceeded("the text is over --max-body; use generate_stream")
                self._memory.hold(request.scope["holder"], len(whole))
        return _Pieces([generation.response(whole.decode())])

    async def _generate_stream(self, request: Request) -> ASGIApp:
        """The head waits for the first text, so that an error before it still gets its status."""

        async def respond(scope: Scope, receive: Receive, send: Send) -> None:
            started, last, scope["is_stream"] = False, b"", True
            try:
                async with self._generating(request) as (generation, texts):
                    text = await anext(texts, None)
                    await send({"type": "http.response.start", "status": 200, "headers": _EVENTS})
                    started = True
                    while text is not None:
                        body = event(generation.response(text))
                        await send({"type": "http.response.body", "body": body, "more_body": True})
                        text = await anext(texts, None)
            except (sdk.InferdError, ClientDisconnect) as error:
                if not started:
                    raise
                last = event(bytes(_failure(error).body))
            await send({"type": "http.response.body", "body": last})

        return respond

    @asynccontextmanager
    async def _generating(
        self, request: Request
    ) -> AsyncIterator[tuple[Generation, AsyncIterator[str]]]:
        """A request and its texts. Leaving the block cancels it, and so does a hang-up."""
        started, name = monotonic(), request.path_params["name"]
        generation = Generation(await self._bodies.read(request, request.scope["holder"]))
        async with unless_abandoned(request), self._engines.session(name, alone=True) as session:
            await self._check_version(request, session.info.version)
            async with aclosing(generation.texts(session)) as texts:
                yield generation, texts
        self._metrics.latency.labels(name).observe(monotonic() - started)

    async def _model_metadata(self, request: Request) -> Response:
        return _json(await self._describe(request))

    async def _model_config(self, request: Request) -> Response:
        """What Triton's clients read of a model's configuration."""
        model = await self._describe(request)
        engine = (await self._engines.status())["engines"].get(model["name"], {})
        # A free first axis may be time. Only the trial behind `max_batch` shows that it is a batch.
        batches = engine.get("plugin") == "model" and engine["max_batch"] > 1
        config = {"name": model["name"], "platform": model["platform"]}
        config["max_batch_size"] = engine["max_batch"] if batches else 0
        for side in ("input", "output"):
            config[side] = [
                {
                    "name": each["name"],
                    "data_type": f"TYPE_{each['datatype']}".replace("BYTES", "STRING"),
                    "dims": each["shape"][1:] if batches else each["shape"],
                }
                for each in model[f"{side}s"]
            ]
        return _json(config)

    async def _describe(self, request: Request) -> dict[str, Any]:
        name = request.path_params["name"]
        async with unless_abandoned(request), self._engines.session(name) as session:
            engine = (await self._engines.status())["engines"].get(name, {})
        model, version = engine.get("model"), engine.get("version") or session.info.version
        await self._check_version(request, version)
        _check_tensors(session)
        return {
            "name": name,
            "versions": [str(version)],
            "platform": _PLATFORMS.get(PurePath(model or "").suffix.lower(), "inferd_plugin"),
            "inputs": list(map(_tensor_metadata, session.inputs)),
            "outputs": list(map(_tensor_metadata, session.outputs)),
            "properties": _quantisation([*session.inputs, *session.outputs]),
        }

    async def _model_ready(self, request: Request) -> Response:
        """Loads an engine once, to know that it can. After that, probes let it stay unloaded."""
        name, engines = request.path_params["name"], self._engines
        try:
            state, version = await engines.state(name)
            if state not in ("failed", "restarting") and version is None:
                async with unless_abandoned(request), engines.session(name) as session:
                    state, version = "ready", session.info.version
        except (sdk.EngineNotFound, sdk.AccessDenied):
            raise
        except sdk.InferdError as error:
            return _health({"name": name}, "ready", str(error))
        if state not in _USABLE or version is None:
            return _health({"name": name}, "ready", f"engine {name!r} is {state}")
        await self._check_version(request, version)
        return _health({"name": name}, "ready", None)

    async def _check_version(self, request: Request, known: int) -> None:
        """A session learns of a reload only with its next call, so the service decides."""
        name, asked = request.path_params["name"], request.path_params.get("version")
        if asked not in (None, str(known)):
            _, latest = await self._engines.state(name)
            if asked != str(known := latest or known):
                raise sdk.EngineNotFound(f"engine {name!r} has version {known}, not {asked!r}")

    async def _live(self, request: Request) -> Response:
        status = await self._status()
        return _health({}, "live", status if isinstance(status, str) else None)

    async def _ready(self, request: Request) -> Response:
        status = await self._status()
        if isinstance(status, str):
            return _health({"live": False}, "ready", status)
        states = served(status).items()
        down = [f"engine {name!r} is {it}" for name, it in states if it not in _USABLE]
        return _health({"live": True}, "ready", "; ".join(down))

    async def _index(self, request: Request) -> Response:
        words = dict.fromkeys(_USABLE, "READY") | {"loading": "LOADING"}
        states = served(await self._engines.status()).items()
        return _json([{"name": name, "state": words.get(it, "UNAVAILABLE")} for name, it in states])

    async def _server_metadata(self, request: Request) -> Response:
        extensions = ["binary_tensor_data", "generate", "model_configuration"]
        return _json({"name": "inferd", "version": self._version, "extensions": extensions})

    async def _scrape(self, request: Request) -> Response:
        status = await self._status()
        text = self._metrics.render(None if isinstance(status, str) else status)
        return Response(text, media_type=metrics.CONTENT_TYPE)

    async def _status(self) -> Status | str:
        """The service's status, or why there is none."""
        try:
            return await self._engines.status()
        except sdk.InferdError as error:
            return str(error)


class _Server(uvicorn.Server):
    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():
            listener.listen(socket.SOMAXCONN)  # a burst may wait in the kernel


class _Pieces(Response):
    """An inference's response, written only as fast as it is read."""

    def __init__(self, parts: Sequence[bytes | memoryview]) -> None:
        headers = {"content-length": str(sum(map(len, parts)))}
        headers |= {JSON_LENGTH: str(len(parts[0]))} if parts[1:] else {}
        super().__init__(
            None, 200, headers, "application/" + ("octet-stream" if parts[1:] else "json")
        )
        self._parts = parts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        left = sum(map(len, self._parts))
        for part in self._parts:
            for start in range(0, len(part), PIECE):
                piece = bytes(part[start : start + PIECE])
                left -= len(piece)
                await send({"type": "http.response.body", "body": piece, "more_body": left > 0})


def _size(values: Any) -> int:
    """The bytes of the arrays among them."""
    if isinstance(values, dict | list | tuple):
        return sum(map(_size, values.values() if isinstance(values, dict) else values))
    return int(getattr(values, "nbytes", 0))


def _check_tensors(session: sdk.Session) -> None:
    if not session.inputs or not session.outputs:
        raise sdk.InvalidInput(
            f"the plugin of engine {session.engine!r} declares no input and output tensors, "
            "so the protocol cannot reach it"
        )


def _tensor_metadata(spec: sdk.TensorSpec) -> dict[str, Any]:
    shape = tensors.dimensions(spec)
    return {"name": spec.name, "datatype": tensors.datatype(spec.dtype), "shape": shape}


def _quantisation(specs: Sequence[sdk.TensorSpec]) -> dict[str, str]:
    return {
        f"{spec.name}.{key}": str(value)
        for spec in specs
        if spec.scale is not None
        for key, value in (("scale", spec.scale), ("zero_point", spec.zero_point))
    }


def _json(value: object, code: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(json.dumps(value), code, headers, "application/json")


def _health(body: dict[str, Any], key: str, problem: str | None) -> Response:
    if problem:
        return _json({**body, key: False, "error": problem}, 503)
    return _json({**body, key: True})


def _failure(error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return _json({"error": error.detail[:4000]}, error.status_code, error.headers)
    text = str(error) if isinstance(error, sdk.InferdError) else "the gateway failed; see its log"
    return _json({"error": text[:4000]}, _CODES.get(type(error), 500))


async def _on_error(request: Request, error: Exception) -> Response:
    return _failure(error)
