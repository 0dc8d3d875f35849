"""From a raw frame to a model's input.

Resizing and the change from YCbCr to RGB are both linear, so their order matters only where a
colour clips. Each plane is therefore resized as it lies, and colours are converted last, on the few
pixels that the model takes. Scaling and quantising are linear too, and join that conversion.
"""

import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from inferd.sdk.kinds import LoadFailed, TensorSpec, describe
from inferd.sdk.metadata import Metadata
from inferd.sdk.vision._frames import Box, Frame, planes_of
from inferd.sdk.vision._resizing import Floats, average, sample

Fit = Literal["stretch", "crop", "pad"]
Side = Annotated[int, Meta(ge=1, le=8192)]
PerChannel = float | tuple[float, float, float]
Range = tuple[float, float]

USUAL_RANGES = ((0.0, 255.0), (0.0, 1.0), (-1.0, 1.0))

#: The shares of red, green and blue in brightness.
LUMA = {"bt601": (0.299, 0.587, 0.114), "bt709": (0.2126, 0.7152, 0.0722)}


class InputOptions(Struct, kw_only=True):
    """How a picture becomes a model's input. What is None comes from the model."""

    fit: Fit | None = None
    fill: Annotated[int, Meta(ge=0, le=255)] | None = None
    antialias: bool | None = None
    size: tuple[Side, Side] | None = None
    layout: Literal["nhwc", "nchw"] | None = None
    channels: Literal["rgb", "bgr"] | None = None
    range: Range | None = None
    mean: PerChannel = 0.0
    std: PerChannel = 1.0

    def __post_init__(self) -> None:
        if self.range is None and (self.mean, self.std) != (0, 1):
            raise ValueError("mean and std need the `range` that they apply to, such as [0, 1]")
        numbers = np.hstack([self.range or (), self.mean, self.std])
        if not np.isfinite(numbers).all() or not np.all(self.std):
            raise ValueError("range, mean and std must be finite, and std cannot be 0")
        if self.range and self.range[0] == self.range[1]:
            raise ValueError("range gives black and white the same value")


