"""Keyword spotting: raw PCM in, and the words that were heard out. See `inferd.sdk.kws`.

A model runs once in every hop: a classifier on the latest window, or a microWakeWord model on the
latest frames. Hops are counted in samples from the start of the stream, so it does not matter how
the audio was cut into chunks.
"""

import threading
from concurrent.futures import ThreadPoolExecutor

import msgspec

from inferd.plugins.kws.classifier import Classifier
from inferd.plugins.kws.micro_wake_word import WakeWord
from inferd.plugins.kws.settings import MAX_CHUNK, Settings, Trigger
from inferd.sdk import LimitExceeded, LoadFailed
from inferd.sdk.kws import BEGIN, END, LIVE_CHUNK, PLUGIN
from inferd.sdk.plugin import (
    Callback,
    Context,
    DataInfo,
    InvalidInput,
    Plugin,
    PluginSession,
    Request,
    Response,
    decode,
    encode,
    plugin_interface_impl,
)

_NO_VALUES = encode()


@plugin_interface_impl(name="keyword-spotting", version=1, api="1.0", algorithm_type=2)
class KeywordSpotting(Plugin):
    """Finds words in a stream of audio."""

    Options = Settings

    # Other chunks wait in the worker's queue, where their sessions' priorities count.
    concurrency = 1

    def load(self, context: Context) -> None:
        self._settings = settings = context.options
        self._spotter: Classifier | WakeWord
        if context.model_source and context.model_source.suffix.lower() == ".json":
            for name in ("hop", "labels", "background", "softmax", "features"):
                if getattr(settings, name) != getattr(Settings(), name):
                    raise LoadFailed(f"the option `{name}` is not for a microWakeWord manifest")
            self._spotter = WakeWord(context, settings.smoothing)
        else:
            self._spotter = Classifier(context, settings)
        self._live = 2 * max(self._spotter.hop, LIVE_CHUNK * self._spotter.rate)  # in bytes
        self._thread = ThreadPoolExecutor(1, PLUGIN)
        self._running = threading.Lock()  # a check may come while that thread has the model

    def check(self) -> None:
        with self._running:
            self._spotter.check()

    def unload(self) -> None:
        self._thread.shutdown()

    def prepare(self, session: PluginSession, data: DataInfo) -> bytes:
        settings, spotter = self._settings, self._spotter
        if data.length:
            try:
                (given,) = decode(data)
                trigger = msgspec.convert(given, Trigger)
            except (ValueError, msgspec.ValidationError) as error:
                raise InvalidInput(f"bad settings for {PLUGIN}: {error}") from None
            own = {name: getattr(trigger, name) for name in given}
            settings = msgspec.structs.replace(settings, **own)
        session.state["trigger"] = settings.threshold or spotter.threshold, settings.debounce
        return encode(spotter.rate, spotter.hop, *spotter.labels)

    def reset(self, session: PluginSession) -> None:
        session.state.pop("stream", None)

    def get_option(self, session: PluginSession, option: int | str, data: DataInfo) -> bytes:
        if option != "about":
            super().get_option(session, option, data)
        return encode(self._spotter.about)

    def async_process(self, request: Request, callback: Callback) -> None:
        limit = 2 * MAX_CHUNK * self._spotter.rate
        if request.msg.length > limit:
            raise LimitExceeded(
                f"a chunk of {request.msg.length} bytes is past the limit of {limit}, "
                f"which is {MAX_CHUNK} s of audio"
            )
        if request.operation & ~(BEGIN | END):
            raise InvalidInput(f"{PLUGIN} has no operation {request.operation}")
        if request.msg.length <= self._live and not request.operation & END:
            callback(self._listen(request))
        else:
            work = self._thread.submit(self._listen, request)
            work.add_done_callback(lambda done: callback(done.exception() or done.result()))

    def _listen(self, request: Request) -> Response:
        state = request.session.state
        stream = state.pop("stream", None)  # and so a failure ends it
        if stream is None or request.operation & BEGIN:
            stream = self._spotter.stream(*state["trigger"])
        with self._running:
            detections = stream.hear(bytes(request.msg), request)
            if request.operation & END:
                detections += stream.end(request)
            else:
                state["stream"] = stream
        values = [value for each in detections for value in each]
        return Response(request.encode(*values) if values else _NO_VALUES)
