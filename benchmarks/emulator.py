"""Models on the Ethos-U emulator, through the service, against LiteRT in the caller's process."""

import importlib.util
import statistics
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from inferd.sdk import Client, LoadFailed, Service
from inferd.tools.bench.measure import Figure, Settings, skip, take_turns
from inferd.tools.bench.runtimes import open_tflite

ACCELERATORS = ("ethos-u65-256", "ethos-u85-256")


def measure(settings: Settings) -> Iterator[Figure]:
    if settings.model is None:
        skip("the emulator figures", "give --model or --data")
        return
    if importlib.util.find_spec("ai_edge_litert") is None:
        skip("the emulator figures", "run: pip install 'inferd[tflite]'")
        return
    models = {settings.model}
    if settings.data and not settings.quick:
        found = [*settings.data.glob("models/*.tflite"), *settings.data.glob("public/*/*.tflite")]
        models.update(path for path in found if not path.stem.endswith("_vela"))
    for accelerator in ACCELERATORS:
        figures = [each for path in sorted(models) for each in _model(path, accelerator, settings)]
        yield from figures
        if len(figures) > 1:
            ratio = statistics.median(each.ratio or 0 for each in figures)
            name = f"emulated {accelerator} against LiteRT, median of {len(figures)} models"
            yield Figure(name, ratio, "x")


def _model(model: Path, accelerator: str, settings: Settings) -> Iterator[Figure]:
    name = f"{model.stem} on an emulated {accelerator}"
    engine = {
        "model": model.absolute(),
        "device": "ethos-u-emulator",
        "accelerator": accelerator,
        "vela": {"check": False},
    }
    with Service(config={"engines": {"npu": engine}}) as service, Client(service.dir) as client:
        try:
            session = client.prepare("npu", channel="lane")
        except LoadFailed as error:
            skip(name, str(error))
            return
        cpu = open_tflite(model)
        random, arrays = np.random.default_rng(0), []
        for detail in cpu.get_input_details():
            arrays.append(random.integers(0, 100, detail["shape"]).astype(detail["dtype"]))
            cpu.set_tensor(detail["index"], arrays[-1])
        calls = {"cpu": cpu.invoke, "npu": lambda: session.infer(*arrays)}
        times = take_turns(calls, settings.count(4), 5)
    yield times["npu"].figure(name, ("LiteRT in process", times["cpu"]))
