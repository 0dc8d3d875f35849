"""From a recording to words."""

import os
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from time import perf_counter

import numpy as np

from inferd.sdk import Client, Service, kws
from inferd.tools.bench.measure import Figure, Settings, skip

RATE = 16_000


def measure(settings: Settings) -> Iterator[Figure]:
    if settings.data is None:
        skip("the media figures", "give --data")
        return
    yield _audio(settings.data / "models/kws_ref_model.tflite", settings)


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
