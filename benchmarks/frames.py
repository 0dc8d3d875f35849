"""Every kind of frame into models that cost nearly nothing, against OpenCV and LiteRT in process.

A row stands for many cases: each format, size of frame, size of model and type of input. It shows
the cases with the median ratio and with the worst. `python -m benchmarks.frames` prints them all.
"""

import itertools
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, get_args

import numpy as np

from benchmarks._opencv import AGAINST, InProcess, in_format
from inferd.sdk import Client, Service
from inferd.sdk.vision import Format, Frame, ImageClassifier, ObjectDetector
from inferd.tools.bench.measure import Figure, Settings, take_turns
from tests.support.detectors import with_metadata, with_notes
from tests.support.tflite import Graph

FRAMES = ((640, 480), (1280, 720), (1920, 1080), (3840, 2160))
MODELS = list(itertools.product((224, 320, 640), ("int8", "float32")))
CLASSES = 1000

#: For each row: its task, whether its frames are in shared memory, and their formats.
ROWS = {
    "detecting in an array, RGB or NV12": ("detect", False, ("rgb", "nv12")),
    "detecting in RGBA or a reversed view": ("detect", False, ("rgba", "reversed")),
    "detecting in shared memory": ("detect", True, get_args(Format)),
    "classifying an array": ("classify", False, ("rgb", "nv12")),
    "classifying in shared memory": ("classify", True, ("rgb", "nv12", "yuyv")),
}


def measure(settings: Settings) -> Iterator[Figure]:
    rows: dict[str, list[Figure]] = {row: [] for row in ROWS}
    for row, figure in cases(settings):
        rows[row].append(figure)
    for row, figures in rows.items():
        figures.sort(key=lambda each: each.ratio or 0)
        for which, it in {"median": figures[len(figures) // 2], "worst": figures[-1]}.items():
            name = f"{row}, {which}: {it.name}"
            yield Figure(name, it.value, it.unit, None, it.against, it.baseline)


def cases(settings: Settings) -> Iterator[tuple[str, Figure]]:
    """Each with its row. All options have their defaults."""
    frames, models = (FRAMES[:1], MODELS[:2]) if settings.quick else (FRAMES, MODELS)
    with tempfile.TemporaryDirectory() as folder:
        engines = {}
        for task, (side, dtype) in itertools.product(("detect", "classify"), models):
            name = f"{task}-{side}-{dtype}"
            plugin = "object-detection" if task == "detect" else "image-classification"
            model = _model(Path(folder, f"{name}.tflite"), task, side, dtype)
            engines[name] = {"plugin": plugin, "model": model}
        with Service(config={"engines": engines}) as service, Client(service.dir) as client:
            for (width, height), (row, (task, shared, formats)) in itertools.product(
                frames, ROWS.items()
            ):
                for format in formats:
                    array = in_format(_scene(width, height), format)
                    with client.alloc(array.size) as buffer:
                        image: Any = array
                        if shared:
                            buffer.data[:] = array.tobytes()
                            array = buffer.array("uint8", array.shape)
                            image = Frame(buffer, format, width, height)
                        elif format == "nv12":
                            image = Frame(array, "nv12", width, height)
                        for side, dtype in models:
                            engine = f"{task}-{side}-{dtype}"
                            rival = getattr(InProcess(engines[engine]["model"]), task)
                            times = _race(client, engine, image, partial(rival, array, format))
                            name = f"{format}, {width} x {height}, into {side} {dtype}"
                            yield row, times["ours"].figure(name, (AGAINST, times["rival"]))


def _race(client: Client, engine: str, image: Any, rival: Callable[[], Any]) -> Any:
    task = engine.partition("-")[0]
    with (ObjectDetector if task == "detect" else ImageClassifier)(engine, client=client) as ours:
        call = partial(getattr(ours, task), image)
        assert len(call()) == len(rival()) > 0, "the jobs differ"
        return take_turns({"ours": call, "rival": rival}, 3, 4)


def _scene(width: int, height: int) -> Any:
    tile = np.random.default_rng(0).integers(0, 256, (120, 160, 3), np.uint8)
    return np.tile(tile, (height // 120, width // 160, 1))


def _model(path: Path, task: str, side: int, dtype: str) -> Path:
    """It gives a stored output: YOLOv8's head with one class and one thing, or many scores."""
    if task == "detect":
        grids = [(np.mgrid[: side // step, : side // step] + 0.5) * step for step in (8, 16, 32)]
        y, x = np.hstack([grid.reshape(2, -1) for grid in grids]) / side
        output = np.stack([x, y, *np.full((2, len(x)), 0.2), np.zeros(len(x))])[None]
        output[0, 4, (side // 8 + 1) * (side // 16)] = 0.9  # the cell in the middle
    else:
        output = np.random.default_rng(0).dirichlet(np.full(CLASSES, 0.01), 1)
    form = {"scale": 1 / 255, "zero_point": -128} if dtype == "int8" else {}
    graph, value = Graph(), np.rint(output * 255 - 128) if form else output
    given = graph.tensor("x", [1, side, side, 3], dtype, **form)
    stored = graph.tensor("stored", [output.size], dtype, value, **form)
    shape = graph.tensor("shape", [output.ndim], "int32", output.shape)
    result = graph.tensor("y", output.shape, dtype, **form)
    graph.operator("RESHAPE", [stored, shape], [result])
    graph.save(path, [given], [result])
    if task == "detect":
        return with_notes(path, task="detect")
    return with_metadata(path, "", mean=[0], std=[255])


if __name__ == "__main__":
    for row, figure in cases(Settings(None, None, quick=False)):
        print(
            f"{figure.ratio:5.2f} {figure.value:7.0f} {figure.baseline:7.0f}  {row}: {figure.name}"
        )
