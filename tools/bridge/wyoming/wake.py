"""Keyword engines as a wake-word service.

A reload may change an engine's words, and any engine may stop loading. So words are looked up when
they are needed, and an engine that fails is left out for a while, and costs no other its words.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any

import msgspec

from inferd.runtime.shared.log import log
from inferd.sdk import (
    Client,
    EngineNotFound,
    InferdError,
    InvalidInput,
    ServiceDead,
    StateLost,
    WorkerDied,
    decode,
    kws,
)
from inferd.sdk._channels import on_best_channel
from inferd.sdk.kws._spotter import GATHERED
from inferd.tools.bridge.wyoming.connection import Send
from inferd.tools.bridge.wyoming.events import Event, Format, library, program, to_16_bit

# Chunks below this many seconds are gathered here, for as long as a spotter would gather them. It
# would convert each on its own, once for every engine, and could not hear the rest before an event.
SHORT = 0.03
RETRY_AFTER = 2.0  # seconds in which a stream leaves an engine alone that has failed it
PATIENCE = 0.5  # seconds for an engine that has not loaded before, while the others wait

_PASSING = (ServiceDead, StateLost, WorkerDied)

About = dict[str, Any]  # the plugin's option "about"


class WakeWords:
    """The engines that the bridge was given. A name that is no keyword engine's is an error."""

    audio_request: str | None = "detect"

    def __init__(self, client: Client, engines: Sequence[str]) -> None:
        self.client, self.engines = client, engines
        self.known: dict[str, About] = {}  # what each engine said last
        self._problems: dict[str, str] = {}
        self.names: list[str] = []  # of the words at the start
        for engine in self._answering(EngineNotFound, InvalidInput):
            self.names += [self.name_of(engine, word) for word in self.known[engine]["words"]]

    def look_up(self, engine: str) -> About:
        """Ask the engine for its words. Each new problem with it is logged."""
        timeout = PATIENCE if engine in self._problems else None
        try:
            with on_best_channel(partial(self.client.prepare, engine, timeout=timeout)) as session:
                if (plugin := session.info.plugin) != kws.PLUGIN:
                    raise InvalidInput(f"engine {engine!r} runs {plugin}, not {kws.PLUGIN}")
                with session.get_option("about") as answer:
                    (self.known[engine],) = decode(answer)
        except ServiceDead:  # which is no problem of this engine's
            raise
        except InferdError as error:
            if self._problems.get(engine) != str(error):
                log.warning("the words of %r cannot be heard: %s", engine, error)
            self._problems[engine] = str(error)
            raise
        self._problems.pop(engine, None)
        return self.known[engine]

    def _answering(self, *fatal: type[InferdError]) -> Iterator[str]:
        """The engines whose words can be looked up now."""
        for engine in self.engines:
            try:
                self.look_up(engine)
            except InferdError as error:
                if isinstance(error, (ServiceDead, *fatal)):
                    raise
            else:
                yield engine

    def name_of(self, engine: str, word: str) -> str:
        return engine if len(self.known[engine]["words"]) == 1 else f"{engine}:{word}"

    def describe(self) -> dict[str, Any]:
        info = library("info")
        models = [
            info.WakeModel(
                name=self.name_of(engine, word),
                attribution=info.Attribution(about["author"], about["website"]),
                installed=True,
                description=word,
                version=None,
                languages=about["languages"],
                phrase=word,
            )
            for engine, about in ((each, self.known[each]) for each in self._answering())
            for word in about["words"]
        ]
        return {"wake": [info.WakeProgram(**program("Wake words"), models=models)]}

    def connect(self, send: Send) -> "Listener":
        return Listener(self, send)


