"""The bridge's speech to text and text to speech, with the client of the `wyoming` package."""

import asyncio
from pathlib import Path

import numpy as np
import pytest
from wyoming.asr import Transcribe, Transcript
from wyoming.audio import AudioChunk, AudioStart, AudioStop
from wyoming.client import AsyncClient
from wyoming.event import Event
from wyoming.info import Describe, Info
from wyoming.tts import (
    Synthesize,
    SynthesizeChunk,
    SynthesizeStart,
    SynthesizeStop,
    SynthesizeVoice,
)
from wyoming.wake import Detect

from inferd.sdk import LimitExceeded, Service
from inferd.tools.bridge.wyoming import asr, tts
from inferd.tools.bridge.wyoming.events import Format
from tests.support import inferd, wait_until
from tests.support.media import TONE_OPTIONS, tone_model, tones
from tests.tools.bridge.test_wyoming import bridging, chunks, names, stream, talk

SPOKEN = ["audio-start", "audio-chunk", "audio-chunk", "audio-stop"]


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    model = tone_model(tmp_path_factory.mktemp("wyoming") / "tones.tflite")
    engines = {name: {"plugin": name} for name in ("ear", "mouth", "plain-mouth")}
    engines["tones"] = {"plugin": "keyword-spotting", "model": model, "options": TONE_OPTIONS}
    plugins = Path(__file__).parent / "plugins"
    with Service(config={"plugin_path": [plugins], "engines": engines}) as service:
        yield service


@pytest.fixture(scope="module")
def uri(service):
    with bridging(service, "tones", "--asr=ear", "--tts=mouth") as uri:
        yield uri


def audio_of(answers):
    return b"".join(each.payload or b"" for each in answers)


def words_of(answers):
    return audio_of(answers).decode("utf-16-le")


def said(text):
    return stream(text.encode("utf-16-le"))


def test_it_describes_all_three_services(uri):
    ((event,),) = talk(uri, [Describe()])
    info = Info.from_event(event)
    assert [each.name for each in info.wake[0].models] == ["tones:low", "tones:high"]
    assert [(each.name, each.languages) for each in info.asr[0].models] == [("ear", ["en"])]
    voices = [(each.name, each.languages, each.attribution.name) for each in info.tts[0].voices]
    assert voices == [("plain", ["en_GB"], "tests"), ("loud", ["en_GB"], "tests")]
    assert info.tts[0].supports_synthesize_streaming


def test_a_sentence_is_spoken_and_comes_back_as_text(uri):
    (spoken,) = talk(uri, [Synthesize("Schöne Grüße. Bye.", SynthesizeVoice("loud"))])
    assert names(spoken) == SPOKEN
    assert AudioStart.from_event(spoken[0]) == AudioStart(16_000, 2, 1, 0)
    ((event,),) = talk(uri, [Transcribe(language="de"), *spoken])
    assert Transcript.from_event(event) == Transcript("SCHÖNE GRÜSSE. BYE.", language="de")


def test_text_in_pieces_is_spoken_once_and_as_each_sentence_ends(uri):
    pieces = ["Ask Dr", ". Who for 3.", "5 apples. Th", "en go"]
    early, first, last, after = talk(
        uri,
        [SynthesizeStart(SynthesizeVoice("loud")), *map(SynthesizeChunk, pieces[:2])],
        [SynthesizeChunk(pieces[2])],
        [SynthesizeChunk(pieces[3]), Synthesize("".join(pieces)), SynthesizeStop()],
        [Synthesize("Whole")],
    )
    assert early == []
    assert (names(first), words_of(first)) == (SPOKEN, "ASK DR. WHO FOR 3.5 APPLES.")
    assert (names(last), words_of(last)) == ([*SPOKEN, "synthesize-stopped"], "THEN GO")
    assert words_of(after) == "Whole"


def test_a_peer_is_answered_even_if_there_is_nothing_to_say_or_to_hear(uri):
    blank, no_pieces, hushed, (unheard,) = talk(
        uri,
        [Synthesize(" ")],
        [SynthesizeStart(), SynthesizeStop()],
        [SynthesizeStart(), SynthesizeChunk("Hush. Now."), SynthesizeStop()],
        [Transcribe(), *said("")],
    )
    assert (names(blank), audio_of(blank)) == (["audio-start", "audio-chunk", "audio-stop"], b"")
    assert names(no_pieces) == [*names(blank), "synthesize-stopped"]
    assert names(hushed) == [*SPOKEN, "synthesize-stopped"]
    assert unheard.data["text"] == ""


