"""Mel-frequency cepstral coefficients of a window that slides over a stream of audio.

Each window is divided by its own largest sample. A magnitude spectrum is linear in that gain, so
a frame's mel energies are computed once and serve every window that holds the frame; only the
logarithm and the DCT are done again.
"""

from collections import deque
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

Samples = Annotated[int, Meta(ge=1, le=2**20)]
Channels = Annotated[int, Meta(ge=1, le=1024)]

FULL_SCALE = 32768
PAUSE = 0.25  # of the loudest magnitude in a window, which is 12 dB less


class Features(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The defaults are those of MLPerf Tiny. Lengths are in samples, frequencies in hertz."""

    sample_rate: Annotated[int, Meta(ge=1000, le=192_000)] = 16_000
    window: Samples = 16_000
    frame_length: Annotated[int, Meta(ge=2, le=2**14)] = 480
    frame_step: Samples = 320
    mel_bands: Channels = 40
    lowest: Annotated[float, Meta(ge=0)] = 20.0
    highest: float = 4000.0
    coefficients: Channels = 10
    gain: Literal["peak", "none"] = "peak"

    def __post_init__(self) -> None:
        if self.frame_length > self.window:
            raise ValueError(f"frame_length is longer than the window of {self.window}")
        if not self.lowest < self.highest <= self.sample_rate / 2:
            raise ValueError(f"highest must be above lowest, and at most {self.sample_rate / 2:g}")
        if self.coefficients > self.mel_bands:
            raise ValueError(f"there are more coefficients than the {self.mel_bands} mel_bands")

    @property
    def frames(self) -> int:
        return 1 + (self.window - self.frame_length) // self.frame_step


class Mfcc:
    """The tables for one set of features, which every stream shares."""

    def __init__(self, features: Features) -> None:
        self.features = features
        length, bands = features.frame_length, features.mel_bands
        self._fft_length = 1 << (length - 1).bit_length()
        self._hann = (0.5 - 0.5 * np.cos(2 * np.pi * np.arange(length) / length)) / FULL_SCALE
        bins = _mel(np.fft.rfftfreq(self._fft_length, 1 / features.sample_rate))[:, None]
        edges, width = np.linspace(
            _mel(features.lowest), _mel(features.highest), bands + 2, retstep=True
        )
        heard = bins[bins[:, 0] <= edges[-1]]  # no filter reaches the rest
        self._filters = np.maximum(0, 1 - np.abs(heard - edges[1:-1]) / width).astype(np.float32)
        angles = np.outer(np.arange(bands) + 0.5, np.arange(features.coefficients)) * np.pi / bands
        self._dct = (np.cos(angles) * np.sqrt(2 / bands)).astype(np.float32)

    def energies(self, samples: NDArray[np.int16]) -> NDArray[np.float32]:
        """One row of mel bands for each whole frame."""
        length, step = self.features.frame_length, self.features.frame_step
        shape = (1 + (len(samples) - length) // step, length)
        frames = np.ndarray(shape, np.int16, samples, strides=(2 * step, 2))
        spectra = np.fft.rfft(frames * self._hann, self._fft_length)
        magnitudes = np.abs(spectra[:, : len(self._filters)].astype(np.complex64))
        return np.asarray(magnitudes.dot(self._filters))

    def cepstrum(self, energies: NDArray[np.float32], peak: int) -> NDArray[np.float32]:
        """`peak` is the window's largest sample, by sign and not by magnitude, as in training."""
        scaled = energies * (FULL_SCALE / peak if self.features.gain == "peak" and peak > 0 else 1)
        scaled += 1e-6
        return np.asarray(np.log(scaled, out=scaled).dot(self._dct))


class DcOffset:
    """The level at which a microphone rests. It would pass for the peak of a quiet window.

    It is the median of the means of the latest `hops` hops, which a word hardly moves.
    """

    def __init__(self, hops: int) -> None:
        self.level = 0
        self._means: deque[float] = deque(maxlen=hops)

    def remove(self, samples: NDArray[np.int16]) -> NDArray[np.int16]:
        wide = samples.astype(np.int32)
        self._means.append(int(wide.sum(dtype=np.int64)) / len(wide))
        self.level = round(sorted(self._means)[len(self._means) // 2])
        if not self.level:
            return samples
        wide -= self.level
        return np.minimum(np.maximum(wide, -FULL_SCALE), FULL_SCALE - 1).astype(np.int16)


class SlidingWindow:
    """One stream's latest window, which starts as silence."""

    def __init__(self, mfcc: Mfcc) -> None:
        self._mfcc = mfcc
        self._samples = np.zeros(mfcc.features.window, np.int16)
        self._energies = np.zeros((mfcc.features.frames, mfcc.features.mel_bands), np.float32)

    def advance(self, samples: NDArray[np.int16]) -> NDArray[np.float32]:
        """Take in at most a window's length, and return the coefficients, a row for each frame."""
        step, window = self._mfcc.features.frame_step, self._samples
        _shift_in(window, samples)
        moved, misaligned = divmod(len(samples), step)
        kept = 0 if misaligned else max(len(self._energies) - moved, 0)
        _shift_in(self._energies, self._mfcc.energies(window[kept * step :]))
        return self._mfcc.cepstrum(self._energies, int(window.max()))

    def paused(self) -> bool:
        """Whether the latest frame is much quieter than the window's loudest."""
        levels = self._energies.sum(axis=1)
        return bool(levels[-1] <= PAUSE * levels.max())

    def loudest(self) -> int:
        """The sample of the window at which its loudest frame starts."""
        return int(self._energies.sum(axis=1).argmax()) * self._mfcc.features.frame_step


def _shift_in(old: NDArray[Any], new: NDArray[Any]) -> None:
    old[: -len(new)] = old[len(new) :]
    old[-len(new) :] = new


def _mel(hertz: Any) -> Any:
    return 1127 * np.log1p(hertz / 700)
