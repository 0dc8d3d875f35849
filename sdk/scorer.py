"""What the plugins that name things share: a model's metadata, its labels, and its scores."""

import logging
import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferd.sdk import ops
from inferd.sdk._calibration import Calibrator, sigmoid
from inferd.sdk.kinds import Framework, LoadFailed, describe
from inferd.sdk.labels import read_labels, scored
from inferd.sdk.metadata import Metadata
from inferd.sdk.plugin import Context, Model, PluginError, Request, TensorSpec

__all__ = [
    "Labels",
    "Scorer",
    "choose_labels",
    "open_described",
    "quantised",
    "read_metadata",
    "real",
]

#: The option `labels`: a list, or the name of a file.
Labels = str | list[str] | None

log = logging.getLogger("inferd")


class Scorer:
    """A model that gives a score for each label.

    `name` is one of the engine's `models`, or None for its `model`.
    """

    def __init__(
        self, context: Context, labels: Labels, softmax: bool, name: str | None = None
    ) -> None:
        model, self.metadata = open_described(context, name)
        if len(model.inputs) != 1 or len(model.outputs) != 1:
            raise LoadFailed(
                f"a classifier has one input and one output, and this model has "
                f"{len(model.inputs)} and {len(model.outputs)}"
            )
        if model.stateful:
            raise LoadFailed("a classifier judges each input alone, and this model keeps state")
        self._model, self.input, self._output = model, model.inputs[0], model.outputs[0]
        for spec in (self.input, self._output):
            if spec.shape is None or np.dtype(spec.dtype).kind not in "iuf":
                raise LoadFailed(f"a classifier cannot use {spec.name!r}, {describe(spec)}")
        given = np.dtype(self.input.dtype)
        if given.kind != "f" and given.itemsize > 2:
            raise LoadFailed(f"a classifier takes floats, or integers of 8 or 16 bits, not {given}")
        self.labels = choose_labels(context, labels, self.metadata.labels, _classes(self._output))
        self._softmax, calibration = softmax, self.metadata.calibration
        self._calibrator = Calibrator(calibration) if calibration else None

    def run(self, tensor: NDArray[Any], request: Request | None) -> NDArray[np.float32]:
        """`tensor` is as the model takes it, and the scores are real numbers."""
        (output,) = self._model.run([tensor], request)
        scores = real(output, self._output).reshape(len(self.labels))
        if not self._output.scale and not np.isfinite(scores).all():
            raise PluginError("the model gave a score that is not a finite number")
        if self._softmax and len(scores) == 1:  # a lone logit is the logarithm of its own odds
            scores = sigmoid(scores)
        elif self._softmax:
            ops.softmax(scores, scores)
        if self._calibrator:
            return self._calibrator.apply(scores, np.arange(len(scores)))
        return scores


def open_described(context: Context, name: str | None = None) -> tuple[Model, Metadata]:
    """`context.open_model`, and what the file says about itself."""
    model = context.open_model() if name is None else context.open_model(name)
    return model, read_metadata(context, name)


def read_metadata(context: Context, name: str | None = None) -> Metadata:
    """What the engine's `model`, or the one of its `models` by `name`, says about itself."""
    path = context.model if name is None else context.accept(context.models[name])
    source = context.model_source if name is None else context.models[name]
    assert path is not None and source is not None
    try:
        return context.find(Framework, source.suffix.lower()[1:]).metadata(path)
    except ValueError as error:
        log.warning("the model's metadata is damaged, and is not used: %s", error)
        return Metadata()


def choose_labels(
    context: Context, option: Labels, embedded: Sequence[str], classes: int | None
) -> list[str]:
    """Those of the option, or else the model's own, or else the classes' numbers."""
    if isinstance(option, str):
        path = context.folder / option
        try:
            accepted = context.accept(path)
        except OSError as error:
            raise LoadFailed(f"cannot read the labels in {path}: {error.strerror}") from None
        return read_labels(accepted, classes, path)
    if option is not None:
        if classes not in (None, len(option)):
            raise LoadFailed(
                f"the model scores {classes} classes, and there are {len(option)} labels; "
                "see the option `labels`"
            )
        return option
    if classes in (None, len(own := scored(embedded, classes))):
        return own
    if embedded:
        log.warning("the model has %d classes, so its %d labels go unused", classes, len(embedded))
    return [str(index) for index in range(classes or 0)]


def real(values: NDArray[Any], spec: TensorSpec) -> NDArray[np.float32]:
    """What the values of this tensor stand for, in a new array."""
    numbers = values.astype(np.float32)
    if spec.scale:
        numbers -= spec.zero_point
        numbers *= spec.scale
    return numbers


def quantised(values: NDArray[Any], spec: TensorSpec) -> NDArray[Any]:
    """Real numbers, as this tensor holds them."""
    if limits := _limits(spec.dtype):  # as `ops.quantize` does, without its checks on every call
        values = np.rint(values / (spec.scale or 1)) + spec.zero_point
        values = np.minimum(np.maximum(values, limits[0]), limits[1])
    return values.astype(spec.dtype, "C", copy=False)


@cache
def _limits(dtype: str) -> tuple[int, int] | None:
    return None if np.dtype(dtype).kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def _classes(spec: TensorSpec) -> int:
    sizes = [size or 1 for size in spec.shape or ()]
    if not sizes or math.prod(sizes) != max(sizes) or not any(spec.shape or ()):
        raise LoadFailed(f"output {spec.name!r}, {describe(spec)}, is not one score for each class")
    return max(sizes)
