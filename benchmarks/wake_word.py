"""A wake word on what a sound card gives, 10 ms of 48 kHz stereo at a time, against one process.

The figures are the CPU time of the caller, the bridge and the whole service for one chunk: at the
pace of speech, and as fast as chunks are taken. A Wyoming sender's events are written beforehand.
"""

import importlib
import importlib.util
import io
import json
import os
import socket
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferd.plugins.kws.micro_wake_word import SETTLING
from inferd.runtime.server.usage import cpu_seconds
from inferd.sdk import Client, Service, kws
from inferd.tools.bench.measure import Figure, Settings, pids_of, skip
from inferd.tools.bench.runtimes import open_tflite

RATE, CHANNELS, SECONDS = 48_000, 2, 0.01  # of a chunk
MANIFEST, CLIP = "okay_nabu.json", "okay_nabu_2.wav"


def measure(settings: Settings) -> Iterator[Figure]:
    needed = ("ai_edge_litert", "pymicro_features", "soundfile", "soxr", "wyoming")
    if settings.data is None or not all(map(importlib.util.find_spec, needed)):
        skip("the wake word's figures", "give --data, and run: pip install 'inferd[voice]'")
        return
    folder = settings.data.absolute() / "public/voice"
    chunks, heard = _chunks(folder / CLIP), list[kws.Detection]()
    engine = {"plugin": kws.PLUGIN, "model": folder / MANIFEST}
    with ExitStack() as stack:
        service = stack.enter_context(Service(config={"engines": {"word": engine}}))
        client = stack.enter_context(Client(service.dir))
        form: dict[str, Any] = {"sample_rate": RATE, "channels": CHANNELS}
        spotter = stack.enter_context(
            kws.KeywordSpotter("word", heard.append, client=client, **form)
        )
        local, peer = _Resampling(folder / MANIFEST), stack.enter_context(_bridged(service))
        pids = [os.getpid(), peer.bridge, *pids_of(service)]

        def everyone() -> float:
            return sum(map(cpu_seconds, pids))

        def nothing() -> None:
            pass

        # The baseline has one thread, and should not pay for the idle client's.
        ways = {
            "in one process": (local.feed, chunks, nothing, time.thread_time),
            "KeywordSpotter": (spotter.feed, chunks, nothing, everyone),
            "over Wyoming": (peer.send, _events(chunks), peer.catch_up, everyone),
        }
        for pace, gap, rounds in (("unpaced", 0.0, 30), ("paced", SECONDS, 5)):
            costs = [
                [_cost(gap, *way) for way in ways.values()] for _ in range(settings.count(rounds))
            ]
            baseline, *ours = map(median, zip(*costs, strict=True))
            for name, cost in zip([*ways][1:], ours, strict=True):
                title = f"a wake word, 10 ms of 48 kHz stereo, {name}, {pace}, CPU"
                yield Figure(title, cost, "µs", None, "in one process", baseline)
        if not len(local.word.scores) == len(heard) == peer.detections > 0:
            raise RuntimeError("the three ways did not hear the same number of words")


