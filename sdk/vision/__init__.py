"""Give a picture, and get the likeliest labels, the things in it, their poses, or a mask.

These are the SDKs of synchronous, stateless plugins. Files are decoded here, so the service only
ever sees raw pixels, and a frame that is in shared memory gets there without a copy. Plugin authors
add `inferd.sdk.vision.steps`.
"""

from inferd.sdk.vision._clients import (
    ImageClassifier,
    ImageSegmenter,
    ObjectDetector,
    PoseEstimator,
)
from inferd.sdk.vision._frames import Box, Format, Frame, Matrix
from inferd.sdk.vision._images import is_picture
from inferd.sdk.vision._results import Detection, Keypoint, Pose, Prediction, Segmentation
from inferd.sdk.vision._sending import to_frame

__all__ = [
    "Box",
    "Detection",
    "Format",
    "Frame",
    "ImageClassifier",
    "ImageSegmenter",
    "Keypoint",
    "Matrix",
    "ObjectDetector",
    "Pose",
    "PoseEstimator",
    "Prediction",
    "Segmentation",
    "is_picture",
    "to_frame",
]
