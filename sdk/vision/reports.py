"""Each image task's results as the one map that `inferd run --json` and GStreamer's messages show.

The command makes the map in its own process. The GStreamer element asks the plugin for it, with
`OPERATION`, and so knows nothing of any task.
"""

from collections.abc import Iterable
from typing import Any

from inferd.sdk.vision._results import Detection, Prediction

#: With this as `request.operation`, an image plugin answers with its report.
OPERATION = 1

Report = dict[str, Any]
Range = tuple[float, float]  # what black and white became


def predictions(pixels: Range, best: Iterable[Prediction]) -> Report:
    """Report what a classifier says of a whole picture."""
    return {"range": pixels, "predictions": [each._asdict() for each in best]}


def detections(pixels: Range, found: Iterable[Detection]) -> Report:
    """Report the things that a detector has found."""
    return {"range": pixels, "detections": [each._asdict() for each in found]}
