"""A picture with its results drawn in. Each function gives a file in the format of `path`."""

import colorsys
import io
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from inferd.sdk import InvalidInput
from inferd.sdk.extras import require
from inferd.sdk.vision import Box, Detection, Pose, Segmentation, to_frame

Colour = tuple[int, ...]

_FAINTEST_KEYPOINT = 0.2

# Chains through the 17 keypoints of COCO: the face, the arms, the legs, and the trunk's sides.
_COCO_KEYPOINTS = 17
_LIMBS = ((3, 1, 0, 2, 4), (9, 7, 5, 6, 8, 10), (15, 13, 11, 12, 14, 16), (5, 11), (6, 12))


def draw_boxes(picture: Any, detections: Sequence[Detection], path: Path) -> bytes:
    """Each box has its label and its score."""
    canvas = _Canvas(picture)
    for label, score, class_id, box in reversed(detections):  # so that the best lies on top
        canvas.box(box, f"{label[:80]} {score:.2f}", _colour(class_id))
    return canvas.saved(path)


def draw_poses(picture: Any, poses: Sequence[Pose], path: Path) -> bytes:
    """Faint keypoints are left out."""
    canvas = _Canvas(picture)
    pen, line = canvas.pen, canvas.line
    for number, (score, box, keypoints) in reversed([*enumerate(poses)]):
        canvas.box(box, f"{score:.2f}", colour := _colour(number))
        seen = {at: each[:2] for at, each in enumerate(keypoints) if each[2] >= _FAINTEST_KEYPOINT}
        for chain in _LIMBS if len(keypoints) == _COCO_KEYPOINTS else ():
            for start, end in pairwise(chain):
                if start in seen and end in seen:
                    pen.line([seen[start], seen[end]], colour, 2 * line)
        for x, y in seen.values():
            pen.ellipse((x - 2 * line, y - 2 * line, x + 2 * line, y + 2 * line), "white", "black")
    return canvas.saved(path)


def draw_mask(picture: Any, segmentation: Segmentation, path: Path) -> bytes:
    """Each class but 0 tints its pixels, and has its label on one of them."""
    canvas, (classes, labels) = _Canvas(picture), segmentation
    numbers = [number for number in np.unique(classes).tolist() if number]
    for number in numbers:
        tint = canvas.pillow.fromarray(np.equal(classes, number) * np.uint8(140))
        canvas.image.paste(_colour(number), mask=tint)
    for number in numbers:
        places = np.flatnonzero(classes == number)
        row = places[len(places) // 2] // classes.shape[1]
        columns = np.flatnonzero(classes[row] == number)
        canvas.tag(columns[len(columns) // 2], row, labels[number][:80], _colour(number))
    return canvas.saved(path)


class _Canvas:
    def __init__(self, picture: Any) -> None:
        frame, self.pillow = to_frame(picture), require("PIL.Image", "vision")
        pixels = np.broadcast_to(np.asarray(frame.data), (frame.height, frame.width, 3))
        self.image = self.pillow.fromarray(np.ascontiguousarray(pixels))
        self.pen = require("PIL.ImageDraw", "vision").Draw(self.image)
        self.line = max(max(self.image.size) // 400, 1)
        self._font = require("PIL.ImageFont", "vision").load_default(max(7 * self.line, 10))

    def box(self, box: Box, text: str, colour: Colour) -> None:
        self.pen.rectangle(box, outline=colour, width=self.line)
        self.tag(box[0], box[1], text, colour)

    def tag(self, left: float, bottom: float, text: str, colour: Colour) -> None:
        text = f" {''.join(filter(str.isprintable, text))} "
        _, _, width, height = self.pen.textbbox((0, 0), text, self._font)
        left, top = max(min(left, self.image.width - width), 0), max(bottom - height - self.line, 0)
        self.pen.rectangle((left, top, left + width, top + height + self.line), colour)
        self.pen.text((left, top), text, "black", self._font)

    def saved(self, path: Path) -> bytes:
        kind = self.pillow.registered_extensions().get(path.suffix.lower())
        if kind not in ("PNG", "JPEG", "BMP", "TIFF", "WEBP", "GIF", "PPM"):
            raise InvalidInput(
                f"cannot write {path}: give it a picture's suffix, such as .png or .jpg"
            )
        self.image.save(file := io.BytesIO(), kind)
        return file.getvalue()


def _colour(number: int) -> Colour:
    hue = number * 0.618 % 1  # neighbouring numbers get distant colours
    return tuple(round(255 * share) for share in colorsys.hsv_to_rgb(hue, 0.7, 1))
