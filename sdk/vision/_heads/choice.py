"""The heads that there are, and the choice between them.

Every head that is used has passed its trial. Beyond that it needs one of three things: the user has
named it, the model's file has, or the trial has left no other meaning open.
"""

from collections.abc import Sequence
from typing import Literal

from inferd.sdk.kinds import LoadFailed
from inferd.sdk.vision._heads.detr_logits import DetrLogits
from inferd.sdk.vision._heads.detr_ranked import DetrRanked
from inferd.sdk.vision._heads.detr_table import DetrTable
from inferd.sdk.vision._heads.end_to_end import EndToEnd
from inferd.sdk.vision._heads.end_to_end_pose import EndToEndPose
from inferd.sdk.vision._heads.head import Head, Unfit
from inferd.sdk.vision._heads.movenet import MoveNet
from inferd.sdk.vision._heads.ssd import Ssd
from inferd.sdk.vision._heads.subject import Subject
from inferd.sdk.vision._heads.yolov5 import YoloV5
from inferd.sdk.vision._heads.yolov8 import YoloV8
from inferd.sdk.vision._heads.yolov8_pose import YoloV8Pose
from inferd.sdk.vision._heads.yolox import YoloX

BOX_HEADS = (Ssd, DetrRanked, YoloV8, YoloV5, EndToEnd, YoloX, DetrTable, DetrLogits)
BoxFamily = Literal[
    "ssd", "yolov5", "yolov8", "yolox", "end-to-end", "detr-ranked", "detr-table", "detr-logits"
]

POSE_HEADS = (YoloV8Pose, EndToEndPose, MoveNet)
PoseFamily = Literal["movenet", "yolov8", "end-to-end"]


def choose(subject: Subject, heads: Sequence[type[Head]]) -> Head:
    """The model's head."""
    try:
        for kind in heads:
            if kind.name == subject.head:
                return _named(subject, kind)
        return _proven(subject, heads)
    finally:
        subject.forget_trials()


def _named(subject: Subject, kind: type[Head]) -> Head:
    try:
        return kind(subject)
    except Unfit as unfit:
        by = "its file" if subject.head == subject.metadata.head else "the option `head`"
        why = str(unfit) or f"that head has {kind.form}"
        raise LoadFailed(f"{subject}, and not the {kind.name} that {by} names: {why}") from None


def _proven(subject: Subject, heads: Sequence[type[Head]]) -> Head:
    possible, reasons = [], dict[str, list[str]]()
    for kind in heads:
        try:
            if (head := kind(subject)).certain:
                return head
            possible.append(kind)
        except Unfit as unfit:
            if str(unfit):
                reasons.setdefault(str(unfit), []).append(kind.name)
    if len(possible) == 1:
        raise LoadFailed(
            f"{subject}, whose meaning neither its file nor a trial run shows for certain; set the "
            f'option `head` to "{possible[0].name}" only if it has {possible[0].form}'
        )
    if possible:  # all but one of their names would be bad advice
        raise LoadFailed(
            f"{subject}, which several families have with different meanings; set the option "
            "`head` to the family that the model was trained as"
        )
    why = "".join(f" It is no {' or '.join(names)}: {text}." for text, names in reasons.items())
    raise LoadFailed(
        f"{subject}, which no value of the option `head` fits.{why} It needs another export, or "
        "a plugin of its own"
    )
