"""A list of finished poses, as YOLO26 and exports with their own suppression give it."""

from inferd.sdk.vision._heads.end_to_end import EndToEnd
from inferd.sdk.vision._heads.head import Floats, Unfit
from inferd.sdk.vision._heads.subject import Subject
from inferd.sdk.vision._heads.yolov8_pose import keypoints


class EndToEndPose(EndToEnd):
    form = (
        "rows of left, top, right, bottom, score, class and keypoints, whose number is in the "
        "metadata's `kpt_shape`"
    )

    def __init__(self, subject: Subject) -> None:
        if subject.metadata.keypoints is None:
            raise Unfit
        self._shape = count, values = subject.metadata.keypoints
        self._columns = 6 + count * values
        super().__init__(subject)

    def _points(self, rows: Floats, scores: Floats) -> Floats:
        values = rows[:, 6:].reshape(len(rows), *self._shape)
        # Keypoints need not have the unit of their boxes.
        return keypoints(values, self._unit(values[..., :2])[:2], scores, self._spec)
