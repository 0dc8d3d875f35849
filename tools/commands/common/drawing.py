"""A picture with its detections drawn in."""

import colorsys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from inferd.runtime.shared.log import printable
from inferd.sdk import InvalidInput
from inferd.sdk.extras import require
from inferd.sdk.vision import Detection, Frame
from inferd.tools.commands.common.output import whole


def draw(frame: Frame, detections: Sequence[Detection], path: Path) -> None:
    """`frame` is one that `to_frame` has made. The suffix of `path` gives the format."""
    pillow = require("PIL.Image", "vision")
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
        text = f" {printable(label)[:80]} {score:.2f} "
        _, _, width, height = pen.textbbox((0, 0), text, font)
        left, top = max(min(box[0], frame.width - width), 0), max(box[1] - height - line, 0)
        pen.rectangle((left, top, left + width, top + height + line), colour)
        pen.text((left, top), text, "black", font)
    with whole(path) as file:
        image.save(file, kind)
