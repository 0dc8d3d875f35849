"""Calibrating scores as a model's file asks, so that one threshold suits all its classes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferd.sdk.metadata import Calibration

_TINY = 1e-16  # stands in for 0 under a logarithm


def sigmoid(logits: NDArray[Any]) -> NDArray[Any]:
    """This form cannot overflow."""
    shares: NDArray[Any] = (1 + np.tanh(logits / 2)) / 2
    return shares


class Calibrator:
    """Applies a sigmoid of its own to the score of each class."""

    def __init__(self, calibration: Calibration) -> None:
        self._transform, self._default = calibration.transform, calibration.default
        never = (0.0, 0.0, 0.0, np.inf)  # no score reaches this least one
        rows = [(*each, -np.inf)[:4] if each else never for each in calibration.sigmoids]
        self._sigmoids = np.array([*rows, never])  # the last is for every later class

    def apply(self, scores: NDArray[Any], classes: NDArray[np.intp]) -> NDArray[np.float32]:
        """Each score is that of the class in the same place."""
        scale, slope, offset, least = self._sigmoids.take(classes, axis=0, mode="clip").T
        values = raw = scores.astype(np.float64)
        if self._transform != "identity":
            values = np.log(np.maximum(raw, _TINY))
        if self._transform == "logit":
            values -= np.log(np.maximum(1 - raw, _TINY))
        shares = sigmoid(slope * values + offset)
        return np.where(raw < least, self._default, scale * shares).astype(np.float32)
