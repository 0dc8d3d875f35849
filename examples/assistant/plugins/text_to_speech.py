"""Text to speech on Piper: `stream(text, voice)` gives (rate, int16 samples) for each sentence."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass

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

LONGEST = 500  # phonemes that are spoken in one run, whose memory grows faster than its length


@plugin_interface_impl(name="piper", version=1, api="1.0")
class Piper(Plugin):
    """Speaks with one model. Its voices are its speakers, and None is the first of them."""

    stateless = True

    @dataclass
    class Options:
        variation: float = 1.0  # of the voice's own randomness; with 0, a text always sounds alike

    def load(self, context: Context) -> None:
        import onnxruntime
        from piper import PiperConfig, PiperVoice

        if context.model is None:
            raise InvalidInput("`model` must be the ONNX file of a Piper voice")
        settings = json.loads(context.accept(f"{context.model_source}.json").read_bytes())
        config = PiperConfig.from_dict(settings)
        config.noise_scale *= context.options.variation
        config.noise_w_scale *= context.options.variation
        # Piper's own session takes every core, and keeps the memory of its longest sentence.
        how = onnxruntime.SessionOptions()
        how.intra_op_num_threads, how.enable_cpu_mem_arena = context.threads, False
        self._voice = PiperVoice(onnxruntime.InferenceSession(context.model, how), config)
        self._speakers = config.speaker_id_map or {settings.get("dataset", "piper"): None}
        self._language = settings.get("language", {}).get("code", config.espeak_voice)

    def get_option(self, session: PluginSession, option: int | str, data: DataInfo) -> bytes:
        if option != "about":
            raise InvalidInput(f"piper has no option {option!r}")
        return encode({"languages": [self._language], "voices": [*self._speakers]})

    def stream_process(self, request: Request) -> Iterator[Response]:
        from piper import SynthesisConfig

        match decode(request.msg):
            case [str(text), str() | None as voice]:
                if voice and voice not in self._speakers:
                    raise InvalidInput(f"there is no voice {voice!r}, only {[*self._speakers]}")
            case _:
                raise InvalidInput("piper takes a text, and a voice or None")
        if "\0" in text:
            raise InvalidInput("a text cannot hold a zero byte")
        manner = SynthesisConfig(speaker_id=self._speakers.get(voice))
        for sentence in self._voice.phonemize(text):
            for start in range(0, len(sentence), LONGEST):
                ids = self._voice.phonemes_to_ids(sentence[start : start + LONGEST])
                audio = self._voice.phoneme_ids_to_audio(ids, manner)
                loud = audio * (32767 / max(np.abs(audio).max(), 0.01))
                yield Response(request.encode(self._voice.config.sample_rate, loud.astype("int16")))