class ImageInput:
    """Crops, resizes, pads, converts, scales and quantises frames for the input `spec`.

    `size` is that input's width and height, and `range` what black and white become before the
    options `mean` and `std`. It serves one thread at a time.
    """

    def __init__(
        self,
        spec: TensorSpec,
        options: InputOptions | None = None,
        metadata: Metadata | None = None,
    ) -> None:
        options, metadata = options or InputOptions(), metadata or Metadata()
        self._dtype = dtype = np.dtype(spec.dtype)
        if dtype.kind != "f" and (dtype.kind not in "iu" or dtype.itemsize > 2):
            raise LoadFailed(f"pixels are floats, or integers of 8 or 16 bits, not {dtype}")
        self._planar, self._channels, self.size, shape = _geometry(spec, options, metadata)
        self.range, extremes = _scaling(spec, options, metadata)
        if extremes.shape[1] > self._channels:
            raise LoadFailed("the model takes grey, so mean and std are one number each")
        self._fit = options.fit or "stretch"
        self._resize = sample if options.antialias is False else average
        self._bgr = (options.channels or metadata.channels) == "bgr"

        # From here on, values are in the input's own units, and have a row for each channel.
        limits = (-np.inf, np.inf)
        if dtype.kind != "f":
            extremes = extremes / (spec.scale or 1) + spec.zero_point
            limits = np.iinfo(dtype).min, np.iinfo(dtype).max
        extremes = np.broadcast_to(extremes, (2, self._channels))[..., None]
        self._black, self._step = extremes[0], (extremes[1] - extremes[0]) / 255
        self._bounds = np.sort(extremes, axis=0).clip(*limits).astype(np.float32)
        fill = (self._black + self._step * (options.fill or 0)).clip(*limits)
        self._blank = np.empty(shape, dtype)
        self._by_channel(self._blank)[:] = (fill if dtype.kind == "f" else np.rint(fill))[..., None]
        # Kept, since the allocator would hand so much back to the kernel after every frame.
        self._scratch = np.empty(6 * math.prod(self.size), np.float32)
        self._conversions: dict[object, tuple[Floats, Floats]] = {}

    def tensor(self, frame: Frame) -> NDArray[Any]:
        """The frame, or its region of interest, as the model takes it."""
        planes, whole = planes_of(frame)
        box, (left, top, width, height) = self._placement(whole)
        count = sum(len(plane.channels) for plane in planes)
        room = self._scratch[: 6 * height * width].reshape(6, height, width)
        small, values, at = room[:count], room[3 : 3 + self._channels], 0
        for plane in planes:
            self._resize(plane, box, small[at : (at := at + len(plane.channels))])

        key = (frame.matrix, frame.full_range) if len(planes) > 1 else count
        if key not in self._conversions:
            self._conversions[key] = self._conversion(frame, count, len(planes) > 1)
        weights, offsets = self._conversions[key]
        np.matmul(weights, small.reshape(count, -1), values.reshape(self._channels, -1))
        values += offsets[..., None]
        for channel, low, high in zip(values, *self._bounds[..., 0], strict=True):
            channel.clip(low, high, channel)
        if self._dtype.kind != "f":
            np.rint(values, values)

        tensor = self._blank.copy()
        inside = self._by_channel(tensor)[:, top : top + height, left : left + width]
        for channel, source in zip(inside, values.astype(self._dtype, copy=False), strict=True):
            channel[:] = source  # all at once would go three at a time
        return tensor

    def to_frame(self, boxes: NDArray[Any], frame: Frame) -> NDArray[np.float64]:
        """Boxes in the pixels of the model's input, in those of the frame. They are cut to it."""
        whole = frame.roi or (0, 0, frame.width, frame.height)
        (x0, y0, x1, y1), (left, top, width, height) = self._placement(whole)
        scale = ((x1 - x0) / width, (y1 - y0) / height)
        corners = np.subtract(boxes.reshape(-1, 2), (left, top)) * scale + np.array((x0, y0))
        inside: NDArray[np.float64] = np.minimum(np.maximum(corners, whole[:2]), whole[2:])
        return inside.reshape(-1, 4)

    def _by_channel(self, tensor: NDArray[Any]) -> NDArray[Any]:
        width, height = self.size
        if self._planar:
            return tensor.reshape(-1, height, width)
        return tensor.reshape(height, width, -1).transpose(2, 0, 1)

    def _placement(self, box: Box) -> tuple[Box, tuple[int, int, int, int]]:
        """The part of `box` that is used, and its left, top, width and height in the input."""
        left, top, right, bottom = box
        (width, height), across, down = self.size, right - left, bottom - top
        if self._fit == "crop":
            x = max(across - width * down / height, 0) / 2
            y = max(down - height * across / width, 0) / 2
            box = (left + x, top + y, right - x, bottom - y)
        elif self._fit == "pad":
            ratio = max(across / width, down / height)
            width, height = max(round(across / ratio), 1), max(round(down / ratio), 1)
        return box, ((self.size[0] - width) // 2, (self.size[1] - height) // 2, width, height)

    def _conversion(self, frame: Frame, count: int, ycbcr: bool) -> tuple[Floats, Floats]:
        """The weights and offsets that turn the frame's channels into the model's."""
        weights, zero = np.ones((3, 1)) if count == 1 else np.eye(3), np.zeros((count, 1))
        if ycbcr:
            red, green, blue = LUMA[frame.matrix]
            cb, cr = 2 * (1 - blue), 2 * (1 - red)
            weights = np.array([[1, 0, cr], [1, -cb * blue / green, -cr * red / green], [1, cb, 0]])
            zero = np.array([[0 if frame.full_range else 16], [128], [128]])
            if not frame.full_range:
                weights *= [255 / 219, 255 / 224, 255 / 224]
        if self._channels == 1:
            weights = np.array([LUMA["bt601"]]) @ weights
        weights = (weights[::-1] if self._bgr else weights) * self._step
        offsets = self._black - weights @ zero
        if self._dtype.kind != "f":  # halves are common, and should round up whatever the noise
            offsets += 2**-11
        return weights.astype(np.float32), offsets.astype(np.float32)


def _geometry(
    spec: TensorSpec, options: InputOptions, metadata: Metadata
) -> tuple[bool, int, tuple[int, int], tuple[int, ...]]:
    """Whether channels come first, how many there are, the width and height, and the shape."""
    shape, takes = spec.shape or (), f"the model takes {describe(spec)}"
    free = 3 if options.layout else 0  # some exporters leave even the number of channels open
    counts = {"nhwc": shape[-1] or free, "nchw": shape[-3] or free} if len(shape) > 2 else {}
    layouts = [
        name for name, count in counts.items() if count in (1, 3) and options.layout in (None, name)
    ]
    # Grey with no axis for it. A single row is more likely a vector than a picture.
    flat = len(shape) in (2, 3) and shape[:-2] in ((), (1,), (None,)) and 1 not in shape[-2:]
    if flat and not layouts and (len(shape) == 3 or shape[0] or options.size):
        layouts, counts = ["nchw"], {"nchw": 1}
    elif len(shape) not in (3, 4) or shape[:-3] not in ((), (1,), (None,)):
        raise LoadFailed(f"{takes}, which is not one image")
    if len(layouts) != 1:
        problem = "could be either layout" if layouts else "has no axis of 1 or 3 channels there"
        raise LoadFailed(f"{takes}, which {problem}; see the option `layout`")
    planar, channels = layouts == ["nchw"], counts[layouts[0]]
    height, width = shape[-2:] if planar else shape[-3:-1]
    usual = metadata.size or (0, 0)
    size = options.size or (width or usual[0], height or usual[1])
    fits = width in (None, size[0]) and height in (None, size[1])
    if not fits or min(size) < 1 or (None in (width, height) and max(size) > 8192):
        raise LoadFailed(f"{takes}; set the option `size` to a [width, height] that fits")
    full = (1, channels, *size[::-1]) if planar else (1, *size[::-1], channels)
    return planar, channels, size, full[-len(shape) :]


def _scaling(
    spec: TensorSpec, options: InputOptions, metadata: Metadata
) -> tuple[Range, NDArray[np.float64]]:
    """The range to show, and the real values of black and of white, for one channel or three."""
    if options.range:
        extremes = _extremes(options.range, options.mean, options.std)
        if not _fits(spec, extremes):
            raise LoadFailed(
                f"the options `range`, `mean` and `std` give values from {extremes.min():.4g} to "
                "{:.4g}, and the model's input spans {:.4g} to {:.4g}".format(
                    extremes.max(), *_span(spec)
                )
            )
        return options.range, extremes
    # uint8 with no scale takes pixels as they are, whatever its metadata says.
    raw = spec.dtype == "uint8" and not spec.scale
    if not raw and {len(metadata.mean), len(metadata.std)} <= {1, 3} and all(metadata.std):
        extremes = _extremes(USUAL_RANGES[0], metadata.mean, metadata.std)
        if (extremes == extremes[:, :1]).all():
            extremes = extremes[:, :1]
        if np.isfinite(extremes).all() and _fits(spec, extremes):
            black, white = extremes[:, 0].tolist() if extremes.size == 2 else USUAL_RANGES[0]
            return (black, white), extremes
    stated = USUAL_RANGES[0] if raw else _stated_range(spec)
    return stated, _extremes(stated, 0, 1)


def _extremes(
    span: Range, mean: float | Sequence[float], std: float | Sequence[float]
) -> NDArray[np.float64]:
    values: NDArray[np.float64] = (np.array(span)[:, None] - np.array(mean)) / np.array(std)
    return values


def _stated_range(spec: TensorSpec) -> Range:
    """A quantised input spans the values that its converter saw, and so may state the range."""
    why = "does not say how its pixels are scaled"
    if np.dtype(spec.dtype).kind != "f" and spec.scale:
        low, high = _span(spec)
        for black, white in USUAL_RANGES:
            if math.dist((low, high), (black, white)) <= 0.02 * (white - black):
                return black, white
        why = f"spans {low:.4g} to {high:.4g}, which is no usual scaling of pixels"
    raise LoadFailed(
        f"the model's input ({spec.dtype}) {why}. Set the option `range` to the values of black "
        "and white in training, such as [0, 1], [-1, 1] or [0, 255], and `mean` and `std` if any"
    )


def _fits(spec: TensorSpec, extremes: NDArray[Any]) -> bool:
    """False for a scaling under which quantisation would leave little of a picture."""
    if np.dtype(spec.dtype).kind == "f":
        return True
    low, high = _span(spec)
    kept = np.ptp(extremes.clip(low, high), axis=0)
    return bool((kept >= 0.6 * np.ptp(extremes, axis=0)).all() and kept.max() >= (high - low) / 16)


def _span(spec: TensorSpec) -> Range:
    limits, scale = np.iinfo(spec.dtype), spec.scale or 1
    return (limits.min - spec.zero_point) * scale, (limits.max - spec.zero_point) * scale
