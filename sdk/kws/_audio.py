"""From audio as people hold it to the PCM that an engine takes."""

import array
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferd.ipc.datainfo import Data, DataInfo
from inferd.ipc.errors import InvalidInput
from inferd.sdk.extras import require

RATES = range(4000, 384_001)
BLOCK = 2**16  # samples that are converted at a time

_FULL_SCALE = 32768
_PCM = np.dtype("<i2")


class Converter:
    """Turns one stream into 16-bit mono at the rate `wanted`, however it is cut into chunks."""

    def __init__(self, rate: int, channels: int, wanted: int) -> None:
        if rate != wanted and rate not in RATES:
            raise InvalidInput(f"a sample rate is from {RATES[0]} to {RATES[-1]} Hz, not {rate}")
        if channels < 1:
            raise InvalidInput(f"audio has at least one channel, not {channels}")
        self._channels = channels
        self._partial = b""  # of a frame
        self._passes = channels == 1 and rate == wanted
        self._resampler = None
        if rate != wanted:
            self._resampler = require("soxr", "audio").ResampleStream(rate, wanted, 1)

    def convert(self, audio: Data) -> Iterator[bytes]:
        if self._passes and not self._partial and (pcm := _short_pcm(audio)):
            yield pcm
            return
        frames = self._frames(audio)
        step = max(BLOCK // self._channels, 1)
        for start in range(0, len(frames), step):
            block = frames[start : start + step]
            if block.dtype == "<i2" and self._passes:
                yield block.tobytes()
            else:
                mono = block.mean(axis=1, dtype=np.float32)
                yield self._pcm(mono * _FULL_SCALE if block.dtype.kind == "f" else mono)

    def finish(self) -> bytes:
        """What the resampler held back. The next chunk starts a new stream."""
        self._partial = b""
        if self._resampler is None:
            return b""
        rest = self._pcm(np.zeros(0, np.float32), last=True)
        self._resampler.clear()
        return rest

    def _pcm(self, mono: NDArray[np.float32], last: bool = False) -> bytes:
        if self._resampler is not None:
            mono = self._resampler.resample_chunk(mono, last)
        return np.rint(mono).clip(-_FULL_SCALE, _FULL_SCALE - 1).astype("<i2").tobytes()

    def _frames(self, audio: Data) -> NDArray[Any]:
        channels = self._channels
        if isinstance(audio, memoryview | array.array) and audio.itemsize > 1:
            audio = np.asarray(audio)
        if isinstance(audio, bytes | bytearray | memoryview | DataInfo):
            raw = self._partial + bytes(audio)
            whole = len(raw) // (2 * channels) * channels
            self._partial = raw[2 * whole :]
            return np.frombuffer(raw, "<i2", whole).reshape(-1, channels)
        if not isinstance(audio, np.ndarray):
            raise InvalidInput(f"audio is bytes or an array, not {type(audio).__name__}")
        if audio.dtype.type is not np.int16 and audio.dtype.kind != "f":
            raise InvalidInput(f"samples are int16, or floats from -1 to 1, not {audio.dtype}")
        frames = audio[:, None] if audio.ndim == 1 else audio
        if frames.shape[1:] != (channels,):
            raise InvalidInput(
                f"with channels={channels}, audio has the shape (frames, {channels}), "
                f"not {audio.shape}"
            )
        # Mixing can overshoot a little. Far more means integer samples that were only cast.
        if audio.dtype.kind == "f" and not (peak := np.abs(audio).max(initial=0)) <= 16:
            raise InvalidInput(f"float samples go from -1 to 1, and one is {peak:g}")
        return frames


def _short_pcm(audio: Data) -> bytes:
    """A microphone's usual chunk, which needs no work. Nothing for any other."""
    if type(audio) is bytes:
        return audio if len(audio) <= BLOCK and len(audio) % 2 == 0 else b""
    if type(audio) is np.ndarray and audio.dtype == _PCM and audio.ndim == 1:
        return audio.tobytes() if len(audio) <= BLOCK else b""
    return b""
