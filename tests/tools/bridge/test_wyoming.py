"""The bridge, with the clients and events of the `wyoming` package."""

import asyncio
import io
import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import numpy as np
import psutil
import pytest
import soundfile
from wyoming.audio import AudioChunk, AudioStart, AudioStop
from wyoming.client import AsyncClient
from wyoming.event import Event, read_event, write_event
from wyoming.info import Describe, Info
from wyoming.ping import Ping
from wyoming.wake import Detect

from inferd.sdk import Client, InvalidInput, Service
from inferd.tools.bridge.wyoming import events
from inferd.tools.bridge.wyoming.command import _listening
from tests.support import inferd, wait_until, worker_pid
from tests.support.media import TONE_OPTIONS, tone_model, tones


@contextmanager
def bridging(service, *arguments, uri="tcp://127.0.0.1:0", stop=subprocess.Popen.terminate):
    command = [sys.executable, "-P", "-m", "inferd.tools", "bridge", "wyoming", *arguments]
    command += [f"--uri={uri}", f"--dir={service.dir}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as bridge:
        try:
            yield bridge.stdout.readline().split()[2]
        finally:
            stop(bridge)
    assert bridge.returncode == 0


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    model = tone_model(tmp_path_factory.mktemp("wyoming") / "tones.tflite")
    engines = {
        name: {"plugin": "keyword-spotting", "model": model, "options": options}
        for name, options in [
            ("tones", TONE_OPTIONS),
            ("hum", {**TONE_OPTIONS, "labels": ["Hum", "unknown", "silence"]}),
        ]
    }
    engines["hum"]["channels"] = ["zmq"]
    with Service(config={"engines": {**engines, "probe": {"plugin": "probe"}}}) as service:
        yield service


@pytest.fixture(scope="module")
def uri(service):
    with bridging(service, "tones", "hum") as uri:
        yield uri


def chunks(pcm, rate=16_000, width=2, channels=1, size=2048):
    pcm = bytes(pcm)
    return [
        AudioChunk(rate, width, channels, pcm[start : start + size], 5000 + start // 32)
        for start in range(0, len(pcm), size)
    ]


def stream(audio):
    return [AudioStart(16_000, 2, 1), *chunks(audio), AudioStop()]


def talk(uri, *steps):
    """Each step is a list of messages, which gives a list of answers, or a function to call."""

    async def exchange(peer, messages):
        for message in [*messages, Ping("done")]:
            await peer.write_event(message if isinstance(message, Event) else message.event())
        answers = []
        while (event := await peer.read_event()) and event.data.get("text") != "done":
            answers.append(event)
        return answers

    async def run():
        async with AsyncClient.from_uri(uri) as peer:
            return [step() if callable(step) else await exchange(peer, step) for step in steps]

    return asyncio.run(run())


def names(answers):
    return [event.data.get("name", event.type) for event in answers]


def offered(answers):
    return [(each.name, each.phrase) for each in Info.from_event(*answers).wake[0].models]


def test_it_describes_a_model_for_each_word(uri):
    ((event,),) = talk(uri, [Event("unheard-of"), Describe()])
    (program,) = Info.from_event(event).wake
    words = [(each.name, each.phrase) for each in program.models if each.installed]
    assert words == [("tones:low", "low"), ("tones:high", "high"), ("hum", "Hum")]


def test_it_hears_the_words_that_are_asked_for(uri):
    song = stream(tones("low", "high"))
    answers = talk(
        uri,
        song,
        [Detect(["tones:high"]), *song],
        [Detect(["hum"]), *song],
        stream(tones("high")),
        [Detect(["unheard-of"]), *song],
        [Detect(["tones"]), *song],
    )
    assert [*map(names, answers)] == [
        ["tones:low", "hum", "tones:high"],
        ["tones:high"],
        ["hum"],
        ["not-detected"],
        ["not-detected"],
        ["tones:low", "tones:high"],
    ]
    assert 6900 < answers[1][0].data["timestamp"] < 7500


def test_a_satellite_needs_neither_start_nor_stop(uri):
    assert names(*talk(uri, [Detect(["hum"]), *chunks(tones("low"))])) == ["hum"]


def test_a_start_drops_the_stream_before(uri):
    cut = [Detect(["hum"]), *chunks(tones("low")[:7900])]
    assert names(*talk(uri, [*cut, AudioStop()])) == ["hum"]
    assert names(*talk(uri, [*cut, *stream(bytes(9000))])) == ["not-detected"]


def test_audio_may_have_any_rate_and_width_and_change_them(uri):
    steps = []
    for rate, width, channels in [(8000, 2, 1), (44_100, 3, 2), (48_000, 4, 1), (22_050, 2, 3)]:
        wide = np.repeat(tones("high", rate=rate), channels).astype("<i4") << 16
        samples = wide.view("uint8").reshape(-1, 4)[:, -width:]
        steps.append(chunks(samples.tobytes(), rate, width, channels, 4001))
    assert [*map(names, talk(uri, *steps))] == [["tones:high"]] * 4


def test_short_chunks_are_heard_with_their_timestamps(uri):
    stereo = np.repeat(tones("high", rate=48_000), 2).reshape(-1, 960)
    short = [AudioChunk(48_000, 2, 2, each.tobytes(), 10 * at) for at, each in enumerate(stereo)]
    ((word,),) = talk(uri, short)
    assert (word.data["name"], 400 < word.data["timestamp"] < 900) == ("tones:high", True)


@pytest.fixture
def reloading(tmp_path):
    """A service whose engines "one" and "two" get their labels from the function that it has."""

    def configure(**labels):
        tables = [
            f'[engines.{name}]\nplugin = "keyword-spotting"\nmodel = "tones.tflite"\n'
            f"options = {{ labels = {words.split()}, features = {{}} }}\n"
            for name, words in labels.items()
        ]
        (tmp_path / "inferd.toml").write_text("".join(tables))

    def reload(**labels):
        configure(**labels)
        done = inferd("reload", f"--dir={service.dir}")
        assert done.returncode == 0, done.stderr

    tone_model(tmp_path / "tones.tflite")
    configure(one="do unknown silence", two="too few")
    with Service(config=tmp_path / "inferd.toml") as service:
        yield service, reload


def test_an_open_connection_hears_the_words_that_a_reload_brings(reloading):
    service, reload = reloading
    song, mended = chunks(np.r_[np.zeros(4000, "int16"), tones("low", "high")]), "a b silence"
    with bridging(service, "one") as uri:
        before, _, renamed, _, more = talk(
            uri,
            [Detect(["one"]), *song],
            lambda: reload(one="unknown la silence", two=mended),
            song,
            lambda: reload(one="do la silence", two=mended),
            song,
        )
    assert [*map(names, (before, renamed, more))] == [["one"], ["one"], ["one:do", "one:la"]]
    assert renamed[0].data["timestamp"] > before[0].data["timestamp"] + 1000


def test_an_engine_that_does_not_load_costs_only_its_own_words_until_it_is_mended(reloading):
    service, reload = reloading
    song = stream(tones("low", "high"))
    with bridging(service, "two", "one") as uri:
        assert "2 labels" in talk(uri, [Detect(["two"]), song[1]])[0][0].data["text"]
        few, heard, _, all_heard, many = talk(
            uri,
            [Describe()],
            song,
            lambda: reload(one="do unknown silence", two="unknown la silence"),
            song,
            [Describe()],
        )
    assert (offered(few), names(heard)) == ([("one", "do")], ["one"])
    assert (offered(many), names(all_heard)) == ([("two", "la"), ("one", "do")], ["one", "two"])


def test_a_connection_outlives_a_worker_and_its_sessions_end_with_it(uri, client):
    def kill():
        os.kill(worker_pid(client, "hum"), signal.SIGKILL)

    hum = chunks(np.r_[np.zeros(4000, "int16"), tones("low")])
    before, _, after = talk(uri, [Detect(["hum"]), *hum], kill, hum)
    assert names(before) == names(after) == ["hum"]
    wait_until(lambda: not client.status()["engines"]["hum"]["sessions"])


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        (b"hello\n", "not a Wyoming event"),
        (b"[1]\n", "not a Wyoming event"),
        (b"x" * 65_537, "header is past the limit"),
        (b'{"type": "audio-chunk", "payload_length": 9000000}\n', "past the limit of 4194304"),
        (b'{"type": "audio-chunk", "data": {"rate": 16000, "width": 2}}\n', "field `channels`"),
        (b'{"type": "audio-chunk", "data": {"rate": 9, "width": 2, "channels": 1}}\n', "not 9"),
    ],
    ids=range(6),
)
def test_a_bad_event_gets_an_error_and_ends_its_connection(uri, raw, message):
    address = ("127.0.0.1", int(uri.rpartition(":")[2]))
    with socket.create_connection(address) as peer, peer.makefile("rb") as answers:
        peer.sendall(raw)
        assert message in read_event(answers).data["text"]
        assert read_event(answers) is None


