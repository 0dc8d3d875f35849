"""The image plugins on the command line."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from inferd.sdk import Session
from inferd.sdk.metadata import Metadata
from inferd.sdk.task import Input, Result, Task, Wish
from inferd.sdk.vision import (
    ImageClassifier,
    ImageSegmenter,
    ObjectDetector,
    PoseEstimator,
    is_picture,
    reports,
    to_frame,
)
from inferd.sdk.vision._drawing import draw_boxes, draw_mask, draw_poses
from inferd.sdk.vision._heads import movenet

_MADE_UP = (480, 640, 3)
_BOX = "({box[0]:.0f}, {box[1]:.0f}, {box[2]:.0f}, {box[3]:.0f})"


class _Looking(Task):
    def takes(self, path: Path) -> bool:
        return is_picture(path)

    def show(self, name: str, fields: Mapping[str, Any]) -> list[str]:
        heading = "{}, with pixels from {:g} to {:g}:".format(name, *fields["range"])
        lines = self._lines(fields)
        return [heading if lines else f"{heading} nothing found", *lines]

    def _lines(self, fields: Mapping[str, Any]) -> list[str]:
        raise NotImplementedError

    def repeat(self, session: Session, given: Input | None) -> tuple[Callable[[], object], str]:
        noise = np.random.default_rng(0).integers(0, 256, _MADE_UP, np.uint8)
        frame = to_frame(_picture(given) if given else noise)
        how = f"as a frame of {frame.width} x {frame.height}"
        return lambda: session.infer(*frame.values()), how


class Classifying(_Looking):
    def run(self, session: Session, inputs: Iterable[Input], wish: Wish) -> Iterator[Result]:
        with ImageClassifier(session.engine, client=session.client, channel=wish.channel) as eye:
            for picture in map(_picture, inputs):
                yield Result(reports.predictions(eye.range, eye.classify(picture, wish.top_k or 5)))

    def _lines(self, fields: Mapping[str, Any]) -> list[str]:
        return ["{score:8.3f}  {label}".format(**each) for each in fields["predictions"]]


class Detecting(_Looking):
    draws = True

    def suits(self, metadata: Metadata, options: Mapping[str, Any]) -> int:
        """A classifier has a row of scores, and a detector a table. The engine wants proof."""
        tables = [each for each in metadata.output_shapes if len(each) == 3 and 1 not in each[1:]]
        return 2 if "head" in options or metadata.task == "detect" or tables else 0

    def run(self, session: Session, inputs: Iterable[Input], wish: Wish) -> Iterator[Result]:
        with ObjectDetector(session.engine, client=session.client, channel=wish.channel) as eye:
            for picture in map(_picture, inputs):
                found = eye.detect(picture, max_results=wish.top_k)
                fields = reports.detections(eye.range, found)
                yield Result(fields, partial(draw_boxes, picture, found))

    def _lines(self, fields: Mapping[str, Any]) -> list[str]:
        return [("{score:8.3f}  {label}  " + _BOX).format(**each) for each in fields["detections"]]


class Posing(_Looking):
    draws = True

    def suits(self, metadata: Metadata, options: Mapping[str, Any]) -> int:
        named = metadata.task == "pose" or options.get("head") == movenet.MoveNet.name
        return 3 if named or any(each in movenet.SHAPES for each in metadata.output_shapes) else 0

    def run(self, session: Session, inputs: Iterable[Input], wish: Wish) -> Iterator[Result]:
        with PoseEstimator(session.engine, client=session.client, channel=wish.channel) as eye:
            for picture in map(_picture, inputs):
                found = eye.estimate(picture, max_results=wish.top_k)
                yield Result(reports.poses(eye.range, found), partial(draw_poses, picture, found))

    def _lines(self, fields: Mapping[str, Any]) -> list[str]:
        lines, point = [], "{:12}  {k[2]:.3f}  ({k[0]:.0f}, {k[1]:.0f})"
        for pose in fields["poses"]:
            lines.append(("{score:8.3f}  " + _BOX).format(**pose))
            lines += [point.format(at, k=each) for at, each in enumerate(pose["keypoints"])]
        return lines


class Segmenting(_Looking):
    draws = True

    def suits(self, metadata: Metadata, options: Mapping[str, Any]) -> int:
        """Any picture that a model gives would pass for scores, so those need their labels.

        A table with the proportions of a picture is tried, since the engine wants classes in it.
        """
        match metadata.output_shapes:
            case _ if metadata.task or "head" in options:
                likely = metadata.task == "semantic"
            case [(_, int(rows), int(columns))]:
                likely = 32 <= min(rows, columns) >= max(rows, columns) / 2
            case [(_, first, rows, last)]:
                labelled = "labels" in options or len(metadata.labels) in (first, last)
                likely = labelled and rows != 1
            case _:
                likely = False
        return 3 if likely or "output" in options else 0

    def run(self, session: Session, inputs: Iterable[Input], wish: Wish) -> Iterator[Result]:
        with ImageSegmenter(session.engine, client=session.client, channel=wish.channel) as eye:
            for picture in map(_picture, inputs):
                found = eye.segment(picture)
                fields = reports.segments(eye.range, found)
                fields["segments"] = fields["segments"][: wish.top_k]
                yield Result(fields, partial(draw_mask, picture, found))

    def _lines(self, fields: Mapping[str, Any]) -> list[str]:
        return ["{pixels:8} pixels  {label}".format(**each) for each in fields["segments"]]


def _picture(given: Input) -> Any:
    return np.array(given.contents) if isinstance(given.contents, np.ndarray) else given.path
