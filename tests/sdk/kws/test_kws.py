import array
import os
import signal
from queue import SimpleQueue

import numpy as np
import pytest
import soundfile

from inferd.sdk import (
    Client,
    Closed,
    InvalidInput,
    LimitExceeded,
    LoadFailed,
    Service,
    StateLost,
    WorkerDied,
    decode,
)
from inferd.sdk.kws import END, KeywordSpotter
from tests.support import inferd, worker_pid
from tests.support.detectors import with_metadata
from tests.support.media import TONE_OPTIONS, tone_model, tones

SONG = ["low", "high", "low"]


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kws")
    model, logits = tone_model(folder / "tones.tflite"), tone_model(folder / "raw.tflite", False)
    (folder / "labels.txt").write_bytes(b"\xef\xbb\xbflow\r\nhigh \r\nsilence\r\n\r\n")

    with_metadata(described := tone_model(folder / "described.tflite"), "do\nla\nsilence")
    with_metadata(spare := tone_model(folder / "spare.tflite"), "???\ndo\nla\nsilence")

    def engine(model, **options):
        return {
            "plugin": "keyword-spotting",
            "model": model,
            "options": {"features": {}, **options},
        }

    engines = {
        "tones": engine(model, labels=str(folder / "labels.txt")),
        "logits": engine(logits, **TONE_OPTIONS),
        "softmax": engine(logits, **TONE_OPTIONS, softmax=True, hop=0.07),
        "typed": engine(model, labels=["low", "_Background_Noise_", "Silence"]),
        "described": engine(described),
        "spare-label": engine(spare),
        "unlabelled": engine(model),
        "wrong-features": engine(model, **TONE_OPTIONS | {"features": {"coefficients": 13}}),
        "probe": {"plugin": "probe"},
    }
    with Service(config={"engines": engines}) as service:
        yield service


def spot(client, *chunks, engine="tones", **how):
    heard = []
    with KeywordSpotter(engine, heard.append, client=client, **how) as spotter:
        for chunk in chunks:
            spotter.feed(chunk)
    return heard


def spot_file(client, path):
    heard = []
    with KeywordSpotter("tones", heard.append, client=client) as spotter:
        spotter.feed_file(path)
    return heard


def labels(detections):
    return [each.label for each in detections]


def cut(audio, size):
    return [audio[start : start + size] for start in range(0, len(audio), size)]


@pytest.mark.parametrize("channel", ["zmq", "lane"])
def test_each_word_is_heard_once_at_its_time(client, channel):
    heard = spot(client, tones(*SONG), channel=channel)
    assert labels(heard) == SONG
    for index, each in enumerate(heard):
        assert 0.4 < each.time - 1.5 * index < 1
        assert 0.8 <= each.score <= 1


def test_the_size_and_type_of_chunks_do_not_matter(client):
    audio = tones(*SONG)
    wanted = spot(client, audio)
    for size in (37, 3200, 50_001):
        assert spot(client, b"", *cut(audio.tobytes(), size)) == wanted
    assert spot(client, *cut(audio / 32768, 999)) == wanted
    assert spot(client, audio.astype(">i2")) == wanted
    assert spot(client, array.array("h", audio.tobytes())) == wanted


def test_nor_do_they_when_the_audio_is_converted(client):
    stereo = np.repeat(tones(*SONG, rate=44_100)[:, None], 2, axis=1)
    form = {"sample_rate": 44_100, "channels": 2}
    wanted = spot(client, stereo, **form)
    assert labels(wanted) == SONG
    assert spot(client, *cut(stereo.tobytes(), 1001), **form) == wanted


def test_the_plugin_takes_raw_pcm_cut_anywhere(client):
    values = []
    with client.prepare("tones") as session:
        assert decode(session.prepared) == (16_000, 1600, "low", "high", "silence")
        futures = [session.submit(chunk) for chunk in cut(tones(*SONG).tobytes(), 2999)]
        for future in [*futures, session.submit(b"", operation=END)]:
            with future.result() as result:
                values += decode(result)
    assert values == [value for each in spot(client, tones(*SONG)) for value in each]


def test_streams_do_not_mix(service, client):
    first, second = [], []
    with (
        Client(service.dir) as other,
        KeywordSpotter("tones", first.append, client=client) as one,
        KeywordSpotter("tones", second.append, client=other) as two,
    ):
        for low, high in zip(cut(tones("low"), 1700), cut(tones("high"), 1700), strict=True):
            one.feed(low)
            two.feed(high)
    assert (first, second) == (spot(client, tones("low")), spot(client, tones("high")))


def test_detections_arrive_while_the_caller_does_nothing(service, monkeypatch):
    monkeypatch.setenv("INFERD_DIR", str(service.dir))
    heard = SimpleQueue()
    with KeywordSpotter("tones", heard.put) as spotter:
        spotter.feed(tones("high")[:16_000])
        assert heard.get(timeout=30).label == "high"


