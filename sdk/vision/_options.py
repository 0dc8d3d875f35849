"""The options that say how a picture becomes a model's input."""

from typing import Annotated, Literal

import numpy as np
from msgspec import Meta, Struct

from inferd.sdk.vision._placement import Fit

Side = Annotated[int, Meta(ge=1, le=8192)]
PerChannel = float | tuple[float, float, float]
Range = tuple[float, float]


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
