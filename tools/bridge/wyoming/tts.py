"""An engine as a text-to-speech service: `stream(text, voice)` gives (rate, int16 samples).

A peer sends its text whole, or in pieces as a language model writes them. Those are spoken a
sentence at a time, since a voice needs the whole of one to stress it well.
"""

import re
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from inferd.sdk import InvalidInput, PluginError
from inferd.sdk.extras import require
from inferd.tools.bridge.wyoming.connection import Send
from inferd.tools.bridge.wyoming.events import Event, library, program
from inferd.tools.bridge.wyoming.speech import SpeechEngine

LONG, LONGEST = 300, 500  # characters with no sentence's end: cut at the next space, or anywhere

_SAMPLES = 2048  # in one event
_RATE_OF_NOTHING = 16_000  # a peer needs some format, even for no audio
_WORDS = re.compile(r"\s?\S{1,50}|\s")


class _Voice(msgspec.Struct):
    name: str | None = None


class _Manner(msgspec.Struct):
    voice: _Voice | None = None
    text_format: str | None = None


class _Text(msgspec.Struct):
    text: str


class TextToSpeech:
    """The service has the plugin's voices, or else one that is named after the engine."""

    audio_request: str | None = None

    def __init__(self, engine: SpeechEngine) -> None:
        self._engine = engine
        _Sentences()  # so that a missing library stops the bridge, and not a connection

    def describe(self) -> dict[str, Any]:
        if (about := self._engine.refresh()) is None:
            return {}
        info = library("info")
        voices = self._engine.offers(info.TtsVoice, about.voices or [self._engine.name])
        how = {"voices": voices, "supports_synthesize_streaming": True}
        return {"tts": [info.TtsProgram(**program("Text to speech"), **how)]}

    def connect(self, send: Send) -> "Speaker":
        return Speaker(self._engine, send)


class Speaker:
    """Speaks for one peer. If that hangs up, sending fails, which cancels the engine's stream."""

    def __init__(self, engine: SpeechEngine, send: Send) -> None:
        self._engine, self._send = engine, send
        self._voice: str | None = None
        self._rate: int | None = None  # of the present answer, once it has had audio
        self._sentences: _Sentences | None = None  # while text comes in pieces

    def handle(self, event: Event) -> None:
        if event.type == "synthesize-start":
            self._begin(event)
            self._sentences = _Sentences()
        elif self._sentences is None:
            if event.type == "synthesize":
                self._begin(event)
                self._speak_last(msgspec.convert(event.data, _Text).text)
            elif event.type in ("synthesize-chunk", "synthesize-stop"):
                raise InvalidInput(f"{event.type} came with no synthesize-start before it")
        # From here on, a `synthesize` only repeats the pieces for servers that do not take them.
        elif event.type == "synthesize-chunk":
            for sentence in self._sentences.add(msgspec.convert(event.data, _Text).text):
                self._speak(sentence)
        elif event.type == "synthesize-stop":
            self._speak_last(self._sentences.finish())
            self._send(library("tts").SynthesizeStopped())
            self.close()

    def close(self) -> None:
        self._sentences = None

    def _begin(self, event: Event) -> None:
        manner = msgspec.convert(event.data, _Manner)
        if manner.text_format not in (None, "text"):
            raise InvalidInput(f"text_format must be 'text', not {manner.text_format!r:.100}")
        self._voice, self._rate = (manner.voice and manner.voice.name) or None, None
        about = self._engine.about
        if self._voice == self._engine.name and not (about and self._voice in about.voices):
            self._voice = None  # the bridge made that name up, so the plugin does not know it

    def _speak_last(self, text: str) -> None:
        """A peer waits for audio, so an answer that has had none gets an empty piece."""
        self._speak(text)
        if self._rate is None:
            audio, form = library("audio"), (_RATE_OF_NOTHING, 2, 1)
            for each in (audio.AudioStart(*form), audio.AudioChunk(*form, b""), audio.AudioStop()):
                self._send(each)

    def _speak(self, text: str) -> None:
        if not text.strip():
            return
        audio, sent, milliseconds = library("audio"), 0, 0
        with self._engine.prepare() as session, session.stream(text, self._voice) as chunks:
            for rate, samples in map(self._checked, chunks):
                for start in range(0, len(samples), _SAMPLES):
                    if not sent:
                        self._send(audio.AudioStart(rate, 2, 1, 0))
                    piece = samples[start : start + _SAMPLES]
                    self._send(audio.AudioChunk(rate, 2, 1, piece.tobytes(), milliseconds))
                    sent, self._rate = sent + len(piece), rate
                    milliseconds = 1000 * sent // rate
        if sent:
            self._send(audio.AudioStop(milliseconds))

    def _checked(self, chunk: object) -> tuple[int, Any]:
        """A peer plays a whole answer at the rate of its first audio."""
        name = self._engine.name
        match chunk:
            case [int(rate), np.ndarray(ndim=1, dtype=np.int16) as samples] if rate > 0:
                if self._rate not in (None, rate):
                    raise PluginError(f"engine {name!r} went from {self._rate} to {rate} Hz")
                return rate, samples
        raise PluginError(f"engine {name!r} gave a chunk that is not a rate and int16 samples")


class _Sentences:
    """Joins pieces of text into sentences.

    Text that runs on is cut, or nothing would be heard of it, and the search would grow slow.
    """

    def __init__(self) -> None:
        self._detector = require("sentence_stream", "voice").SentenceBoundaryDetector()
        self._waiting = 0  # characters since the last sentence

    def add(self, text: str) -> Iterator[str]:
        for word in (match[0] for match in _WORDS.finditer(text)):
            if self._waiting >= (LONG if word[0].isspace() else LONGEST):
                yield self.finish()
            self._waiting += len(word)
            for sentence in self._detector.add_chunk(word):
                self._waiting = len(word)
                yield sentence

    def finish(self) -> str:
        self._waiting = 0
        return str(self._detector.finish())
