"""Non-maximum suppression: one box for each thing."""

import numpy as np
from numpy.typing import ArrayLike

YOLO_IOU = 0.45

_AT_ONCE = 32  # boxes that one round of suppression compares with all the others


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
    order = np.argsort(-np.asarray(scores, np.float64), kind="stable")
    left, top, right, bottom = np.asarray(boxes, np.float64).reshape(-1, 4)[order].T
    kinds = np.zeros(len(order)) if classes is None else np.asarray(classes)[order]
    areas = (right - left) * (bottom - top)
    gone, kept = np.zeros(len(order), bool), list[int]()
    while len(kept) != limit and not gone.all():
        best = np.flatnonzero(~gone)[:_AT_ONCE, None]
        across = np.minimum(right, right[best]) - np.maximum(left, left[best])
        down = np.minimum(bottom, bottom[best]) - np.maximum(top, top[best])
        shared = np.maximum(across, 0) * np.maximum(down, 0)
        close = (shared > iou * (areas + areas[best] - shared)) & (kinds == kinds[best])
        for at, hidden in zip(best[:, 0].tolist(), close, strict=True):
            if not gone[at] and len(kept) != limit:
                kept.append(int(order[at]))
                gone |= hidden
                gone[at] = True
    return kept
