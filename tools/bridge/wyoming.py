"""`inferd bridge wyoming`: keyword engines as a wake-word service of Home Assistant.

Each connection has a thread, which reads an event and answers it before it reads the next. So a
sender that is too fast, or that does not read, holds up only itself, and nothing queues here.
"""

import importlib.metadata
import io
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any, BinaryIO, NamedTuple
from urllib.parse import urlsplit

import click
import msgspec
import numpy as np
from msgspec import Meta, Struct

from inferd.runtime.shared.log import log
from inferd.sdk import (
    Client,
    DeadlineExceeded,
    InferdError,
    InvalidInput,
    LimitExceeded,
    ServiceDead,
    StateLost,
    WorkerDied,
    decode,
    kws,
)
from inferd.sdk.extras import require
from inferd.tools.bridge.running import free_path, until_stopped
from inferd.tools.commands.common import options

MAX_HEADER = 2**16  # bytes
MAX_PART = 2**22  # of an event's data, and of its payload

_PASSING = (DeadlineExceeded, ServiceDead, StateLost, WorkerDied)


class Format(Struct):
    rate: Annotated[int, Meta(ge=1)]
    width: Annotated[int, Meta(ge=1, le=4)]
    channels: Annotated[int, Meta(ge=1, le=256)]


class Word(NamedTuple):
    """What the protocol calls a wake model."""

    name: str
    engine: str
    label: str
    about: dict[str, Any]


@click.command()
@click.argument("engines", nargs=-1, required=True, metavar="ENGINE...")
@click.option(
    "--uri",
    required=True,
    help="Where to listen: tcp://HOST:PORT or unix://PATH. Whoever can reach it can use it.",
)
@click.option(
    "--idle-timeout",
    type=options.Number(0, 86_400, min_open=True),
    default=60.0,
    show_default=True,
    help="Seconds after which a silent connection is closed.",
)
@click.option("--max-connections", type=click.IntRange(1), default=32, show_default=True)
@options.folder
def command(
    engines: tuple[str, ...],
    uri: str,
    idle_timeout: float,
    max_connections: int,
    folder: str | None,
) -> None:
    """Serve keyword engines to Home Assistant, as its wake-word service."""
    _wyoming("event")
    engines = tuple(dict.fromkeys(engines))
    places = threading.Semaphore(max_connections)

    def serve(peer: socket.socket) -> None:
        with peer:
            try:
                peer.settimeout(idle_timeout)
                Connection(client, engines, peer).run()
            finally:
                places.release()

    with until_stopped("wyoming"), Client(folder) as client:
        words = _words(client, engines)
        with _listening(uri) as (listener, address):
            click.echo(f"listening on {address} for {', '.join(word.name for word in words)}")
            while True:
                with suppress(ConnectionAbortedError):
                    peer, _ = listener.accept()
                    if places.acquire(blocking=False):
                        threading.Thread(target=serve, args=[peer], daemon=True).start()
                    else:
                        log.warning("refused a connection, past --max-connections")
                        peer.close()


@contextmanager
def _listening(uri: str) -> Iterator[tuple[socket.socket, str]]:
    with ExitStack() as stack:
        try:
            parts = urlsplit(uri)
            if parts.scheme == "tcp" and parts.hostname and parts.port is not None:
                family, *_, where = socket.getaddrinfo(parts.hostname, parts.port)[0]
                listener = stack.enter_context(socket.create_server(where, family=family))
                listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
                uri = f"{uri.rpartition(':')[0]}:{listener.getsockname()[1]}"
            elif parts.scheme == "unix" and parts.path and not parts.netloc:
                free_path(path := Path(parts.path))
                listener = socket.create_server(parts.path, family=socket.AF_UNIX)
                stack.enter_context(listener)
                stack.callback(path.unlink, missing_ok=True)
            else:
                raise ValueError("it is neither tcp://HOST:PORT nor unix:///PATH")
        except (OSError, ValueError) as error:
            raise InvalidInput(f"cannot listen on {uri}: {error}") from None
        yield listener, uri


def _words(client: Client, engines: Sequence[str]) -> list[Word]:
    """They are asked for each time, because a reload may change them."""
    words = []
    for engine in engines:
        with client.prepare(engine) as session:
            if (plugin := session.info.plugin) != kws.PLUGIN:
                raise InvalidInput(f"engine {engine!r} runs {plugin}, not {kws.PLUGIN}")
            with session.get_option("about") as answer:
                (about,) = decode(answer)
        for label in about["words"]:
            name = engine if len(about["words"]) == 1 else f"{engine}:{label}"
            words.append(Word(name, engine, label, about))
    return words