@pytest.mark.parametrize("part", ["data", "payload"])
def test_a_hang_up_inside_an_event_is_no_short_read(part):
    cut = io.BytesIO(f'{{"type": "audio-chunk", "{part}_length": 9}}\nabc'.encode())
    with pytest.raises(EOFError):
        events.read(cut)


def test_connections_are_bounded_in_number_and_in_idle_time(service, tmp_path):
    path = tmp_path / "wake"
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(path))
    limits = ["--max-connections=1", "--idle-timeout=1"]
    with (
        bridging(service, "hum", *limits, uri=f"unix://{path}") as uri,
        socket.socket(socket.AF_UNIX) as first,
        socket.socket(socket.AF_UNIX) as second,
        first.makefile("rwb") as file,
    ):
        first.connect(str(path))
        second.connect(str(path))
        assert second.recv(1) == b""
        write_event(Ping().event(), file)
        assert read_event(file).type == "pong"
        assert read_event(file) is None
        assert names(*talk(uri, [Describe()])) == ["info"]
    assert not path.exists()


def test_it_does_not_wait_for_a_path_whose_owner_is_busy(tmp_path):
    path = tmp_path / "wake"
    with (
        socket.create_server(str(path), family=socket.AF_UNIX, backlog=0),
        socket.socket(socket.AF_UNIX) as waiting,
    ):
        waiting.connect(str(path))
        with pytest.raises(InvalidInput, match="is in use"), _listening(f"unix://{path}"):
            pass
    assert path.is_socket()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["hum"], "Missing option '--uri'"),
        (["hum", "--uri=tcp://:10400"], "neither tcp://HOST:PORT nor"),
        (["probe", "--uri=tcp://127.0.0.1:0"], "runs probe, not keyword-spotting"),
    ],
)
def test_it_does_not_start_without_an_address_and_keyword_engines(service, arguments, message):
    done = inferd("bridge", "wyoming", *arguments, f"--dir={service.dir}")
    assert done.returncode
    assert message in done.stderr


