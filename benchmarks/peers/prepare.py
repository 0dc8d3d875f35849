"""Fill a folder with the models, and with seeded inputs for each and its outputs in process."""

import sys
from collections.abc import Sequence
from pathlib import Path

import models
import numpy as np
from compare import CLIENTS

from inferd.tools.bench.footprint import LARGE, SHAPES, TEN

TOKENS = 16  # a short sentence

random = np.random.default_rng(0)


def main(data: Path, folder: Path) -> None:
    frames = [[random.integers(0, 256, 150_000, np.uint8)] for _ in range(CLIENTS)]
    _store(folder / "trivial", frames)

    vww = _link(folder / "vww.tflite", data / "models/vww_96_int8.tflite")
    blocks = random.integers(-128, 128, (CLIENTS, 1, 6, 6, 3), np.int8)  # noise would score alike
    _store(vww, [[each.repeat(16, 1).repeat(16, 2)] for each in blocks])

    sentences = random.integers(1000, 30000, (CLIENTS, 1, TOKENS))
    minilm = _link(folder / "minilm.onnx", data / LARGE)
    _store(minilm, [[ids, np.ones_like(ids), np.zeros_like(ids)] for ids in sentences])

    for number, name in enumerate(TEN):
        source = data / "public" / name
        _store(_link(folder / f"ten{number}{source.suffix}", source), [_made_up(source)])


def _link(link: Path, source: Path) -> Path:
    link.symlink_to(source.resolve(strict=True))
    return link


def _made_up(file: Path) -> models.Tensors:
    if file.suffix == ".tflite":
        details = models.interpreter(file).get_input_details()
        return [random.integers(0, 128, each["shape"], each["dtype"]) for each in details]
    inputs = []
    for each in models.session(file).get_inputs():
        shape = SHAPES.get(file.stem, {}).get(each.name, each.shape)
        shape = [size if isinstance(size, int) else 1 for size in shape]
        # The sample rate is a scalar, which Triton has no way to send.
        inputs.append(np.array([16000]) if each.name == "sr" else random.random(shape, np.float32))
    return inputs


def _store(file: Path, inputs: Sequence[models.Tensors]) -> None:
    run = models.load(file)
    outputs = [run(each) for each in inputs]
    if len(outputs) > 1 and len({each[0].tobytes() for each in outputs}) < len(outputs) / 2:
        sys.exit(f"{file.name} answers most inputs alike, so a stale answer would pass the check")
    stacked = {
        f"{side}{at}": np.stack(column)
        for side, rows in (("in", inputs), ("out", outputs))
        for at, column in enumerate(zip(*rows, strict=True))
    }
    np.savez(file.with_suffix(".npz"), **stacked)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
