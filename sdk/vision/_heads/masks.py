"""The output of a segmentation model: a class, a probability or scores, for each pixel."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferd.sdk.plugin import TensorSpec
from inferd.sdk.scorer import real
from inferd.sdk.vision._heads.head import Unfit, as_classes, as_scores
from inferd.sdk.vision._resizing import opencv

Mask = NDArray[Any]  # uint8, or uint16 if that is too small

_MOST_CLASSES = 2**16
_MOST_STRIDE = 32


class MaskHead:
    """Reads one output as a mask. Making one proves it on the trial's `output`, or raises `Unfit`.

    `size` is the width and height of the input. `classes` is None if the output does not show it.
    """

    def __init__(self, spec: TensorSpec, output: NDArray[Any], size: tuple[int, int]) -> None:
        if output.ndim not in (3, 4) or len(output) != 1 or output.dtype.kind not in "biuf":
            raise Unfit("it is not the pixels of one picture")
        self._spec, self._size = spec, size
        self._axis = _axis_of_classes(output.shape[1:], size)
        count = len(self._layers(output))
        if count > _MOST_CLASSES:
            raise Unfit(f"it has more than {_MOST_CLASSES} classes")
        self.classes: int | None = max(count, 2)
        if count > 1:
            self._read = self._best
        elif output.ndim == 3 or (output.dtype.kind != "f" and spec.scale in (None, 0, 1)):
            self._read, self.classes = self._numbered, None
        else:
            self._read = self._likely
        if count == 1 and (spec.scale or 0) > 1:
            raise Unfit(f"its steps of {spec.scale:.3g} are too large for classes or probabilities")
        self.decode(output)

    def decode(self, output: NDArray[Any]) -> Mask:
        """A class for each row and column of the output, or of the input if that has more."""
        return self._read(self._layers(output))

    def _layers(self, output: NDArray[Any]) -> NDArray[Any]:
        return output if self._axis is None else np.moveaxis(output[0], self._axis, 0)

    def _numbered(self, layers: NDArray[Any]) -> Mask:
        (numbers,) = layers
        if numbers.dtype.kind == "f" or self._spec.scale:
            numbers = as_classes(real(numbers, self._spec), self._spec, None)
        low, high = numbers.min(), numbers.max()
        if low < 0 or high >= _MOST_CLASSES:
            raise Unfit(f"it gave the class {low if low < 0 else high}")
        mask: Mask = numbers.astype(np.min_scalar_type(int(high)))
        return mask

    def _likely(self, layers: NDArray[Any]) -> Mask:
        shares = self._enlarged(as_scores(real(layers[0], self._spec), self._spec))
        return np.greater(shares, 0.5).view(np.uint8)

    def _best(self, layers: NDArray[Any]) -> Mask:
        if layers.dtype.kind == "f" and not layers.max() < np.inf:
            raise Unfit("it gave a score that is not a finite number")
        dtype = np.min_scalar_type(len(layers) - 1)
        mask: Mask = layers.argmax(axis=0).astype(dtype)  # quantising keeps the scores' order
        if mask.shape[1] >= self._size[0]:
            return mask
        # Coarse scores are interpolated, as in training, so that borders come out smooth. One class
        # at a time, and only those that win somewhere, keeps the memory small.
        winners, best = np.unique(mask), np.full(self._size[::-1], -np.inf, np.float32)
        mask = np.zeros(best.shape, dtype)
        for number in winners:
            scores = self._enlarged(layers[number].astype(np.float32))
            mask[scores > best] = number
            np.maximum(best, scores, out=best)
        return mask

    def _enlarged(self, layer: NDArray[np.float32]) -> NDArray[np.float32]:
        return layer if layer.shape[1] >= self._size[0] else opencv().resize(layer, self._size)


def _axis_of_classes(shape: tuple[int, ...], size: tuple[int, int]) -> int | None:
    """Which axis is left once two of them are the input's rows and columns. None if none is."""
    planes: dict[int | None, tuple[int, ...]] = {None: shape}
    if len(shape) == 3:
        planes = {0: shape[1:], 2: shape[:2]}
    misses = {axis: _miss(plane, size) for axis, plane in planes.items()}
    # Rounding makes a miss of less than a cell, so a smaller one is no better, unless it is none.
    exact = [axis for axis, miss in misses.items() if miss == 0]
    axes = exact or [axis for axis, miss in misses.items() if miss < 1]
    if not axes:
        raise Unfit("its rows and columns are not those of the input, or a whole part of them")
    if len(axes) > 1:
        raise Unfit("its first axis and its last could each be the classes")
    return axes[0]


def _miss(plane: tuple[int, ...], size: tuple[int, int]) -> float:
    """By how many cells the rows and columns differ from the input's, at the best stride."""
    (rows, columns), (width, height) = plane, size
    strides = range(1, _MOST_STRIDE + 1)
    return min(max(abs(height / each - rows), abs(width / each - columns)) for each in strides)