def test_finishing_hears_the_last_word_and_starts_a_new_stream(client):
    heard = []
    with KeywordSpotter("tones", heard.append, client=client) as spotter:
        for _ in range(2):
            spotter.feed(tones("low")[:9000])
            spotter.finish()
        assert labels(heard) == ["low", "low"]
        assert heard[0] == heard[1]
    with pytest.raises(Closed):
        spotter.feed(b"")


def test_silence_is_no_word_and_no_error(client):
    assert spot(client, bytes(64_000), np.full(20_000, -3, "int16")) == spot(client) == []


@pytest.mark.parametrize("engine", ["described", "spare-label"])
def test_a_model_brings_its_own_labels(client, engine):
    assert labels(spot(client, tones("low", "high"), engine=engine)) == ["do", "la"]


def test_background_is_background_however_it_is_typed(client):
    assert labels(spot(client, tones(*SONG), engine="typed")) == ["low", "low"]


@pytest.mark.parametrize("offset", [-15_000, 9000])
def test_the_offset_of_a_microphone_changes_nothing(client, offset):
    audio = tones(*SONG)
    assert spot(client, audio + np.int16(offset)) == spot(client, audio)
    assert labels(spot(client, audio)) == SONG


def test_recorded_words_survive_an_offset_and_a_header_that_counts_too_much(data, tmp_path):
    clean = data / "inputs/kws/right_left_up.wav"
    audio, rate = soundfile.read(clean, dtype="int16")
    soundfile.write(tmp_path / "offset.wav", audio // 32 - 1000, rate)
    (tmp_path / "short.wav").write_bytes(clean.read_bytes()[:-16])
    engine = {"plugin": "keyword-spotting", "model": data / "models/kws_ref_model.tflite"}
    with Service(config={"engines": {"tones": engine}}) as service, Client(service.dir) as client:
        for name in ("offset.wav", "short.wav"):
            assert labels(spot_file(client, tmp_path / name)) == ["right", "left", "up"]


def test_a_session_that_is_reset_begins_a_new_stream(client):
    audio = tones("low").tobytes()
    with client.prepare("tones") as session:
        with session.process(audio) as result:
            first = decode(result)
        session.process(tones("high")[:7777].tobytes()).free()
        session.reset()
        with session.process(audio) as result:
            assert decode(result) == first != ()


def test_so_does_a_spotter(client):
    heard = []
    with KeywordSpotter("tones", heard.append, client=client) as spotter:
        spotter.feed(tones("high")[:5000])
        spotter.reset()
        spotter.feed(tones("low"))
    assert heard == spot(client, tones("low"))


def test_one_that_does_not_wait_takes_a_chunk_while_its_worker_stands_still(client):
    with KeywordSpotter("tones", print, client=client, wait=False) as spotter:
        worker = worker_pid(client, "tones")
        os.kill(worker, signal.SIGSTOP)
        try:
            spotter.feed(bytes(3200))
            assert not spotter._in_flight.done()
        finally:
            os.kill(worker, signal.SIGCONT)


def test_a_spotter_that_waits_has_heard_what_it_was_fed(client):
    heard, errors = [], []
    how = {"client": client, "wait": True, "on_error": errors.append}
    with KeywordSpotter("tones", heard.append, **how) as spotter:
        spotter.feed(tones("low")[:16_000])
        assert labels(heard) == ["low"]
        os.kill(worker_pid(client, "tones"), signal.SIGKILL)
        for chunk in cut(np.r_[np.zeros(3200, "int16"), tones("high")], 1600):
            spotter.feed(chunk)
        assert labels(heard) == ["low", "high"]
    assert [type(each) for each in errors] in ([StateLost], [WorkerDied])


def test_a_session_has_its_own_threshold_and_debounce(client):
    hurried = np.r_[tones("low")[:9600], tones("high")]
    (_, soon), (_, late) = spot(client, hurried, debounce=0), spot(client, hurried)
    assert soon.time < late.time
    assert labels(spot(client, tones(*SONG), debounce=2.5)) == ["low", "low"]
    eager, strict = (spot(client, tones("low"), threshold=each)[0] for each in (0.4, 0.999))
    assert eager.time < strict.time
    with pytest.raises(InvalidInput, match=r"<= 1.0 - at `\$.threshold"):
        spot(client, threshold=80)


def test_listening_goes_on_after_a_crash_and_times_stay_true(client):
    heard, errors, deaths = SimpleQueue(), [], SimpleQueue()
    audio = tones(*SONG)
    wanted = spot(client, audio)
    with KeywordSpotter(
        "tones", heard.put, client=client, on_error=errors.append, on_service_dead=deaths.put
    ) as spotter:
        spotter.feed(audio[:16_000])
        assert heard.get(timeout=30) == wanted[0]
        os.kill(worker_pid(client, "tones"), signal.SIGKILL)
        assert deaths.get(timeout=30).scope == "worker"
        spotter.feed(audio[16_000:])
    assert [type(each) for each in errors] == [StateLost]
    assert [heard.get_nowait()[::2] for _ in range(2)] == [each[::2] for each in wanted[1:]]


def test_a_chunk_that_dies_with_its_worker_is_reported_once(client):
    heard, audio = [], tones(*SONG)
    wanted = spot(client, audio)
    with KeywordSpotter("tones", heard.append, client=client) as spotter:
        worker = worker_pid(client, "tones")
        os.kill(worker, signal.SIGSTOP)
        spotter.feed(audio[:16_000])
        os.kill(worker, signal.SIGKILL)
        with pytest.raises(WorkerDied):
            spotter.feed(audio[16_000:])
    assert [each[::2] for each in heard] == [each[::2] for each in wanted[1:]]


def test_a_reload_to_another_rate_does_not_leave_a_stream_silently_deaf(tmp_path):
    def configure(options):
        engine = f'plugin = "keyword-spotting"\nmodel = "{model}"\noptions = {{ {options} }}'
        (tmp_path / "inferd.toml").write_text(f"[engines.tones]\n{engine}")

    model, errors = tone_model(tmp_path / "tones.tflite"), []
    configure('labels = ["low", "high", "silence"], features = {}')
    with (
        Service(config=tmp_path / "inferd.toml") as service,
        Client(service.dir) as client,
        KeywordSpotter("tones", print, client=client, on_error=errors.append) as spotter,
    ):
        configure('labels = ["a", "b", "silence"], features.sample_rate = 8000')
        assert inferd("reload", f"--dir={service.dir}").returncode == 0
        spotter.feed(tones("low"))
        spotter.finish()
        assert "reloaded for 8000 Hz, and not 16000 Hz" in str(errors[-1])
        assert spotter.labels == ["a", "b", "silence"]


def test_the_error_of_a_callback_reaches_the_caller(client):
    spotter = KeywordSpotter("tones", lambda _: spotter.feed(b""), client=client)
    with pytest.raises(InvalidInput, match="a callback cannot feed"), spotter:
        spotter.feed(tones("low"))


def test_logits_are_not_taken_for_probabilities(client):
    with pytest.raises(LoadFailed, match="softmax = true"):
        spot(client, tones("low"), engine="logits")
    assert labels(spot(client, tones(*SONG), engine="softmax")) == SONG


@pytest.mark.parametrize(
    ("engine", "error", "message"),
    [
        ("unlabelled", LoadFailed, r"give the option `labels`, with a word for each score \(3\)$"),
        ("wrong-features", LoadFailed, r"\(1, 49, 10, 1\).*49 frames of 13 coefficients"),
        ("probe", InvalidInput, "runs probe, not keyword-spotting"),
    ],
)
def test_an_engine_that_does_not_fit_says_why(client, engine, error, message):
    with pytest.raises(error, match=message):
        spot(client, engine=engine)


@pytest.mark.parametrize(
    ("audio", "message"),
    [
        (np.zeros(9, "int32"), "int16, or floats"),
        (np.zeros((9, 2), "int16"), r"channels=1.*not \(9, 2\)"),
        (np.array([12_000.0]), "from -1 to 1, and one is 12000"),
        (np.array([np.nan]), "one is nan"),
        ("yes.wav", "bytes or an array, not str"),
    ],
)
def test_audio_of_an_unclear_form_is_refused(client, audio, message):
    with pytest.raises(InvalidInput, match=message):
        spot(client, audio)


def test_the_plugin_refuses_a_chunk_past_its_limit(client):
    with client.prepare("tones") as session, pytest.raises(LimitExceeded, match="10 s of audio"):
        session.process(bytes(320_002))


@pytest.mark.parametrize(
    ("name", "subtype", "rate", "channels"),
    [
        ("a.wav", "PCM_16", 8000, 1),
        ("a.wav", "PCM_24", 48_000, 2),
        ("a.wav", "FLOAT", 44_100, 2),
        ("A.WAV", "PCM_32", 22_050, 6),
        ("a.flac", "PCM_24", 32_000, 2),
        ("a.aiff", "PCM_16", 16_000, 1),
        ("a.ogg", "VORBIS", 16_000, 2),
        ("a.ogg", "OPUS", 16_000, 1),
        ("a.mp3", "MPEG_LAYER_III", 44_100, 1),
    ],
)
def test_ordinary_files_sound_the_same(client, tmp_path, name, subtype, rate, channels):
    audio = np.repeat(tones(*SONG, rate=rate)[:, None] / 32768, channels, axis=1)
    soundfile.write(tmp_path / name, audio, rate, subtype)
    assert labels(spot_file(client, tmp_path / name)) == SONG


def test_a_broken_file_is_refused(client, tmp_path):
    (path := tmp_path / "a.wav").write_bytes(b"<html>Not found</html>")
    with pytest.raises(InvalidInput, match=r"a\.wav is not usable audio: Format not recognised"):
        spot_file(client, path)