class LocalWord:
    """A microWakeWord model of version 2, with the front end and LiteRT called directly."""

    def __init__(self, path: Path) -> None:
        self.scores: list[float] = []  # of each detection
        manifest = json.loads(path.read_text())
        self._cutoff = manifest["micro"]["probability_cutoff"]
        window = manifest["micro"]["sliding_window_size"]
        self._recent, self._in_word = deque([0.0] * window, window), False
        self._frontend = importlib.import_module("pymicro_features").MicroFrontend()
        self._waiting, self._frames = b"", list[list[float]]()
        self._model = open_tflite(path.parent / manifest["model"])
        (self._input,) = self._model.get_input_details()
        (self._output,) = self._model.get_output_details()
        self._stride = int(self._input["shape"][1])
        for _ in range(0, SETTLING, self._stride):
            self._score(np.zeros(self._input["shape"]))

    def listen(self, samples: NDArray[np.int16]) -> None:
        pcm = self._waiting + samples.tobytes()
        whole = len(pcm) // 320 * 320
        self._waiting = pcm[whole:]
        for start in range(0, whole, 320):
            if frame := self._frontend.process_samples(pcm[start : start + 320]).features:
                self._frames.append(frame)
            if len(self._frames) == self._stride:
                self._recent.append(self._score(np.array([self._frames])))
                self._frames.clear()
                score = sum(self._recent) / len(self._recent)
                if score > self._cutoff and not self._in_word:
                    self.scores.append(score)
                self._in_word = score > self._cutoff / (2 if self._in_word else 1)

    def _score(self, frames: NDArray[Any]) -> float:
        scale, zero_point = self._input["quantization"]
        given = np.minimum(np.rint(frames / scale + zero_point), 127)
        self._model.set_tensor(self._input["index"], given.astype(np.int8))
        self._model.invoke()
        output = self._model.get_tensor(self._output["index"]).item()
        return float(output * self._output["quantization"][0])


class _Resampling:
    def __init__(self, manifest: Path) -> None:
        self.word = LocalWord(manifest)
        self._resampler = importlib.import_module("soxr").ResampleStream(RATE, 16_000, 1)

    def feed(self, chunk: bytes) -> None:
        samples = np.frombuffer(chunk, np.int16).astype(np.float32)
        if len(mono := self._resampler.resample_chunk((samples[::2] + samples[1::2]) * 0.5)):
            self.word.listen(np.rint(mono).astype(np.int16))


class _Peer:
    def __init__(self, bridge: int, connection: socket.socket, answers: io.BufferedReader) -> None:
        self.bridge, self.send, self.detections = bridge, connection.sendall, 0
        self._answers, self._read = answers, importlib.import_module("wyoming.event").read_event

    def catch_up(self) -> None:
        self.send(b'{"type": "ping"}\n')
        while self._read(self._answers).type == "detection":
            self.detections += 1


@contextmanager
def _bridged(service: Service) -> Iterator[_Peer]:
    command = [sys.executable, "-P", "-m", "inferd.tools", "bridge", "wyoming", "word"]
    command += ["--uri=tcp://127.0.0.1:0", f"--dir={service.dir}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as bridge:
        try:
            assert bridge.stdout is not None
            port = int(bridge.stdout.readline().split()[2].rpartition(":")[2])
            with socket.create_connection(("127.0.0.1", port)) as peer, peer.makefile("rb") as file:
                peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # as asyncio does
                yield _Peer(bridge.pid, peer, file)
        finally:
            bridge.terminate()


def _chunks(clip: Path) -> list[bytes]:
    audio, rate = importlib.import_module("soundfile").read(clip, dtype="int16")
    samples = np.repeat(importlib.import_module("soxr").resample(audio, rate, RATE), CHANNELS)
    size = round(RATE * SECONDS) * CHANNELS
    return [each.tobytes() for each in samples[: len(samples) // size * size].reshape(-1, size)]


def _events(chunks: Sequence[bytes]) -> list[bytes]:
    audio, event = map(importlib.import_module, ("wyoming.audio", "wyoming.event"))
    files = [io.BytesIO() for _ in chunks]
    for at, (chunk, file) in enumerate(zip(chunks, files, strict=True)):
        event.write_event(audio.AudioChunk(RATE, 2, CHANNELS, chunk, 10 * at).event(), file)
    return [file.getvalue() for file in files]


def _cost(
    gap: float,
    feed: Callable[[bytes], object],
    chunks: Sequence[bytes],
    catch_up: Callable[[], None],
    clock: Callable[[], float],
) -> float:
    """The CPU time for one chunk, in microseconds."""
    before, due = clock(), time.monotonic()
    for chunk in chunks:
        feed(chunk)
        if gap:
            due += gap
            time.sleep(max(due - time.monotonic(), 0))
    catch_up()
    return 1e6 * (clock() - before) / len(chunks)
