"""A model that looks at one picture, and its trial run."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from inferd.sdk.kinds import LoadFailed, describe
from inferd.sdk.plugin import Context, Request
from inferd.sdk.scorer import open_described
from inferd.sdk.vision._frames import Frame
from inferd.sdk.vision._input import ImageInput
from inferd.sdk.vision._options import InputOptions
from inferd.sdk.vision._placement import Fit

Outputs = Sequence[NDArray[Any]]

#: Inputs that the DETR family has beside the picture: its width and height, and which pixels count.
SIZES, MASK = "orig_target_sizes", "pixel_mask"

# By the tasks of `Metadata`.
_PLUGINS = {
    "classify": "image-classification",
    "detect": "object-detection",
    "pose": "pose-estimation",
    "semantic": "image-segmentation",
}


class Training(NamedTuple):
    """How a family's pictures were prepared. The options and the model's metadata win over it."""

    fit: Fit = "stretch"
    fill: int = 0
    #: The value of white in an input of floats, with black at 0. None if the family's models vary.
    white: int | None = None
    channels: Literal["bgr"] | None = None
    antialias: bool = False  # as Pillow resizes, and OpenCV does not


class Trial(NamedTuple):
    """What a model gave for the trial picture, and the width and height of its input."""

    outputs: Outputs
    size: tuple[int, int]


class Subject:
    """The engine's `model`, or the one of its `models` by `name`.

    `head` is the option of that name. As an attribute, it may also come from the model's file.
    `labelled` says that the option `labels` is given, which must then fit the head's classes.
    """

    def __init__(
        self,
        context: Context,
        name: str | None,
        options: InputOptions,
        head: str | None = None,
        labelled: bool = False,
    ) -> None:
        self.model, self.metadata = open_described(context, name)
        self.head, self.labelled = head or self.metadata.head, labelled
        self.specs, self._options = self.model.outputs, options
        inputs = self.model.inputs
        pictures = [each for each in inputs if each.name not in (SIZES, MASK)]
        if len(pictures) != 1:
            raise LoadFailed(f"the model has {len(inputs)} inputs, and gets only a picture")
        if self.model.stateful:
            raise LoadFailed("the plugin looks at each frame alone, and this model keeps state")
        (self._picture,) = pictures
        self._trials: dict[Training, Trial] = {}
        self._constants: dict[str, NDArray[Any]] = {}

    def __str__(self) -> str:
        return "the model gives " + " and ".join(map(describe, self.specs))

    def check_task(self, task: str) -> None:
        """Refuse a model whose file says that it is for something else."""
        if (stated := self.metadata.task) not in (None, task):
            plugin = _PLUGINS.get(stated or "")
            advice = f"use the plugin {plugin}" if plugin else "it needs a plugin of its own"
            raise LoadFailed(f"the model's metadata says that it is for {stated!r}; {advice}")

    def ranks(self) -> list[int]:
        """Those of the outputs. An output of unknown rank has 0."""
        return [len(each.shape or ()) for each in self.specs]

    def input(self, training: Training) -> ImageInput:
        """What turns frames into the model's input."""
        spec, options, metadata = self._picture, self._options, self.metadata
        if spec.dtype == "int32" and not spec.scale:  # as TensorFlow's own models take pixels
            spec = replace(spec, dtype="uint8")
        if training.white and not metadata.mean and np.dtype(spec.dtype).kind == "f":
            metadata = replace(metadata, mean=[0], std=[255 / training.white])
        options = replace(
            options,
            fit=options.fit or metadata.fit or training.fit,
            fill=training.fill if options.fill is None else options.fill,
            channels=options.channels or metadata.channels or training.channels,
            antialias=training.antialias if options.antialias is None else options.antialias,
        )
        return ImageInput(spec, options, metadata)

    def run(self, given: ImageInput, frame: Frame, request: Request | None = None) -> Outputs:
        """The model's outputs for the frame."""
        tensor = given.tensor(frame, reuse=not (request and request.dumping))
        tensor = tensor.astype(self._picture.dtype, copy=False)
        if len(self.model.inputs) == 1:
            return self.model.run([tensor], request)
        self._constants = self._constants or self._beside(*given.size)
        inputs = [self._constants.get(each.name, tensor) for each in self.model.inputs]
        return self.model.run(inputs, request)

    def trial(self, training: Training) -> Trial:
        """The run on the trial picture, which is made once for each way of preparing it.

        Where the scaling is unknown, the trial uses 0 to 1. A model of no known family is then
        told so, and is not first asked for its `range`.
        """
        training = Training(white=training.white or 1, channels=training.channels)
        if training not in self._trials:
            given = self.input(training)
            self._trials[training] = Trial(self.run(given, trial_picture(given.size)), given.size)
        return self._trials[training]

    def forget_trials(self) -> None:
        """Free their outputs, which can be as large as the model."""
        self._trials.clear()

    def _beside(self, width: int, height: int) -> dict[str, NDArray[Any]]:
        constants: dict[str, NDArray[Any]] = {}
        for spec in self.model.inputs:
            if spec.name == SIZES:
                constants[SIZES] = np.array([[width, height]], spec.dtype)
            elif spec.name == MASK:
                rows, columns = (None, None, *(spec.shape or ()))[-2:]
                constants[MASK] = np.ones((1, rows or height, columns or width), spec.dtype)
        return constants


def trial_picture(size: tuple[int, int]) -> Frame:
    """Coloured patches on grey, of this width and height.

    It is its own mirror image both ways. So whatever rises from one side of an output to the other
    comes from the model's grid, and not from the picture.
    """
    grey, red, green, blue = (114, 114, 114), (255, 0, 0), (0, 160, 0), (0, 0, 255)
    quarter = [
        [grey, grey, grey, grey],
        [grey, blue, grey, green],
        [grey, grey, red, red],
        [(0, 0, 0), grey, red, (255, 255, 255)],
    ]
    patches = np.pad(np.array(quarter, np.uint8), [(0, 4), (0, 4), (0, 0)], "symmetric")
    across, down = (((np.arange(side) + 0.5) * 8 / side).astype(int) for side in size)
    return Frame(patches[down].take(across, axis=1), "rgb", *size)
