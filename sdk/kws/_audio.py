"""From audio as people hold it to the PCM that an engine takes."""

import array
from collections.abc import Iterable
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
        self._channels, self._ratio = channels, wanted / rate
        self.length = 0.0  # of the latest chunk, in samples at the wanted rate
        self._partial = b""  # of a frame
        self._passes = channels == 1 and rate == wanted
        self._resampler = None
        if rate != wanted:
            self._resampler = require("soxr", "audio").ResampleStream(rate, wanted, 1)

    def convert(self, audio: Data) -> Iterable[bytes]:
        """The PCM in pieces. Those of long audio are made one at a time."""
        # A microphone's usual chunk needs no checks, and at that size they would cost the most.
        if type(audio) is bytes and len(audio) <= BLOCK and not self._partial:
            count, partial = divmod(len(audio), 2 * self._channels)
            if not partial:
                self.length = count * self._ratio
                return [audio if self._passes else self._block(np.frombuffer(audio, _PCM))]
        frames, step = self._frames(audio), max(BLOCK // self._channels, 1)
        self.length = len(frames) * self._ratio
        return (self._block(frames[at : at + step].ravel()) for at in range(0, len(frames), step))

    def finish(self) -> bytes:
        """What the resampler held back. The next chunk starts a new stream."""
        self._partial = b""
        if self._resampler is None:
            return b""
        rest = self._pcm(np.zeros(0, np.float32), last=True)
        self._resampler.clear()
        return rest

    def _block(self, samples: NDArray[Any]) -> bytes:
        """The PCM of whole frames, whose channels take turns."""
        if self._passes and samples.dtype == _PCM:
            return samples.tobytes()
        channels, floats = self._channels, samples.astype(np.float32)
        mono = floats[::channels]
        for channel in range(1, channels):  # `mean` takes far longer over so short an axis
            mono = mono + floats[channel::channels]
        mono *= (_FULL_SCALE if samples.dtype.kind == "f" else 1) / channels
        return self._pcm(mono)

    def _pcm(self, mono: NDArray[np.float32], last: bool = False) -> bytes:
        if self._resampler is not None:
            mono = self._resampler.resample_chunk(mono[:, None], last)
        if not len(mono):  # the resampler gives its output in bursts
            return b""
        whole = np.minimum(np.maximum(np.rint(mono), -_FULL_SCALE), _FULL_SCALE - 1)
        return bytes(whole.astype(_PCM).tobytes())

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
