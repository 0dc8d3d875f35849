"""A picture with its detections drawn in."""

import colorsys
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from inferd.sdk import InvalidInput
from inferd.sdk.extras import require
from inferd.sdk.vision import Detection, to_frame


def draw_boxes(picture: Any, detections: Sequence[Detection], path: Path) -> bytes:
    """The contents of a file in the format of the suffix of `path`."""
    frame, pillow = to_frame(picture), require("PIL.Image", "vision")
    kind = pillow.registered_extensions().get(path.suffix.lower())
    if kind not in ("PNG", "JPEG", "BMP", "TIFF", "WEBP", "GIF", "PPM"):
        raise InvalidInput(f"cannot write {path}: give it a picture's suffix, such as .png or .jpg")
    pixels = np.broadcast_to(np.asarray(frame.data), (frame.height, frame.width, 3))
    image = pillow.fromarray(np.ascontiguousarray(pixels))
    pen, line = require("PIL.ImageDraw", "vision").Draw(image), max(max(image.size) // 400, 1)
    font = require("PIL.ImageFont", "vision").load_default(max(7 * line, 10))
    for label, score, class_id, box in reversed(detections):  # so that the best lies on top
        hue = class_id * 0.618 % 1  # neighbouring classes get distant colours
        colour = tuple(round(255 * share) for share in colorsys.hsv_to_rgb(hue, 0.7, 1))
        pen.rectangle(box, outline=colour, width=line)
        text = f" {''.join(filter(str.isprintable, label))[:80]} {score:.2f} "
        _, _, width, height = pen.textbbox((0, 0), text, font)
        left, top = max(min(box[0], frame.width - width), 0), max(box[1] - height - line, 0)
        pen.rectangle((left, top, left + width, top + height + line), colour)
        pen.text((left, top), text, "black", font)
    image.save(file := io.BytesIO(), kind)
    return file.getvalue()
