"""From a raw frame to a model's input, and from the model's results back to the frame."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from inferd.sdk.kinds import LoadFailed, TensorSpec, describe
from inferd.sdk.metadata import Metadata
from inferd.sdk.plugin import DataInfo, InvalidInput, encode
from inferd.sdk.vision._frames import Frame, form_of
from inferd.sdk.vision._options import InputOptions
from inferd.sdk.vision._placement import Placement, place
from inferd.sdk.vision._planes import planes_of
from inferd.sdk.vision._resizing import Resizer, mask_in_frame, opencv
from inferd.sdk.vision._scaling import has_bgr_means, levels_of, scaling_of, writer_of
from inferd.sdk.vision._sending import ASK_RESIZING


class ImageInput:
    """Crops, resizes, pads, converts, scales and quantises frames for the input `spec`.

    `size` is that input's width and height, and `range` what black and white become before the
    options `mean` and `std`. It serves one thread at a time, and sets OpenCV to use no others.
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
        planar, channels, self.size, self._shape = _geometry(spec, options, metadata)
        self.range, extremes = scaling_of(spec, options, metadata)
        if extremes.shape[1] > channels:
            raise LoadFailed("the model takes grey, so mean and std are one number each")
        order = options.channels or metadata.channels
        if order is None and has_bgr_means(extremes):
            raise LoadFailed(
                "the mean is ImageNet's with blue first, and nothing says that the model takes "
                'blue first; set the option `channels` to "bgr" or "rgb"'
            )
        self._order = "grey" if channels == 1 else order or "rgb"
        self._fit = options.fit or metadata.fit or "stretch"
        self._fill = options.fill or 0
        self._resizer = Resizer(options.antialias is not False, keep=True)

        opencv().setNumThreads(1)  # its pool would take every core, whatever the engine may use
        levels = np.broadcast_to(levels_of(spec, extremes), (256, channels))
        # A layer is a part of the tensor that is written at once: a channel, or all of them.
        layers = np.hsplit(levels, channels) if planar else [levels]
        self._writers = [writer_of(each) for each in layers]
        self._layered = (len(layers), *self.size[::-1], *([] if planar or channels == 1 else [3]))
        self._blank_rows = [np.tile(each[self._fill], self.size[0]) for each in layers]
        self._kept: NDArray[Any] | None = None
        self._kept_size = self.size  # of the picture in it, around which it is padded

    def tensor(self, frame: Frame, *, reuse: bool = False) -> NDArray[Any]:
        """The frame, or its region, as the model takes it.

        With `reuse`, which is faster, it overwrites the array that the last such call gave. A large
        dump is read after its request has ended, so leave it off while `request.dumping`.
        """
        form = form_of(frame)
        planes, placement = planes_of(frame, form), place(form, self.size, self._fit)
        if placement.turned:
            picture = self._resizer.turned(planes, form, placement, self._fill)
        else:
            picture = self._resizer.upright(planes, form, placement.source, placement.size)
        pixels = self._resizer.in_order(picture, self._order)
        layers = self._padded(placement.size, reuse)
        (x, y), (width, height) = placement.corner, placement.size
        sources = self._resizer.split(pixels) if len(layers) > 1 else [pixels]
        for at, write in enumerate(self._writers):
            write(sources[at], layers[at, y : y + height, x : x + width])
        return layers.reshape(self._shape)

    def to_frame(self, boxes: ArrayLike, frame: Frame) -> NDArray[np.float64]:
        """Boxes in the pixels of the model's input, in those of the frame. They are cut to it.

        From a turned region, each becomes the upright box around it.
        """
        return self._placement(frame).boxes(_coordinates("boxes", boxes, 4))

    def points_to_frame(self, points: ArrayLike, frame: Frame) -> NDArray[np.float64]:
        """Points in the pixels of the model's input, in those of the frame. They may lie outside.

        The last axis is x and y. Multiply fractions of the input by `size` first.
        """
        return self._placement(frame).points(_coordinates("points", points, 2))

    def mask_to_frame(self, mask: ArrayLike, frame: Frame, fill: float = 0) -> NDArray[Any]:
        """A mask over the model's input, as an array of the frame's height and width.

        Args:
            mask: Rows and columns, of any number, that cover the input with its padding. Floats
                are interpolated. Classes and booleans take the nearest value.
            frame: The one that the model was given.
            fill: The value for what the model did not see.
        """
        mask, form = np.asarray(mask), form_of(frame)
        if mask.ndim != 2 or not mask.size or mask.dtype.kind not in "biuf":
            raise InvalidInput(f"mask is rows of numbers, not {mask.dtype} of shape {mask.shape}")
        return mask_in_frame(mask, form, place(form, self.size, self._fit), self.size, fill)

    def prepared(self, data: DataInfo | bytes = b"") -> bytes:
        """What an image plugin's `prepare` hook answers to `data`: `size` and `range`.

        A client that asks is also told how pictures are resized, so that it can send fewer pixels.
        """
        resizing = (self._fit, self._resizer.antialias) if bytes(data) == ASK_RESIZING else ()
        return encode(*self.size, *self.range, *resizing)

    def _placement(self, frame: Frame) -> Placement:
        return place(form_of(frame), self.size, self._fit)

    def _padded(self, size: tuple[int, int], reuse: bool) -> NDArray[Any]:
        """A tensor by layer, row and column, with the fill around a picture of this size."""
        layers = self._kept if reuse else None
        if layers is not None and size == self._kept_size:
            return layers
        if layers is None:
            layers = np.empty(self._layered, self._dtype)
        if size != self.size:
            for layer, row in zip(layers, self._blank_rows, strict=True):
                layer.reshape(len(layer), -1)[:] = row
        if reuse:
            self._kept, self._kept_size = layers, size
        return layers


def _coordinates(name: str, values: ArrayLike, count: int) -> NDArray[Any]:
    array = np.asarray(values)
    if not array.size and array.ndim == 1:
        return array.reshape(0, count)
    if array.shape[-1:] != (count,):
        raise InvalidInput(f"{name} have a last axis of {count}, unlike the shape {array.shape}")
    return array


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
