"""The client of a keyword engine."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from inferd.ipc.datainfo import Data
from inferd.sdk import (
    Client,
    Closed,
    DataInfo,
    InferdError,
    InvalidInput,
    ServiceDeadEvent,
    StateLost,
    decode,
    encode,
)
from inferd.sdk.kws._audio import Converter
from inferd.sdk.kws._sound_files import read_audio

PLUGIN = "keyword-spotting"

#: Bits of a request's operation: its chunk is the last of a stream, or the first of a new one.
END, BEGIN = 1, 2

#: Seconds of audio that are heard so soon that handing them to another thread does not pay.
LIVE_CHUNK = 0.2

#: Seconds of audio for which a call is made, if it comes in chunks that are shorter than a hop. A
#: call costs more than a wake word's model does.
GATHERED = 0.09

_NO_VALUES = len(encode())


class Detection(NamedTuple):
    """A word that was heard.

    Attributes:
        time: Seconds from the start of the stream to the end of the window with the word.
    """

    label: str
    score: float
    time: float


class KeywordSpotter:
    """One stream of audio, fed by one thread at a time.

    Callbacks run one at a time and in order, on the client's callback thread or in a call to this
    object, which they must not call themselves. An exception in one is raised by the next `feed` or
    `finish`. After a failure, listening goes on with the next audio.

    Args:
        engine: The name of an engine with the plugin `keyword-spotting`.
        on_detection: Called with each word.
        client: By default it has one of its own, to the installed service.
        sample_rate: That of what `feed` gets, from 4 to 384 kHz. The default is the engine's rate.
            Other audio is resampled.
        channels: Those of what `feed` gets. Several are mixed down.
        threshold: In place of the engine's, for this stream.
        debounce: In place of the engine's, for this stream.
        channel: As for `Client.prepare`. The lane takes less CPU time for small chunks.
        wait: Whether `feed` returns only after its audio has been heard. By default it waits for up
            to 0.2 s of audio, which takes the least CPU time, and lets longer chunks run while you
            read the next. Unless it is True, chunks shorter than a hop are gathered for 90 ms.
        on_error: Gets the error when a chunk fails. Without it, the next `feed` or `finish` raises
            the error.
        on_service_dead: Called when the worker or the server dies.
    """

    def __init__(
        self,
        engine: str,
        on_detection: Callable[[Detection], object],
        *,
        client: Client | None = None,
        sample_rate: int | None = None,
        channels: int = 1,
        threshold: float | None = None,
        debounce: float | None = None,
        channel: Literal["zmq", "lane"] = "zmq",
        wait: bool | None = None,
        on_error: Callable[[InferdError], object] | None = None,
        on_service_dead: Callable[[ServiceDeadEvent], object] | None = None,
    ) -> None:
        given = {"threshold": threshold, "debounce": debounce}
        trigger = encode({name: float(each) for name, each in given.items() if each is not None})
        with ExitStack() as stack:
            client = client or stack.enter_context(Client())
            self._session = session = stack.enter_context(
                client.prepare(
                    engine,
                    trigger,
                    channel=channel,
                    poll=False,  # the next hop is far off
                    on_service_dead=on_service_dead,
                )
            )
            if session.info.plugin != PLUGIN:
                raise InvalidInput(f"engine {engine!r} runs {session.info.plugin}, not {PLUGIN}")
            rate, hop, *_ = decode(session.prepared)
            self._converter = Converter(
                rate if sample_rate is None else sample_rate, channels, rate
            )
            self._resources: ExitStack | None = stack.pop_all()
        self._prepared = session.prepared  # the latest that fits this stream
        self._rate: int = rate
        self._hop: int = 2 * hop  # in bytes, as are the positions below
        self._longest = max(2 * rate // self._hop, 1) * self._hop  # a second's worth
        self._gathered = 0 if wait else int(GATHERED * rate / hop) * self._hop
        live = 2 * max(hop, int(LIVE_CHUNK * rate))
        self._longest_awaited = live if wait is None else self._longest if wait else -1
        self._on_detection = on_detection
        self._on_error = on_error
        self._lock = threading.RLock()  # around the delivery of an answer
        self._unsent = bytearray()
        self._position = 0
        self._origin: int | None = None  # where the engine's stream began, if it has one
        self._in_flight: Future[DataInfo] | None = None
        self._failure: Exception | None = None
        self._calling: int | None = None  # the thread that is in a callback

    @property
    def labels(self) -> list[str]:
        """The engine's labels."""
        return list(decode(self._session.prepared)[2:])

    def feed(self, audio: Data) -> None:
        """Take any amount of audio. This waits while the engine is behind, and as `wait` says.

        Bytes are 16-bit little-endian samples. An array is int16, or floats from -1 to 1, with a
        column for each channel.
        """
        self._check_usable()
        for pcm in self._converter.convert(audio):
            self._take(pcm, self._gathered if 2 * self._converter.length < self._hop else 0)
        self._raise_failure()

    def feed_file(self, path: str | os.PathLike[str]) -> None:
        """Feed a file of up to 4 hours that libsndfile reads, such as WAV, FLAC, Ogg or MP3.

        It may have any rate and any number of channels.
        """
        self._check_usable()
        for pcm in read_audio(Path(path), self._rate):
            self._take(pcm)
            self._raise_failure()

    def finish(self) -> None:
        """End the stream, and wait for its last detections. The next one starts at time 0."""
        self._check_usable()
        self._take(self._converter.finish())
        self._send(len(self._unsent), END)
        self._settle()
        self._position, self._origin = 0, None
        self._raise_failure()

    def reset(self) -> None:
        """Drop the stream, with any word that it has begun. The next one starts at time 0."""
        self._check_usable()
        self._settle()
        self._converter.finish()
        self._position, self._origin, self._unsent = 0, None, bytearray()

    def close(self) -> None:
        """Finish a stream that has begun, and release the session."""
        if self._resources is not None:
            self._check_usable()
            with self._resources:
                try:
                    if self._position or self._unsent:
                        self.finish()
                finally:
                    self._resources = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *details: object) -> None:
        if failure is not None:  # whoever is interrupted does not want to wait for the rest
            self._position, self._unsent = 0, bytearray()
        self.close()

    def _check_usable(self) -> None:
        if self._resources is None:
            raise Closed("this KeywordSpotter is closed")
        if self._calling == threading.get_ident():
            raise InvalidInput("a callback cannot feed, finish or close its own KeywordSpotter")

    def _take(self, pcm: bytes, least: int = 0) -> None:
        """Less than a hop could not give a detection, so only whole ones are sent."""
        self._unsent += pcm
        if len(self._unsent) >= least:
            while length := len(self._unsent) // self._hop * self._hop:
                self._send(length if length < self._longest else self._longest)

    def _send(self, length: int, operation: int = 0) -> None:
        self._settle()
        chunk = bytes(self._unsent[:length])
        try:
            answer = self._request(chunk, operation)
        except StateLost as error:  # the worker was replaced while idle; the chunk did not run
            self._report(error)
            answer = self._request(chunk, operation)
        del self._unsent[:length]
        self._position += length
        if isinstance(answer, Future):
            self._in_flight = answer
            answer.add_done_callback(self._deliver)
        else:
            self._accept(answer)

    def _request(self, chunk: bytes, operation: int) -> Future[DataInfo] | DataInfo | InferdError:
        if self._origin is None:
            self._origin, operation = self._position, operation | BEGIN
        if len(chunk) > self._longest_awaited:
            return self._session.submit(chunk, operation=operation)
        try:
            return self._session.process(chunk, operation=operation)
        except (Closed, StateLost):
            raise
        except InferdError as error:
            return error

    def _settle(self) -> None:
        """Deliver here rather than wait for the callback thread, which may be this one."""
        with self._lock:  # or a delivery could still be under way
            if self._in_flight is not None:
                self._deliver(self._in_flight)

    def _deliver(self, future: Future[DataInfo]) -> None:
        with self._lock:
            if future is self._in_flight:
                error = future.exception()
                self._in_flight = None
                self._accept(error if isinstance(error, InferdError) else future.result())

    def _accept(self, answer: DataInfo | InferdError) -> None:
        if isinstance(answer, InferdError):
            self._report(answer)
            return
        with answer:
            values = decode(answer) if answer.length > _NO_VALUES else ()
        if (prepared := self._session.prepared) != self._prepared:
            if (rate := decode(prepared)[0]) != self._rate:
                change = f"the engine was reloaded for {rate} Hz, and not {self._rate} Hz"
                self._report(InvalidInput(f"{change}; make a new KeywordSpotter"))
                return
            self._prepared = prepared
        for at in range(0, len(values), 3):
            label, score, time = values[at : at + 3]
            time += (self._origin or 0) / (2 * self._rate)
            self._call(self._on_detection, Detection(label, score, round(time, 6)))

    def _report(self, error: InferdError) -> None:
        self._origin = None
        if self._on_error is None:
            self._failure = self._failure or error
        else:
            self._call(self._on_error, error)

    def _call(self, callback: Callable[[Any], object], argument: object) -> None:
        self._calling = threading.get_ident()
        try:
            callback(argument)
        except Exception as error:
            self._failure = self._failure or error
        finally:
            self._calling = None

    def _raise_failure(self) -> None:
        if (failure := self._failure) is not None:
            self._failure = None
            raise failure
