"""From a camera's frame to a label, and from a recording to words."""

import importlib.util
import os
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from time import perf_counter

import numpy as np

from inferd.sdk import Client, Service, kws, vision
from inferd.tools.bench.measure import Figure, Settings, skip, take_turns

WIDTH, HEIGHT = 1920, 1080
RATE = 16_000


def measure(settings: Settings) -> Iterator[Figure]:
    if settings.data is None:
        skip("the media figures", "give --data")
        return
    if importlib.util.find_spec("PIL") is None:
        skip("the image figure", "run: pip install 'inferd[vision]'")
    else:
        yield _frame(settings.data / "models/vww_96_int8.tflite", settings)
    yield _audio(settings.data / "models/kws_ref_model.tflite", settings)


def _frame(model: Path, settings: Settings) -> Figure:
    """Both ways end in the same engine, and resize with the same filter."""
    from PIL import Image

    with (
        _serving(vision.PLUGIN, model) as client,
        vision.ImageClassifier("media", client=client) as classifier,
        client.alloc(WIDTH * HEIGHT * 3 // 2) as buffer,
    ):
        rows = buffer.array("uint8", (-1, WIDTH))
        rows[:] = np.random.default_rng(0).integers(0, 256, rows.shape, np.uint8)
        frame = vision.Frame(buffer, "nv12", WIDTH, HEIGHT, full_range=True)

        def convert_first() -> object:
            halves = (Image.fromarray(rows[HEIGHT:, at::2].copy()) for at in (0, 1))
            colours = [each.resize((WIDTH, HEIGHT), Image.Resampling.NEAREST) for each in halves]
            whole = Image.merge("YCbCr", [Image.fromarray(rows[:HEIGHT]), *colours]).convert("RGB")
            small = whole.resize(classifier.size, Image.Resampling.BILINEAR, reducing_gap=2)
            return classifier.classify(np.asarray(small))

        calls = {"ours": lambda: classifier.classify(frame), "whole": convert_first}
        times = take_turns(calls, settings.count(20), 10)
    against = ("Pillow converts, then resizes", times["whole"])
    return times["ours"].figure("1080p NV12 frame to a label", against)


def _audio(model: Path, settings: Settings) -> Figure:
    """With the caller and the service on the same core, so that all of the work counts.

    A stream lasts a minute. Its end runs the model over one more second, as time but not as audio.
    """
    audio, speeds = np.random.default_rng(0).integers(-3000, 3000, 60 * RATE, np.int16), []
    with (
        _one_core(),
        _serving(kws.PLUGIN, model) as client,
        kws.KeywordSpotter("media", _ignore, client=client) as spotter,
    ):
        for _ in range(settings.count(7)):
            start = perf_counter()
            spotter.feed(audio)
            spotter.finish()
            speeds.append(len(audio) / RATE / (perf_counter() - start))
    name = "keyword spotting on one core, a recording"
    return Figure(name, statistics.median(speeds), "x real time")


def _ignore(detection: kws.Detection) -> None:
    pass


@contextmanager
def _serving(plugin: str, model: Path) -> Iterator[Client]:
    config = {"engines": {"media": {"plugin": plugin, "model": model}}}
    with Service(config=config) as service, Client(service.dir) as client:
        yield client


@contextmanager
def _one_core() -> Iterator[None]:
    """For this thread, and the threads and processes that it starts meanwhile."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(allowed)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)
