"""The image plugins on the command line."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from inferd.sdk import Session
from inferd.sdk.metadata import Metadata
from inferd.sdk.task import Input, Result, Task, Wish
from inferd.sdk.vision import ImageClassifier, ObjectDetector, is_picture, reports, to_frame
from inferd.sdk.vision._drawing import draw_boxes

_MADE_UP = (480, 640, 3)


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
        line = "{score:8.3f}  {label}  ({box[0]:.0f}, {box[1]:.0f}, {box[2]:.0f}, {box[3]:.0f})"
        return [line.format(**each) for each in fields["detections"]]


def _picture(given: Input) -> Any:
    return np.array(given.contents) if isinstance(given.contents, np.ndarray) else given.path
