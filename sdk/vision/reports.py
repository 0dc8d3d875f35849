"""Each image task's results as the one map that `inferd run --json` and GStreamer's messages show.

The command makes the map in its own process. The GStreamer element asks the plugin for it, with
`OPERATION`, and so knows nothing of any task. `pixels` has what black and white became.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from inferd.sdk.vision._options import Range
from inferd.sdk.vision._results import Detection, Pose, Prediction, Segmentation

#: With this as `request.operation`, an image plugin answers with its report.
OPERATION = 1

Report = dict[str, Any]


def predictions(pixels: Range, best: Iterable[Prediction]) -> Report:
    """Report what a classifier says of a whole picture."""
    return {"range": pixels, "predictions": [each._asdict() for each in best]}


def detections(pixels: Range, found: Iterable[Detection]) -> Report:
    """Report the things that a detector has found."""
    return {"range": pixels, "detections": [each._asdict() for each in found]}


def poses(pixels: Range, found: Iterable[Pose]) -> Report:
    """Report the bodies that a pose model has found."""
    return {"range": pixels, "poses": [each._asdict() for each in found]}


def segments(pixels: Range, found: Segmentation) -> Report:
    """Report the classes of a mask, the one with the most pixels first."""
    # Neighbours mostly share a class, and counting their runs is many times faster than each pixel.
    flat = found.classes.ravel()
    starts = np.append(0, np.flatnonzero(flat[1:] != flat[:-1]) + 1)
    counts = np.bincount(flat[starts], np.diff(starts, append=len(flat))).astype(int)
    numbers = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)].tolist()
    rows = [{"label": found.labels[n], "class_id": n, "pixels": int(counts[n])} for n in numbers]
    return {"range": pixels, "segments": rows}
