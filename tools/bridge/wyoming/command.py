"""The command, which listens, and gives each connection a thread."""

import select
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import click

from inferd.runtime.shared.log import log
from inferd.sdk import Client, InvalidInput
from inferd.tools.bridge.running import free_path, until_stopped
from inferd.tools.bridge.wyoming.asr import SpeechToText
from inferd.tools.bridge.wyoming.connection import Service, converse
from inferd.tools.bridge.wyoming.events import library
from inferd.tools.bridge.wyoming.speech import SpeechEngine
from inferd.tools.bridge.wyoming.tts import TextToSpeech
from inferd.tools.bridge.wyoming.wake import WakeWords
from inferd.tools.commands.common import options


@click.command()
@click.argument("engines", nargs=-1, metavar="[ENGINE]...")
@click.option("--asr", metavar="ENGINE", help="The engine for speech to text.")
@click.option("--tts", metavar="ENGINE", help="The engine for text to speech.")
@click.option(
    "--language",
    "languages",
    multiple=True,
    default=["en"],
    show_default=True,
    help="What --asr and --tts are offered in, if their plugins do not say. It may be repeated.",
)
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
    asr: str | None,
    tts: str | None,
    languages: tuple[str, ...],
    uri: str,
    idle_timeout: float,
    max_connections: int,
    folder: str | None,
) -> None:
    """Serve Home Assistant with wake words, speech to text and text to speech.

    Each ENGINE is a keyword engine.
    """
    if not (engines or asr or tts):
        raise click.UsageError("name a keyword engine, or give --asr or --tts")
    library("event")
    places = threading.Semaphore(max_connections)

    def serve(peer: socket.socket) -> None:
        with peer:
            try:
                peer.settimeout(idle_timeout)
                converse(peer, services)
            finally:
                places.release()

    with until_stopped("wyoming") as stopped, Client(folder) as client:
        services, names = list[Service](), list[str]()
        if engines:
            services.append(words := WakeWords(client, [*dict.fromkeys(engines)]))
            names += words.names or ["no word yet"]
        for engine, kind in ((asr, SpeechToText), (tts, TextToSpeech)):
            if engine:
                services.append(kind(SpeechEngine(client, engine, languages)))
                names.append(engine)
        with _listening(uri) as (listener, address):
            click.echo(f"listening on {address} for {', '.join(names)}")
            while stopped not in select.select([listener.fileno(), stopped], [], [])[0]:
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
