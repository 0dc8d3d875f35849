"""An engine as a speech-to-text service: `infer(int16 samples at 16 kHz, language)` gives text."""

from typing import Any

import msgspec
import numpy as np

from inferd.sdk import LimitExceeded, PluginError
from inferd.sdk.kws._audio import Converter
from inferd.tools.bridge.wyoming.connection import Send
from inferd.tools.bridge.wyoming.events import Event, Format, library, program, to_16_bit
from inferd.tools.bridge.wyoming.speech import SpeechEngine

RATE = 16_000
LONGEST = 120  # seconds of one utterance


class _Transcribe(msgspec.Struct):
    language: str | None = None


class SpeechToText:
    """The service has one model, which is named after its engine."""

    audio_request: str | None = "transcribe"

    def __init__(self, engine: SpeechEngine) -> None:
        self._engine = engine

    def describe(self) -> dict[str, Any]:
        if self._engine.refresh() is None:
            return {}
        info = library("info")
        models = self._engine.offers(info.AsrModel, [self._engine.name])
        return {"asr": [info.AsrProgram(**program("Speech to text"), models=models)]}

    def connect(self, send: Send) -> "Transcriber":
        return Transcriber(self._engine, send)


class Transcriber:
    """Gathers one peer's utterance, and answers when its audio stops."""

    def __init__(self, engine: SpeechEngine, send: Send) -> None:
        self._engine, self._send = engine, send
        self._language: str | None = None
        self._utterance = _Utterance()

    def handle(self, event: Event) -> None:
        if event.type == "audio-chunk":
            self._utterance.add(msgspec.convert(event.data, Format), event.payload)
        elif event.type == "audio-start":
            self.close()
        elif event.type == "transcribe":
            self._language = msgspec.convert(event.data, _Transcribe).language or None
            self.close()
        elif event.type == "audio-stop":
            text = self._transcribe(self._utterance.finish())
            self._send(library("asr").Transcript(text, language=self._language))
            self._language = None
            self.close()

    def close(self) -> None:
        self._utterance = _Utterance()

    def _transcribe(self, pcm: bytearray) -> str:
        if not pcm:
            return ""
        with self._engine.prepare() as session:
            text = session.infer(np.frombuffer(pcm, "<i2"), self._language)
        if not isinstance(text, str):
            raise PluginError(f"engine {self._engine.name!r} gave {type(text).__name__}, not text")
        return text


class _Utterance:
    """Audio of any format, kept as 16-bit mono at `RATE`. A chunk may end inside a sample."""

    def __init__(self) -> None:
        self._pcm, self._partial = bytearray(), b""
        self._format, self._converter = Format(RATE, 2, 1), Converter(RATE, 1, RATE)

    def add(self, form: Format, raw: bytes) -> None:
        if form != self._format:
            self.finish()
            self._format, self._converter = form, Converter(form.rate, form.channels, RATE)
        raw = self._partial + raw
        whole = len(raw) // form.width * form.width
        self._partial = raw[whole:]
        for pcm in self._converter.convert(to_16_bit(raw[:whole], form.width)):
            self._pcm += pcm
            if len(self._pcm) > 2 * RATE * LONGEST:
                raise LimitExceeded(f"an utterance is past the limit of {LONGEST} s")

    def finish(self) -> bytearray:
        self._pcm += self._converter.finish()
        self._partial = b""
        return self._pcm
