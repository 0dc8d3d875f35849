"""Image classification: a raw frame in, and the likeliest labels out. See `inferd.sdk.vision`."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from inferd.plugins.classifier import Classifier, describe
from inferd.plugins.frames import LUMA, Fit, Form, Positive, picture
from inferd.sdk import LoadFailed, ops
from inferd.sdk.plugin import (
    Context,
    DataInfo,
    InvalidInput,
    Plugin,
    PluginSession,
    Request,
    Response,
    TensorSpec,
    decode,
    encode,
    plugin_interface_impl,
)
from inferd.sdk.vision import PLUGIN

Side = Annotated[int, Meta(ge=1, le=8192)]
PerChannel = float | tuple[float, float, float]

USUAL_RANGES = ((0.0, 255.0), (0.0, 1.0), (-1.0, 1.0))


class Settings(Struct, kw_only=True):
    labels: str | list[str] | None = None
    softmax: bool = False
    fit: Fit = "stretch"
    size: tuple[Side, Side] | None = None
    layout: Literal["nhwc", "nchw"] | None = None
    channels: Literal["rgb", "bgr"] = "rgb"
    range: tuple[float, float] | None = None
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


class Question(Form, kw_only=True):
    top_k: Positive = 5


@plugin_interface_impl(name="image-classification", version=1, api="1.0", algorithm_type=3)
class ImageClassification(Plugin):
    """Names what a picture shows."""

    Options = Settings
    stateless = True

    @classmethod
    def init(cls) -> Mapping[str, str]:
        try:
            import PIL.Image
        except ImportError as error:
            raise LoadFailed(f"{error}; run: pip install 'inferd[vision]'") from None
        return {"pillow": PIL.__version__}

    def load(self, context: Context) -> None:
        settings: Settings = context.options
        self._settings = settings
        self._classifier = Classifier(context, settings.labels, settings.softmax)
        spec = self._classifier.input
        self._planar, self._channels, self._size = _geometry(spec, settings)
        if self._channels == 1 and np.size(settings.mean) + np.size(settings.std) > 2:
            raise LoadFailed("the model takes grey, so mean and std are one number each")
        self._range = black, white = settings.range or _stated_range(spec)
        # Both steps as one, in units of a pixel.
        step = (white - black) / 255
        self._mean = (np.array(settings.mean) - black) / step
        self._std = np.array(settings.std) / step
        _check_fit(spec, (np.array([[0], [255]]) - self._mean) / self._std)

    def prepare(self, session: PluginSession, data: DataInfo) -> bytes:
        return encode(*self._size, *self._range)

    def sync_process(self, request: Request) -> Response:
        data, question = _parse(request.msg)
        scores = self._classifier.scores(self._tensor(data, question), request)
        best = np.empty(min(question.top_k, len(scores)), np.float32)
        classes = np.empty(len(best), np.int32)
        ops.topk(best, classes, scores)
        labels = [self._classifier.labels[each] for each in classes]
        rows = zip(labels, best.tolist(), classes.tolist(), strict=True)
        return Response(request.encode(*(value for row in rows for value in row)))

    def _tensor(self, data: NDArray[np.uint8], form: Form) -> NDArray[np.float32]:
        pixels = picture(data, form, self._size, self._settings.fit)
        if self._channels == 1:
            pixels = pixels @ np.array(LUMA["bt601"], np.float32)[:, None]
        elif self._settings.channels == "bgr":
            pixels = pixels[..., ::-1].copy()
        ops.normalize(pixels, pixels, self._mean, self._std)
        if self._planar:
            pixels = pixels.transpose(2, 0, 1)
        return pixels[None] if len(self._classifier.input.shape or ()) == 4 else pixels


def _parse(message: DataInfo) -> tuple[NDArray[np.uint8], Question]:
    match decode(message):
        case (DataInfo() | bytes() | np.ndarray() as given, dict() as form):
            try:
                question = msgspec.convert(form, Question)
            except msgspec.ValidationError as error:
                raise InvalidInput(f"bad frame for {PLUGIN}: {error}") from None
        case _:
            raise InvalidInput(f"{PLUGIN} takes a frame's bytes, and a map that gives its form")
    if isinstance(given, bytes):
        return np.frombuffer(given, np.uint8), question
    data = given.array() if isinstance(given, DataInfo) else given
    if data.dtype != np.uint8:
        raise InvalidInput(f"a frame's data is uint8, not {data.dtype}")
    return data, question


def _geometry(spec: TensorSpec, settings: Settings) -> tuple[bool, int, tuple[int, int]]:
    """Whether channels come first, how many there are, and the width and height."""
    shape = spec.shape or ()
    takes = f"the model takes {describe(spec)}"
    if len(shape) not in (3, 4) or shape[:-3] not in ((), (1,), (None,)):
        raise LoadFailed(f"{takes}, which is not one image")
    free = 3 if settings.layout else 0  # some exporters leave even the number of channels open
    channels = {"nhwc": shape[-1] or free, "nchw": shape[-3] or free}
    layouts = [
        name
        for name, count in channels.items()
        if count in (1, 3) and settings.layout in (None, name)
    ]
    if len(layouts) != 1:
        problem = "could be either layout" if layouts else "has no axis of 1 or 3 channels there"
        raise LoadFailed(f"{takes}, which {problem}; see the option `layout`")
    planar = layouts == ["nchw"]
    height, width = shape[-2:] if planar else shape[-3:-1]
    size = settings.size or (width or 0, height or 0)
    if not all(size) or width not in (None, size[0]) or height not in (None, size[1]):
        raise LoadFailed(f"{takes}; set the option `size` to a [width, height] that fits")
    return planar, channels[layouts[0]], size


def _stated_range(spec: TensorSpec) -> tuple[float, float]:
    """A quantised input spans the values that its converter saw, and so may state the range."""
    if spec.dtype == "uint8" and not spec.scale:
        return USUAL_RANGES[0]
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


def _check_fit(spec: TensorSpec, extremes: NDArray[Any]) -> None:
    """Refuse a scaling under which quantisation would leave little of a picture."""
    if np.dtype(spec.dtype).kind == "f":
        return
    low, high = _span(spec)
    kept = np.ptp(extremes.clip(low, high), axis=0)
    if (kept < 0.6 * np.ptp(extremes, axis=0)).any() or kept.max() < (high - low) / 16:
        raise LoadFailed(
            f"the options `range`, `mean` and `std` give values from {extremes.min():.4g} to "
            f"{extremes.max():.4g}, and the model's input spans {low:.4g} to {high:.4g}"
        )


def _span(spec: TensorSpec) -> tuple[float, float]:
    limits, scale = np.iinfo(spec.dtype), spec.scale or 1
    return (limits.min - spec.zero_point) * scale, (limits.max - spec.zero_point) * scale
