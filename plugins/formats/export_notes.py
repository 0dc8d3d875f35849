"""The notes of Ultralytics' exporters: a table in JSON, or as Python prints it."""

from collections.abc import Mapping
from typing import Any

from inferd.sdk.metadata import Metadata


def add(notes: Mapping[str, Any], metadata: Metadata) -> None:
    """Other exporters use `names` too."""
    metadata.notes, names = notes, notes.get("names")
    if isinstance(names, dict):
        by_number = {str(number): name for number, name in names.items()}
        names = [by_number.get(str(number)) for number in range(len(names))]
    if isinstance(names, list) and names and None not in names:
        metadata.labels = [str(name) for name in names]
    if "stride" not in notes:
        return
    match notes.get("imgsz"):
        case [int(height), int(width)]:
            metadata.size = width, height
    if task := notes.get("task"):  # which YOLOv5 does not state
        metadata.task, metadata.mean, metadata.std = str(task), [0.0], [255.0]
    # YOLOv5's classifiers see the middle too, and only they have nothing but a row for an output.
    if task == "classify" or (not task and [*map(len, metadata.output_shapes)] == [2]):
        metadata.fit = "crop"
    match notes.get("kpt_shape"):
        case [int(count), 2 | 3 as values] if count > 0:
            metadata.keypoints = count, int(values)
    described = f"{notes.get('head')} {notes.get('description')}".lower()
    settings = notes.get("args")
    if "rtdetr" in described.replace("-", ""):
        metadata.head = "detr-table"
    elif str(notes.get("end2end")) == "True" or (
        isinstance(settings, dict) and settings.get("nms")
    ):
        metadata.head = "end-to-end"