class _Bounded:
    """For `wyoming`, which reads as much as a header tells it to.

    The end of the connection is an `EOFError`. After a short read, some versions never stop.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def readline(self) -> bytes:
        line = self._file.readline(MAX_HEADER + 1)
        if len(line) > MAX_HEADER:
            raise LimitExceeded(f"an event's header is past the limit of {MAX_HEADER} bytes")
        if not line.endswith(b"\n"):
            raise EOFError
        return line

    def read(self, size: int) -> bytes:
        if size > MAX_PART:
            raise LimitExceeded(f"an event of {size} bytes is past the limit of {MAX_PART}")
        if len(part := self._file.read(size)) < size:
            raise EOFError
        return part


class Connection:
    """One peer's events. A stream begins with its first chunk, since satellites send no start."""

    def __init__(self, client: Client, engines: Sequence[str], peer: socket.socket) -> None:
        self._client, self._engines, self._peer = client, engines, peer
        self._names: list[str] = []  # that the peer has asked for; none means all
        self._format: Format | None = None  # which the spotters are made for
        self._spotters: list[kws.KeywordSpotter] = []
        self._partial = b""  # of a sample
        self._timestamp = 0  # of the latest chunk
        self._seconds = 0.0  # of audio in this stream
        self._detected = False

    def run(self) -> None:
        with suppress(OSError, EOFError), self._peer.makefile("rb") as source:
            try:
                bounded = _Bounded(source)
                while True:
                    self._handle(_read(bounded))
            except (InferdError, msgspec.ValidationError) as error:
                log.warning("closing a connection: %s", error)
                self._send(_wyoming("error").Error(str(error), type(error).__name__))
            finally:
                self._close_spotters()

    def _handle(self, event: Any) -> None:
        """The protocol says to drop the events that a service does not know."""
        match event.type:
            case "describe":
                self._send(_info(_words(self._client, self._engines)))
            case "ping":
                self._send(_wyoming("ping").Pong(event.data.get("text")))
            case "detect":
                self._names = msgspec.convert(event.data.get("names") or [], list[str])
                self._close_spotters()
            case "audio-start":
                self._begin_stream()
            case "audio-chunk":
                self._hear(msgspec.convert(event.data, Format), event)
            case "audio-stop":
                for spotter in self._spotters:
                    spotter.finish()
                if not self._detected:
                    self._send(_wyoming("wake").NotDetected())
                self._begin_stream()

    def _begin_stream(self) -> None:
        self._partial, self._seconds, self._detected = b"", 0.0, False
        for spotter in self._spotters:
            spotter.reset()

    def _hear(self, form: Format, chunk: Any) -> None:
        if form != self._format:
            self._close_spotters()
            self._open_spotters(form)
        given = chunk.data.get("timestamp")
        self._timestamp = round(1000 * self._seconds) if given is None else given
        raw = self._partial + (chunk.payload or b"")
        count = len(raw) // form.width
        self._partial = raw[count * form.width :]
        self._seconds += count / form.channels / form.rate
        pcm = _16_bit(raw[: count * form.width], form.width)
        for spotter in self._spotters:
            spotter.feed(pcm)

    def _open_spotters(self, form: Format) -> None:
        names = set(self._names or self._engines)
        # An engine that fails to load should not cost the words of the others.
        engines = [e for e in self._engines if any(f"{n}:".startswith(f"{e}:") for n in names)]
        words = [each for each in _words(self._client, engines) if names & {each.name, each.engine}]
        if not words:
            log.warning("a peer listens for %.200r, which no engine here knows", self._names)
        for engine in dict.fromkeys(word.engine for word in words):
            wanted = {word.label: word.name for word in words if word.engine == engine}
            spotter = kws.KeywordSpotter(
                engine,
                partial(self._on_detection, wanted),
                client=self._client,
                sample_rate=form.rate,
                channels=form.channels,
                wait=True,
                on_error=_on_error,
            )
            self._spotters.append(spotter)
        self._format = form

    def _close_spotters(self) -> None:
        self._format, self._partial = None, b""
        while self._spotters:
            with suppress(InferdError), self._spotters.pop() as spotter:
                spotter.reset()

    def _on_detection(self, names: dict[str, str], detection: kws.Detection) -> None:
        if detection.label in names:
            self._detected = True
            self._send(_wyoming("wake").Detection(names[detection.label], self._timestamp))

    def _send(self, message: Any) -> None:
        _wyoming("event").write_event(message.event(), whole := io.BytesIO())
        self._peer.sendall(whole.getvalue())


def _wyoming(module: str) -> Any:
    """Late, so that `--help` works without the extra."""
    return require(f"wyoming.{module}", "voice")


def _on_error(error: InferdError) -> None:
    """A death costs some audio. Anything else would leave the peer talking to no one."""
    if not isinstance(error, _PASSING):
        raise error
    log.warning("lost some audio: %s", error)


def _read(source: _Bounded) -> Any:
    with suppress(AttributeError, KeyError, RecursionError, TypeError):  # JSON of another form
        if (event := _wyoming("event").read_event(source)) and isinstance(event.data or {}, dict):
            event.data = event.data or {}
            return event
    raise InvalidInput("that is not a Wyoming event")


def _16_bit(raw: bytes, width: int) -> bytes:
    """As in a WAV file, samples of one byte are unsigned, and wider ones signed."""
    if width == 2:
        return raw
    samples = np.frombuffer(raw, np.uint8).reshape(-1, width)
    if width == 1:
        return bytes((samples.astype("<i2") - 128) * 256)
    return samples[:, -2:].tobytes()


def _info(words: Sequence[Word]) -> Any:
    info = _wyoming("info")
    models = [
        info.WakeModel(
            name=word.name,
            attribution=info.Attribution(word.about["author"], word.about["website"]),
            installed=True,
            description=word.label,
            version=None,
            languages=word.about["languages"],
            phrase=word.label,
        )
        for word in words
    ]
    program = info.WakeProgram(
        name="inferd",
        attribution=info.Attribution("inferd", ""),
        installed=True,
        description="Wake words of the inferd service",
        version=importlib.metadata.version("inferd"),
        models=models,
    )
    return info.Info(wake=[program])
