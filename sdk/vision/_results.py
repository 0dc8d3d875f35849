"""What the image plugins answer."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from inferd.sdk.vision._frames import Box


class Prediction(NamedTuple):
    """One label for a whole picture.

    Attributes:
        score: As the model gives it, which may be a logit unless the engine has `softmax`.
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


class Keypoint(NamedTuple):
    """One point of a body, in the pixels of the image that was given. It may lie outside that."""

    x: float
    y: float
    score: float


class Pose(NamedTuple):
    """One body in a picture.

    Attributes:
        box: Left, top, right and bottom, in the pixels of the image that was given.
        keypoints: All of the model's, in its order. One that it cannot see has a low score.
    """

    score: float
    box: Box
    keypoints: list[Keypoint]


class Segmentation(NamedTuple):
    """The class of each pixel of a picture.

    Attributes:
        classes: An array of the image's height and width. It is uint8, or uint16 for more classes.
        labels: The label of each class, by its number.
    """

    classes: NDArray[np.uint8] | NDArray[np.uint16]
    labels: list[str]
