"""Running a model directly: what the process without a server, and each peer's worker, does."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

Tensors = Sequence[np.ndarray]
Run = Callable[[Tensors], Tensors]


def load(file: Path) -> Run:
    """With one thread, as inferd does by default. A file of no known format is the trivial case."""
    if file.suffix == ".tflite":
        return _tflite(interpreter(file))
    if file.suffix == ".onnx":
        return _onnx(session(file))
    return lambda inputs: [inputs[0][:1]]


def interpreter(file: Path) -> Any:
    from ai_edge_litert.interpreter import Interpreter

    made = Interpreter(str(file), num_threads=1)
    made.allocate_tensors()
    return made


def session(file: Path) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])


def _tflite(model: Any) -> Run:
    taken = [each["index"] for each in model.get_input_details()]
    given = [each["index"] for each in model.get_output_details()]

    def run(inputs: Tensors) -> Tensors:
        for index, value in zip(taken, inputs, strict=True):
            model.set_tensor(index, value)
        model.invoke()
        return [model.get_tensor(index) for index in given]

    return run


def _onnx(model: Any) -> Run:
    names = [each.name for each in model.get_inputs()]
    return lambda inputs: model.run(None, dict(zip(names, inputs, strict=True)))


def run_together(run: Run, requests: Sequence[Tensors]) -> Sequence[Tensors]:
    """Requests of one row each, as one batch."""
    if len(requests) == 1:
        return [run(requests[0])]
    outputs = run([np.concatenate(each) for each in zip(*requests, strict=True)])
    return [[each[at : at + 1] for each in outputs] for at in range(len(requests))]


def cases(file: Path) -> list[tuple[Tensors, Tensors]]:
    """The inputs that `prepare.py` has stored for a model, each with the outputs to expect."""
    with np.load(file.with_suffix(".npz")) as stored:
        sides = [[stored[key] for key in stored if key.startswith(side)] for side in ("in", "out")]
    return list(zip(*(zip(*side, strict=True) for side in sides), strict=True))
