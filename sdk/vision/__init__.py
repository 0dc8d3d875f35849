"""Give a picture, and get the likeliest labels, or the things in it with their boxes.

These are the SDKs of synchronous, stateless plugins. Files are decoded here, so the service only
ever sees raw pixels, and a frame that is in shared memory gets there without a copy. Plugin authors
add `inferd.sdk.vision.steps`.
"""

from inferd.sdk.vision._clients import (
    DETECTION_PLUGIN,
    PLUGIN,
    ImageClassifier,
    ObjectDetector,
)
from inferd.sdk.vision._frames import Box, Format, Frame, Matrix
from inferd.sdk.vision._images import MAX_PIXELS, is_picture
from inferd.sdk.vision._results import Detection, Prediction
from inferd.sdk.vision._sending import to_frame

__all__ = [
    "DETECTION_PLUGIN",
    "MAX_PIXELS",
    "PLUGIN",
    "Box",
    "Detection",
    "Format",
    "Frame",
    "ImageClassifier",
    "Matrix",
    "ObjectDetector",
    "Prediction",
    "is_picture",
    "to_frame",
]
