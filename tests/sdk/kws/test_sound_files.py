import os
from pathlib import Path

import numpy as np
import pytest
import soundfile

from inferd.sdk import InvalidInput, LimitExceeded
from inferd.sdk.kws import _sound_files
from inferd.sdk.kws._sound_files import read_audio

RATE = 16_000
# Noise and then a hum, so that a compressor's bit rate falls.
SOUND = np.r_[
    np.random.default_rng(0).uniform(-0.5, 0.5, 4 * RATE), np.sin(np.arange(RATE) / 9) / 2
]
ID3 = b"ID3\3\0\0\0\0\x08\0" + bytes(1024)


@pytest.fixture
def saved(tmp_path):
    def saved(name, change, sound=SOUND, **how):
        soundfile.write(path := tmp_path / name, sound, RATE, **how)
        path.write_bytes(change(path.read_bytes()))
        return path

    return saved


def seconds(path):
    return sum(map(len, read_audio(path, RATE))) / 2 / RATE


def half(raw):
    return raw[: len(raw) // 2]


def without_xing(raw):
    return raw[raw.index(raw[:2], 100) :]


def piped_wav(raw):
    return raw[:4] + b"\x24\0\0\x80" + raw[8:40] + b"\0\0\0\x80" + raw[44:]


def piped_flac(raw):
    return raw[:22] + bytes(4) + raw[26:]


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("a.wav", piped_wav),
        ("a.wav", lambda raw: raw[:40] + (len(raw) - 44 + 16).to_bytes(4, "little") + raw[44:]),
        ("a.flac", piped_flac),
        ("a.ogg", lambda raw: raw + b"TAG" + bytes(125)),
        ("a.mp3", lambda raw: ID3 + raw + b"TAG" + bytes(125)),
        ("a.mp3", lambda raw: raw + bytes(9000) + b"APETAGEX" + bytes(24)),
    ],
)
def test_a_file_with_tags_or_no_true_length_is_whole(saved, name, change):
    assert seconds(saved(name, change)) == 5


def test_so_is_an_mp3_whose_length_is_guessed_too_long(saved):
    quiet_start = np.r_[np.zeros(RATE), SOUND]
    assert seconds(saved("a.mp3", without_xing, quiet_start)) == pytest.approx(6, abs=0.2)


@pytest.mark.parametrize("name", ["a.wav", "a.aiff", "a.w64", "a.ogg", "a.mp3"])
def test_a_file_that_ends_early_is_heard_as_far_as_it_goes(saved, name):
    path = saved(name, lambda raw: raw[: len(raw) * 3 // 4])
    with soundfile.SoundFile(path) as sound:
        assert 2 < seconds(path) == len(sound.read(len(SOUND))) / RATE < 5


def test_a_pipe_is_read_until_it_ends(saved):
    reader, writer = os.pipe()
    with os.fdopen(reader, "rb"):
        os.write(writer, saved("a.wav", piped_wav, SOUND[:1600]).read_bytes())
        os.close(writer)
        assert seconds(Path(f"/proc/self/fd/{reader}")) == 0.1


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("a.wav", lambda raw: raw[:40] + bytes(4), "holds no audio"),
        ("a.wav", lambda raw: raw[:24] + b"\1\0\0\0" + raw[28:], "sample rate is from 4000"),
        ("a.wav", lambda raw: b"", "Format not recognised"),
        ("a.flac", half, "not usable audio"),
        ("a.ogg", lambda raw: half(raw) + b"oops" + raw[len(half(raw)) + 4 :], "is damaged"),
        ("a.mp3", lambda raw: raw * 2, "only its first 5.00 s can be decoded"),
    ],
)
def test_a_broken_file_is_named_with_its_fault(saved, name, damage, message):
    path = saved(name, damage)
    with pytest.raises(InvalidInput, match=message) as caught:
        seconds(path)
    assert str(path) in str(caught.value)


def test_an_mp3_whose_length_is_guessed_too_short_is_not_heard_in_part(saved):
    loud_start = np.r_[SOUND[:RATE], np.tile(SOUND[-RATE:], 20)]
    with pytest.raises(InvalidInput, match="does not state its length"):
        seconds(saved("a.mp3", without_xing, loud_start))


def test_a_file_past_the_limit_is_refused_before_it_is_read(saved):
    size = 5 * 3600 * 2 * RATE
    path = saved("long.wav", lambda raw: raw[:40] + size.to_bytes(4, "little"))
    os.truncate(path, 44 + size)
    with pytest.raises(LimitExceeded, match="plays for 18000 s, past the limit of 14400"):
        next(read_audio(path, RATE))


def test_and_one_of_unknown_length_when_it_gets_there(saved, monkeypatch):
    monkeypatch.setattr(_sound_files, "MAX_SECONDS", 1)
    with pytest.raises(LimitExceeded, match="past the limit of 1 s"):
        seconds(saved("a.flac", piped_flac))
