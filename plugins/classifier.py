"""What the plugins that name things share: real numbers in, and a score for each label out."""

import math
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from inferd.sdk import LoadFailed, ops
from inferd.sdk.plugin import Context, PluginError, Request, TensorSpec

MAX_LABELS_FILE = 2**22


class Classifier:
    """The engine's model, with quantisation on both sides taken care of.

    `labels` is a list, or a file with one to a line. Without any, a class is named by its index.
    """

    def __init__(self, context: Context, labels: str | list[str] | None, softmax: bool) -> None:
        self._model = model = context.open_model()
        if len(model.inputs) != 1 or len(model.outputs) != 1:
            raise LoadFailed(
                f"a classifier has one input and one output, and this model has "
                f"{len(model.inputs)} and {len(model.outputs)}"
            )
        if model.stateful:
            raise LoadFailed("a classifier judges each input alone, and this model keeps state")
        self.input, self._output = model.inputs[0], model.outputs[0]
        for spec in (self.input, self._output):
            if spec.shape is None or np.dtype(spec.dtype).kind not in "iuf":
                raise LoadFailed(f"a classifier cannot use {spec.name!r}, {describe(spec)}")
        self._dtype = given = np.dtype(self.input.dtype)
        if given.kind != "f" and given.itemsize > 2:
            raise LoadFailed(f"a classifier takes floats, or integers of 8 or 16 bits, not {given}")
        self._limits = () if given.kind == "f" else (np.iinfo(given).min, np.iinfo(given).max)
        classes = _classes(self._output)
        if isinstance(labels, str):
            labels = read_labels(context.folder / labels)
        self.labels = [str(index) for index in range(classes)] if labels is None else labels
        if len(self.labels) != classes:
            raise LoadFailed(
                f"the model scores {classes} classes, and there are {len(self.labels)} labels; "
                "see the option `labels`"
            )
        self._softmax = softmax

    def scores(self, values: NDArray[np.float32], request: Request) -> NDArray[np.float32]:
        """`values` has the shape of the model's input."""
        if self._limits:  # as `ops.quantize` does, without its checks on every call
            values = np.rint(values / (self.input.scale or 1)) + self.input.zero_point
            values = np.minimum(np.maximum(values, self._limits[0]), self._limits[1])
        given = values.astype(self._dtype, "C", copy=False)
        (output,), spec = self._model.run([given], request), self._output
        scores = output.astype(np.float32).reshape(len(self.labels))
        if spec.scale:
            scores = (scores - spec.zero_point) * spec.scale
        elif not np.isfinite(scores).all():
            raise PluginError("the model gave a score that is not a finite number")
        if self._softmax:
            ops.softmax(scores, scores)
        return scores


def describe(spec: TensorSpec) -> str:
    return f"{spec.dtype} of shape {spec.shape}".replace("None", "any")


def read_labels(path: Path) -> list[str]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_LABELS_FILE + 1)
    except OSError as error:
        raise LoadFailed(f"cannot read the labels in {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise LoadFailed(f"{path} is not UTF-8 text (see byte {error.start})") from None
    if len(text) > MAX_LABELS_FILE:
        raise LoadFailed(f"{path} is longer than the limit of {MAX_LABELS_FILE} characters")
    if "\0" in text:
        raise LoadFailed(f"{path} is not UTF-8 text (it holds a zero byte)")
    return [label for line in text.split("\n") if (label := line.strip())]


def _classes(spec: TensorSpec) -> int:
    sizes = [size or 1 for size in spec.shape or ()]
    if not sizes or math.prod(sizes) != max(sizes) or not any(spec.shape or ()):
        raise LoadFailed(f"output {spec.name!r}, {describe(spec)}, is not one score for each class")
    return max(sizes)
