"""Speech to text on faster-whisper: `infer(int16 samples at 16 kHz, language)` gives text."""

import os

import numpy as np

from inferd.sdk.plugin import (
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

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime reads it when it is imported


@plugin_interface_impl(name="whisper", version=1, api="1.0")
class Whisper(Plugin):
    """Writes down an utterance. With None for its language, it finds that out."""

    stateless = True

    def load(self, context: Context) -> None:
        from faster_whisper import WhisperModel

        if context.model is None or not (context.model / "tokenizer.json").is_file():
            # The library would go to the network for what is missing.
            raise InvalidInput("`model` must be a converted Whisper's folder, with tokenizer.json")
        self._model = WhisperModel(str(context.model), "cpu", cpu_threads=context.threads)

    def get_option(self, session: PluginSession, option: int | str, data: DataInfo) -> bytes:
        if option != "about":
            raise InvalidInput(f"whisper has no option {option!r}")
        return encode({"languages": self._model.supported_languages})

    def sync_process(self, request: Request) -> Response:
        match decode(request.msg):
            case [np.ndarray(ndim=1, dtype=np.int16) as samples, str() | None as locale]:
                language = locale.replace("_", "-").split("-")[0].lower() if locale else None
            case _:
                raise InvalidInput("whisper takes int16 samples, and a language or None")
        if language not in (None, *self._model.supported_languages):
            raise InvalidInput(f"this model does not know the language {locale!r}")
        # Without the filter, Whisper makes up words for silence.
        segments, _ = self._model.transcribe(
            samples.astype(np.float32) / 32768, language, beam_size=1, vad_filter=True
        )
        text = ""
        for segment in segments:  # each 30 s of audio is worked on only when it is asked for
            text += segment.text
            if request.cancelled:
                break
        return Response(request.encode(text.strip()))
