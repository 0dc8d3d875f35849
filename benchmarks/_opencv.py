"""What a careful engineer writes by hand with OpenCV and LiteRT, on one thread as an engine is."""

from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from inferd.tools.bench.runtimes import open_tflite

AGAINST = "OpenCV and LiteRT in process"

Pixels = NDArray[Any]

# OpenCV converts YCbCr only as a whole frame. The other formats are converted once they are small.
_BEFORE = {
    name: getattr(cv2, f"COLOR_YUV2RGB_{name.upper()}")
    for name in ("nv12", "nv21", "i420", "yuyv", "uyvy")
}
_AFTER = {
    "bgr": cv2.COLOR_BGR2RGB,
    "rgba": cv2.COLOR_RGBA2RGB,
    "rgbx": cv2.COLOR_RGBA2RGB,
    "bgrx": cv2.COLOR_BGRA2RGB,
    "grey": cv2.COLOR_GRAY2RGB,
}


def in_format(rgb: Pixels, format: str) -> Pixels:
    """An array as a camera gives it. "reversed" is RGB as a view of BGR."""
    if format == "reversed":
        return cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR)[..., ::-1]
    if format == "grey":
        return cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)
    if format not in _BEFORE:
        order = ["rgbx".index(letter) for letter in format.replace("a", "x")]
        return cv2.merge([cv2.split(cv2.cvtColor(rgb, cv2.COLOR_RGB2RGBA))[at] for at in order])
    if not format.startswith("nv"):
        return cv2.cvtColor(rgb, getattr(cv2, f"COLOR_RGB2YUV_{format.upper()}"))
    rows = cv2.cvtColor(rgb, cv2.COLOR_RGB2YUV_I420)
    colours = rows[len(rgb) :].reshape(2, -1)[:: 1 if format == "nv12" else -1]
    rows[len(rgb) :] = colours.T.reshape(-1, rgb.shape[1])
    return rows


class InProcess:
    """One model with a square input of RGB, whose pixels go from 0 to 1 unless it is uint8."""

    def __init__(self, model: Path) -> None:
        cv2.setNumThreads(1)
        self._litert = litert = open_tflite(model)
        given, taken = litert.get_input_details()[0], litert.get_output_details()[0]
        self._input, self._output, self._side = given["index"], taken["index"], given["shape"][1]
        scale, self._zero = taken["quantization"]
        self._scale = scale or 1.0
        self._tensor = np.empty(given["shape"], given["dtype"])
        self._write(np.full(given["shape"][1:], 114, np.uint8), self._tensor[0])

    def detect(self, frame: Pixels, format: str, threshold: float = 0.25) -> list[Any]:
        """With YOLOv8's head, for frames of one size that are wider than they are high."""
        frame, format = self.whole(frame, format)
        side, (height, width) = self._side, frame.shape[:2]
        rows = round(height * side / width)
        top = (side - rows) // 2
        output = self._run(frame, format, top, rows, cv2.INTER_LINEAR)
        scores = self._real(output[4:].max(axis=0))
        likely = output[:, scores >= threshold]
        scores, classes = scores[scores >= threshold], likely[4:].argmax(axis=0)
        boxes = self._real(likely[:4].T) * width
        boxes[:, :2] -= boxes[:, 2:] / 2 + (0, top * width / side)
        kept = cv2.dnn.NMSBoxesBatched(boxes, scores, classes, threshold, 0.45)
        return [(classes[at], scores[at], boxes[at]) for at in kept]

    def classify(
        self, frame: Pixels, format: str, top_k: int = 5, how: int = cv2.INTER_AREA
    ) -> list[Any]:
        scores = self._real(self._run(*self.whole(frame, format), 0, self._side, how))
        best = np.argpartition(scores, -top_k)[-top_k:]
        return sorted(zip(scores[best].tolist(), best.tolist(), strict=True), reverse=True)

    @staticmethod
    def whole(frame: Pixels, format: str) -> tuple[Pixels, str]:
        """The frame in a format that OpenCV can resize."""
        if format == "reversed":
            return frame[..., ::-1], "bgr"
        return (
            (cv2.cvtColor(frame, _BEFORE[format]), "rgb") if format in _BEFORE else (frame, format)
        )

    def _run(self, frame: Pixels, format: str, top: int, rows: int, how: int) -> Any:
        if frame.shape[:2] != (rows, self._side):
            frame = cv2.resize(frame, (self._side, rows), interpolation=how)
        if format in _AFTER:
            frame = cv2.cvtColor(frame, _AFTER[format])
        elif format != "rgb":
            frame = cv2.merge([*map(cv2.split(frame).__getitem__, map(format.index, "rgb"))])
        self._write(frame, self._tensor[0, top : top + rows])
        self._litert.set_tensor(self._input, self._tensor)
        self._litert.invoke()
        return self._litert.get_tensor(self._output)[0]

    def _write(self, rgb: Pixels, out: Pixels) -> None:
        if out.dtype == np.float32:
            np.multiply(rgb, np.float32(1 / 255), out)
        else:
            np.bitwise_xor(rgb, 128 if out.dtype == np.int8 else 0, out.view(np.uint8))

    def _real(self, values: Pixels) -> Any:
        return (values.astype(np.float32) - self._zero) * self._scale
