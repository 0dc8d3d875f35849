"""Reading a sound file to its end, or saying why not.

libsndfile gives what it can of a damaged file, and seldom calls that an error. Words that were
never decoded would pass for words that were never said, so each format's loss is looked for here.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from io import FileIO
from pathlib import Path
from typing import Any

from inferd.ipc.errors import InvalidInput, LimitExceeded
from inferd.sdk._extras import require
from inferd.sdk.kws._audio import BLOCK, Converter

MAX_SECONDS = 4 * 3600

_SHORT_DATA = re.compile(r"^\s*(?:data|SSND) : (\d+) \(should be (\d+)\)", re.MULTILINE)
_UNKNOWN_SIZE = 0x7F00_0000  # a recorder that writes to a pipe declares 2 GiB or so
_UNKNOWN_FRAMES = 2**63 - 1
_LONGEST_OGG_PAGE = 27 + 255 + 255 * 255
_TRAILER = 4096  # bytes of tags and padding that may follow compressed audio


def read_audio(path: Path, rate: int) -> Iterator[bytes]:
    """A sound file as 16-bit mono at `rate`, a little at a time."""
    with _opened(path) as (file, sound):
        converter = Converter(sound.samplerate, sound.channels, rate)
        stated = sound.frames if _states_length(file, sound) else 0
        _check_limit(path, stated / sound.samplerate)
        if file.seekable():
            _check_ending(file, sound)
        frames = 0
        while len(block := sound.read(BLOCK // sound.channels, "float32", always_2d=True)):
            frames += len(block)
            _check_limit(path, frames / sound.samplerate)
            yield from converter.convert(block)
        if not frames:
            raise InvalidInput("it holds no audio")
        heard = f"{frames / sound.samplerate:.2f} s"
        if frames < stated:
            raise InvalidInput(
                f"it is cut short or damaged, with {heard} of {stated / sound.samplerate:.2f} s"
            )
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


def _states_length(file: FileIO, sound: Any) -> bool:
    """Without a Xing or Info frame, the length of an MP3 is a guess from its first bit rate."""
    if not file.seekable() or sound.frames == _UNKNOWN_FRAMES:
        return False
    if sound.format != "MP3":
        return True
    tag, start = os.pread(file.fileno(), 10, 0), 0
    if tag.startswith(b"ID3"):  # its size has seven bits to a byte
        start = 10 + sum(byte << 7 * place for place, byte in enumerate(tag[:5:-1]))
    return bool(re.search(b"Xing|Info", os.pread(file.fileno(), 48, start)))


def _check_ending(file: FileIO, sound: Any) -> None:
    """For the formats in which libsndfile takes the length from what is left of the file."""
    if (short := _SHORT_DATA.search(sound.extra_info)) and (
        int(short[2]) < int(short[1]) < _UNKNOWN_SIZE
    ):
        raise InvalidInput(f"it is cut short, with {short[2]} of {short[1]} bytes of audio")
    if sound.format == "OGG":  # whose end-of-stream bit proves nothing: recorders leave it out
        page = _tail(file, _LONGEST_OGG_PAGE).rpartition(b"OggS\0")[2]
        if len(page) < 22 or len(page) < 22 + page[21] + sum(page[22 : 22 + page[21]]):
            raise InvalidInput("it is cut short, in the middle of an Ogg page")


def _goes_on(file: FileIO) -> bool:
    """Whether the decoder stopped well before the end. An APE tag there can hold a picture."""
    unread = os.fstat(file.fileno()).st_size - file.tell()
    return unread > _TRAILER and b"APETAGEX" not in _tail(file, _TRAILER)


def _tail(file: FileIO, length: int) -> bytes:
    return os.pread(file.fileno(), length, max(os.fstat(file.fileno()).st_size - length, 0))
