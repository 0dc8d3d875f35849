"""Reading whatever libsndfile reads.

A file that merely ends early is heard as far as it goes. One with audio that the decoder leaves
out is refused, because those words would pass for words that were never said.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from io import FileIO
from pathlib import Path
from typing import Any

from inferd.ipc.errors import InvalidInput, LimitExceeded
from inferd.sdk.extras import require
from inferd.sdk.kws._audio import BLOCK, Converter

MAX_SECONDS = 4 * 3600

_UNKNOWN_FRAMES = 2**63 - 1
_TRAILER = 4096  # bytes of tags and padding that may follow compressed audio


def read_audio(path: Path, rate: int) -> Iterator[bytes]:
    """A sound file as 16-bit mono at `rate`, a little at a time."""
    with _opened(path) as (file, sound):
        converter = Converter(sound.samplerate, sound.channels, rate)
        # The length of an MP3 may be a guess from its first bit rate.
        known = file.seekable() and sound.frames != _UNKNOWN_FRAMES and sound.format != "MP3"
        stated = sound.frames if known else 0
        _check_limit(path, stated / sound.samplerate)
        frames = 0
        while len(block := sound.read(BLOCK // sound.channels, "float32", always_2d=True)):
            frames += len(block)
            _check_limit(path, frames / sound.samplerate)
            yield from converter.convert(block)
        if not frames:
            raise InvalidInput("it holds no audio")
        heard = f"{frames / sound.samplerate:.2f} s"
        if frames < stated:
            raise InvalidInput(f"it is damaged, with {heard} of {stated / sound.samplerate:.2f} s")
        if file.seekable() and sound.format in ("MP3", "OGG") and _goes_on(file):
            raise InvalidInput(
                f"only its first {heard} can be decoded, since it was joined from several files "
                "or does not state its length; save it again, for example as FLAC"
            )
        yield converter.finish()


@contextmanager
def _opened(path: Path) -> Iterator[tuple[FileIO, Any]]:
    soundfile = require("soundfile", "audio")
    try:
        with FileIO(path) as file, soundfile.SoundFile(file.fileno(), closefd=False) as sound:
            # Or soundfile seeks after each read, which hides the gaps in a damaged Ogg.
            sound.seekable = lambda: False
            yield file, sound
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror}") from None
    except soundfile.LibsndfileError as error:
        raise InvalidInput(f"{path} is not usable audio: {error.error_string}") from None
    except InvalidInput as error:
        raise InvalidInput(f"{path} is not usable audio: {error}") from None


def _check_limit(path: Path, seconds: float) -> None:
    if seconds > MAX_SECONDS:
        raise LimitExceeded(
            f"{path} plays for {seconds:.0f} s, past the limit of {MAX_SECONDS} s; "
            "feed longer audio in chunks"
        )


def _goes_on(file: FileIO) -> bool:
    """Whether the decoder stopped well before the end. An APE tag there can hold a picture."""
    tail = os.fstat(file.fileno()).st_size - _TRAILER
    return file.tell() < tail and b"APETAGEX" not in os.pread(file.fileno(), _TRAILER, tail)
