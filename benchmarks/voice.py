"""Four microphones at the pace of speech, through the service and in one process.

Each microphone's chunk goes to the plugin of `examples/voice` and to a microWakeWord model. The
microphones take turns, evenly spaced, as those with clocks of their own would.
"""

import importlib.util
import os
import runpy
import time
import tomllib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.wake_word import LocalWord
from inferd.runtime.server.usage import cpu_seconds
from inferd.sdk import Client, Service, kws
from inferd.sdk.kws._sound_files import read_audio
from inferd.tools.bench.measure import Figure, Settings, pids_of, skip
from inferd.tools.bench.runtimes import open_onnx

EXAMPLE = Path(__file__).parents[1] / "examples/voice"
MICROPHONES, RATE, CHUNK = 4, 16_000, 1280
MANIFEST = "okay_nabu.json"

Chunk = NDArray[np.int16]


def measure(settings: Settings) -> Iterator[Figure]:
    if settings.data is None:
        skip("the voice figures", "give --data")
        return
    needed = ("ai_edge_litert", "onnxruntime", "pymicro_features", "soundfile")
    if not all(map(importlib.util.find_spec, needed)):
        skip("the voice figures", "run: pip install 'inferd[tflite,onnx,voice]'")
        return
    folder = settings.data.absolute() / "public/voice"
    voice = tomllib.loads((EXAMPLE / "inferd.toml").read_text())["engines"]["voice"]
    voice["models"] = {name: folder / file for name, file in voice["models"].items()}
    engines = {"voice": voice, "word": {"plugin": kws.PLUGIN, "model": folder / MANIFEST}}
    with ExitStack() as stack:
        config = {"plugin_path": [EXAMPLE / "plugins"], "engines": engines}
        service = stack.enter_context(Service(config=config))
        client = stack.enter_context(Client(service.dir))
        ours = [_Served(client, stack) for _ in range(MICROPHONES)]
        example, models = runpy.run_path(str(EXAMPLE / "plugins/voice.py")), _open(voice["models"])
        theirs = [_Local(example["Listener"], models, folder) for _ in range(MICROPHONES)]
        pids = [os.getpid(), *pids_of(service)]

        def clock() -> float:
            return sum(map(cpu_seconds, pids))

        # The baseline has one thread, and should not pay for the idle client's.
        rounds = [
            (_busy(ours, chunks, clock), _busy(theirs, chunks, time.thread_time))
            for chunks in _audio(folder, 1 + settings.count(10), 25 if settings.quick else 50)
        ]
        for each in ours:
            each.spotter.finish()
    for other in theirs:
        other.word.listen(np.zeros(RATE, np.int16))  # as the end of a stream does
    served, local = map(median, zip(*rounds[1:], strict=True))
    name = "four microphones, the voice example and microWakeWord"
    yield Figure(f"{name}, CPU", served, "%", None, "in one process", local)
    same = sum(
        (one.scores, one.words) == (other.scores, other.word.scores)
        for one, other in zip(ours, theirs, strict=True)
    )
    yield Figure(f"{name}, with identical scores", same, "streams")


class _Served:
    def __init__(self, client: Client, stack: ExitStack) -> None:
        self.scores: list[Sequence[float]] = []
        self.words: list[float] = []
        self._session = stack.enter_context(client.prepare("voice"))
        self.spotter = stack.enter_context(
            kws.KeywordSpotter("word", lambda word: self.words.append(word.score), client=client)
        )

    def __call__(self, chunk: Chunk) -> None:
        self.scores.append(tuple(map(float, self._session.infer(chunk))))
        self.spotter.feed(chunk)


class _Local:
    """The example's own steps on ONNX Runtime, and the front end and LiteRT called directly."""

    def __init__(self, listener: Any, models: dict[str, Any], folder: Path) -> None:
        self.scores: list[Sequence[float]] = []
        self._models, self._state = models, np.zeros((2, 1, 128), np.float32)
        self._listener = listener(models["wake"][0].get_inputs()[0].shape)
        self.word = LocalWord(folder / MANIFEST)

    def __call__(self, chunk: Chunk) -> None:
        self.scores.append(self._listener.hear(chunk, self._run))
        self.word.listen(chunk)

    def _run(self, name: str, audio: NDArray[Any], rate: object = None) -> Any:
        session, first = self._models[name]
        if name != "speech":
            return session.run(None, {first: audio})[0]
        output, self._state = session.run(None, {first: audio, "state": self._state, "sr": rate})
        return output


def _open(files: dict[str, Path]) -> dict[str, Any]:
    """Each model with the name of its first input."""
    opened = {name: open_onnx(file) for name, file in files.items()}
    return {name: (each, each.get_inputs()[0].name) for name, each in opened.items()}


def _audio(folder: Path, rounds: int, each: int) -> NDArray[np.int16]:
    """By round, chunk and microphone. All play the clips, and each starts at another place."""
    pcm = b"".join(part for clip in sorted(folder.glob("*.wav")) for part in read_audio(clip, RATE))
    clips = np.frombuffer(pcm, "<i2")
    starts = np.arange(MICROPHONES) * len(clips) // MICROPHONES
    streams = [np.resize(np.roll(clips, -start), (rounds, each, CHUNK)) for start in starts]
    return np.stack(streams, axis=2)


def _busy(
    microphones: Sequence[Callable[[Chunk], None]],
    chunks: NDArray[np.int16],
    clock: Callable[[], float],
) -> float:
    """CPU time, in percent of the audio's length."""
    before, due = clock(), time.monotonic()
    for row in chunks:
        for hear, chunk in zip(microphones, row, strict=True):
            hear(chunk)
            due += CHUNK / RATE / MICROPHONES
            time.sleep(max(due - time.monotonic(), 0))
    return 100 * (clock() - before) / (len(chunks) * CHUNK / RATE)