def test_published_models_hear_their_own_word_alone(data):
    def clip(name):
        return stream(soundfile.read(folder / f"{name}.wav", dtype="int16")[0])

    def kill():
        os.kill(worker_pid(client, "okay_nabu"), signal.SIGKILL)

    folder, words = data / "public/voice", ("okay_nabu", "alexa")
    engines = {w: {"plugin": "keyword-spotting", "model": folder / f"{w}.json"} for w in words}
    with (
        Service(config={"engines": engines}) as service,
        Client(service.dir) as client,
        bridging(service, *words) as uri,
    ):
        nabu, alexa, only = clip("okay_nabu_1"), clip("alexa_1"), [Detect(["okay_nabu"])]
        loud = soundfile.read(folder / "okay_nabu_2.wav")[0] * 3
        (eight_bit,) = talk(uri, chunks((loud * 128 + 128).round().astype("uint8"), width=1))
        (info,), *heard, _, last = talk(uri, [Describe()], nabu, alexa, only + alexa, kill, nabu)
    assert [*map(names, [*heard, last])] == [
        ["okay_nabu"],
        ["alexa"],
        ["not-detected"],
        ["okay_nabu"],
    ]
    assert names(eight_bit) == ["okay_nabu"]
    model = Info.from_event(info).wake[0].models[0]
    assert (model.phrase, model.languages) == ("Okay Nabu", ["en"])


def test_a_sigterm_that_another_thread_takes_ends_it(service):
    def stop(bridge):
        process = psutil.Process(bridge.pid)
        try:
            wait_until(lambda: process.status() == psutil.STATUS_SLEEPING)
            newest = max(each.id for each in process.threads())
            os.kill(newest, signal.SIGTERM)  # Linux prefers the thread whose id is given
            bridge.wait(10)
        finally:
            bridge.kill()

    with ExitStack() as later, bridging(service, "tones", stop=stop) as uri:
        peer = later.enter_context(socket.create_connection(uri[6:].split(":")))
        peer.sendall(events.written(Ping()))
        assert b"pong" in peer.recv(100)