@pytest.mark.parametrize("text", ["no end in sight " * 200, "x" * 3000], ids=["words", "letters"])
def test_text_that_runs_on_is_cut_and_none_is_lost(text):
    sentences = tts._Sentences()
    parts = [part for at in range(0, len(text), 7) for part in sentences.add(text[at : at + 7])]
    parts.append(sentences.finish())
    assert max(map(len, parts)) < tts.LONGEST + 7
    assert (" " if " " in text else "").join(parts) == text.strip()


def test_audio_goes_to_the_service_that_was_asked_for_last(uri):
    song = stream(tones("high"))
    answers = talk(uri, song, [Transcribe(language="count"), *song], said("Hi"), [Detect(), *song])
    assert [*map(names, answers)] == [
        ["tones:high"],
        ["transcript"],
        ["transcript"],
        ["tones:high"],
    ]
    assert answers[2][0].data["text"] == "Hi"


@pytest.mark.parametrize(("rate", "width", "channels"), [(8000, 1, 1), (44_100, 3, 2)])
def test_the_engine_hears_any_audio_at_16_khz(uri, rate, width, channels):
    click = np.zeros((rate, channels, width), np.uint8) + np.uint8(128 * (width == 1))
    click[rate // 4, :, -1] += 100
    dropped = chunks(bytes(500))
    audio = chunks(click.tobytes(), rate, width, channels, 4001)
    start = AudioStart(rate, width, channels)
    ((event,),) = talk(uri, [Transcribe(language="count"), *dropped, start, *audio, AudioStop()])
    assert event.data["text"] == "16000 4000"


def test_an_utterance_is_bounded():
    utterance, second = asr._Utterance(), bytes(2 * asr.RATE)
    for _ in range(asr.LONGEST):
        utterance.add(Format(asr.RATE, 2, 1), second)
    with pytest.raises(LimitExceeded, match="120 s"):
        utterance.add(Format(asr.RATE, 2, 1), second)


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([Synthesize("Hi", SynthesizeVoice("bass"))], "there is no voice 'bass'"),
        ([Event("synthesize", {"text": "<speak/>", "text_format": "ssml"})], "not 'ssml'"),
        ([Event("synthesize")], "missing required field `text`"),
        ([SynthesizeChunk("Hi")], "no synthesize-start"),
        ([Synthesize("floats")], "not a rate and int16 samples"),
        ([Synthesize("rates")], "from 16000 to 8000 Hz"),
        ([Transcribe(language="number"), *said("Hi")], "gave int, not text"),
        ([Transcribe(), AudioChunk(100, 2, 1, b"")], "a sample rate is from 4000"),
    ],
)
def test_a_failure_reaches_the_peer_with_its_cause(uri, messages, cause):
    async def run():
        async with AsyncClient.from_uri(uri) as peer:
            for message in messages:
                await peer.write_event(message if isinstance(message, Event) else message.event())
            while (event := await peer.read_event()).type != "error":
                pass
            return event.data["text"]

    assert cause in asyncio.run(run())


def test_a_peer_that_hangs_up_stops_the_voice(uri, client, tmp_path):
    async def run():
        async with AsyncClient.from_uri(uri) as peer:
            await peer.write_event(Synthesize(f"endless {tmp_path / 'closed'}").event())
            assert (await peer.read_event()).type == "audio-start"

    asyncio.run(run())
    wait_until((tmp_path / "closed").exists, timeout=8)  # before `reader_timeout` would end it
    wait_until(lambda: client.status()["engines"]["mouth"]["sessions"] == 0)


def test_it_serves_speech_alone_from_plugins_that_do_not_describe_themselves(service):
    with bridging(service, "--asr=ear", "--tts=plain-mouth", "--language=nl") as uri:
        (event,), spoken, (heard,) = talk(
            uri, [Describe()], [Synthesize("Hoi", SynthesizeVoice("plain-mouth"))], said("Hoi")
        )
    info = Info.from_event(event)
    assert info.wake == []
    assert [(each.name, each.languages) for each in info.tts[0].voices] == [("plain-mouth", ["nl"])]
    assert words_of(spoken) == heard.data["text"] == "Hoi"


@pytest.mark.parametrize(("arguments", "cause"), [([], "--asr or --tts"), (["--tts=x"], "'x'")])
def test_it_does_not_start_without_an_engine(service, arguments, cause):
    done = inferd(
        "bridge", "wyoming", *arguments, "--uri=tcp://127.0.0.1:0", f"--dir={service.dir}"
    )
    assert done.returncode
    assert cause in done.stderr