class Listener:
    """One peer's audio. A stream begins with its first chunk, since satellites send no start."""

    def __init__(self, words: WakeWords, send: Send) -> None:
        self._words, self._send = words, send
        self._names: list[str] = []  # that the peer has asked for; none means all
        self._format: Format | None = None  # which the spotters are made for
        self._spotters: dict[str, kws.KeywordSpotter] = {}
        self._missing: dict[str, float] = {}  # when to try each engine that has no spotter
        self._failed: dict[str, float] = {}  # when each engine last failed
        self._unheard = b""
        self._timestamp: Any = None  # of the latest chunk
        self._seconds = 0.0  # of audio that this stream's spotters have had
        self._detected = False

    def handle(self, event: Event) -> None:
        if event.type == "audio-chunk":
            self._take(msgspec.convert(event.data, Format), event)
            return
        self._hear()
        if event.type == "detect":
            self._names = msgspec.convert(event.data.get("names") or [], list[str])
            self.close()
        elif event.type == "audio-start":
            self._begin_stream()
        elif event.type == "audio-stop":
            self._each(kws.KeywordSpotter.finish)
            if not self._detected:
                self._send(library("wake").NotDetected())
            self._begin_stream()

    def close(self) -> None:
        self._format, self._unheard, self._missing = None, b"", {}
        while self._spotters:
            _close(self._spotters.popitem()[1])

    def _begin_stream(self) -> None:
        self._unheard, self._seconds, self._detected = b"", 0.0, False
        self._missing = dict.fromkeys(self._missing, 0.0)
        self._each(kws.KeywordSpotter.reset)

    def _take(self, form: Format, chunk: Event) -> None:
        if form != self._format:
            self._hear()
            self.close()
            self._format, self._missing = form, dict.fromkeys(self._wanted_engines(), 0.0)
            self._open_missing(form)
        self._timestamp = chunk.data.get("timestamp")
        self._unheard += chunk.payload
        second = form.rate * form.width * form.channels
        if len(self._unheard) >= GATHERED * second or len(chunk.payload) >= SHORT * second:
            self._hear()

    def _hear(self) -> None:
        if (form := self._format) is None or len(self._unheard) < form.width:
            return
        if self._missing:
            self._open_missing(form)
        count = len(self._unheard) // form.width
        pcm = to_16_bit(self._unheard[: count * form.width], form.width)
        self._unheard = self._unheard[count * form.width :]
        if self._timestamp is None:
            self._timestamp = round(1000 * self._seconds)
        self._seconds += count / form.channels / form.rate
        self._each(kws.KeywordSpotter.feed, pcm)

    def _wanted_engines(self) -> list[str]:
        """By their names alone, since a word that an engine lacks may come with a reload."""
        engines, names = self._words.engines, self._names or self._words.engines
        wanted = [each for each in engines if any(f"{n}:".startswith(f"{each}:") for n in names)]
        if not wanted:
            log.warning("a peer listens for %.200r, which no engine here knows", self._names)
        return wanted

    def _open_missing(self, form: Format) -> None:
        for engine in [each for each, due in self._missing.items() if due <= monotonic()]:
            try:
                self._words.look_up(engine)
                spotter = partial(
                    kws.KeywordSpotter,
                    engine,
                    partial(self._on_detection, engine),
                    client=self._words.client,
                    sample_rate=form.rate,
                    channels=form.channels,
                    wait=True,
                    on_error=_on_error,
                )
                self._spotters[engine] = on_best_channel(spotter)
                del self._missing[engine]
            except InferdError as error:
                self._leave_out(engine, error, RETRY_AFTER)

    def _each(self, method: Callable[..., None], *arguments: bytes) -> None:
        for engine, spotter in [*self._spotters.items()]:
            try:
                method(spotter, *arguments)
            except InferdError as error:
                log.warning("a stream has lost engine %r: %s", engine, error)
                _close(self._spotters.pop(engine))
                # A new spotter mends some failures at once, such as a reload to another rate.
                again = monotonic() < self._failed.get(engine, -math.inf) + RETRY_AFTER
                self._leave_out(engine, error, RETRY_AFTER if again else 0)

    def _leave_out(self, engine: str, error: InferdError, seconds: float) -> None:
        """If no engine is left, the peer must not go on talking to no one."""
        self._failed[engine] = now = monotonic()
        self._missing[engine] = now + seconds
        if not self._spotters and all(due > now for due in self._missing.values()):
            raise error

    def _on_detection(self, engine: str, detection: kws.Detection) -> None:
        name = f"{engine}:{detection.label}"
        if name not in self._names:
            if self._names and engine not in self._names:
                return
            with suppress(InferdError):  # the name depends on how many words the engine has now
                self._words.look_up(engine)
            name = self._words.name_of(engine, detection.label)
        self._detected = True
        self._send(library("wake").Detection(name, self._timestamp))


def _close(spotter: kws.KeywordSpotter) -> None:
    """Drop its stream first, or closing would hear that to its end."""
    with suppress(InferdError), spotter:
        spotter.reset()


def _on_error(error: InferdError) -> None:
    """A death costs some audio, and the spotter goes on."""
    if not isinstance(error, _PASSING):
        raise error
    log.warning("lost some audio: %s", error)
