"""What the image plugins answer."""

from typing import NamedTuple

from inferd.sdk.vision._frames import Box


class Prediction(NamedTuple):
    """One label for a whole picture.

    Attributes:
        class_id: The place of the score in the model's output.
    """

    label: str
    score: float
    class_id: int


class Detection(NamedTuple):
    """One thing in a picture.

    Attributes:
        box: Left, top, right and bottom, in the pixels of the image that was given.
    """

    label: str
    score: float
    class_id: int
    box: Box
