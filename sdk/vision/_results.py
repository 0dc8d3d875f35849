"""What the image plugins answer."""

from typing import NamedTuple

from inferd.sdk.vision._frames import Box


class Prediction(NamedTuple):
    label: str
    score: float
    class_id: int  # the place of the score in the model's output


class Detection(NamedTuple):
    label: str
    score: float
    class_id: int
    box: Box  # left, top, right and bottom, in the pixels of the image that was given
