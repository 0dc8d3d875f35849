"""Non-maximum suppression: one box for each thing."""

import numpy as np
from numpy.typing import ArrayLike

from inferd.sdk.vision._resizing import opencv

YOLO_IOU = 0.45


def suppress(
    boxes: ArrayLike,
    scores: ArrayLike,
    iou: float = YOLO_IOU,
    classes: ArrayLike | None = None,
    limit: int | None = None,
) -> list[int]:
    """Which boxes to keep, the best first. A box is (left, top, right, bottom).

    One goes if it overlaps a better one by more than `iou`, as intersection over union. With
    `classes`, only boxes of the same class count.
    """
    order = np.negative(scores, dtype=np.float64).argsort(kind="stable")
    if not len(order) or limit == 0:
        return []
    rectangles = np.asarray(boxes, np.float64).reshape(-1, 4).take(order, axis=0)
    rectangles -= rectangles.min()  # OpenCV moves classes apart as if no place were negative
    rectangles[:, 2:] -= rectangles[:, :2]
    kinds = np.zeros(len(order), int) if classes is None else np.asarray(classes)[order]
    kinds = kinds if kinds.dtype.kind == "i" else np.unique(kinds, return_inverse=True)[1]
    ranks = np.arange(len(order), 0, -1, dtype=np.float32)  # it would drop scores of 0 or less
    # It cannot stop at a limit, and its time grows with the square of what it keeps.
    count = 4 * (limit or len(order))
    while True:
        best = rectangles[:count], ranks[:count], kinds[:count]
        kept = opencv().dnn.NMSBoxesBatched(*best, 0, iou)
        if count >= len(order) or len(kept) >= (limit or 0):
            indexes: list[int] = order[kept[:limit]].tolist()
            return indexes
        count *= 4
