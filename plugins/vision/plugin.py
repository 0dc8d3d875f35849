"""The image plugins: a raw frame in, and what it shows out. See `inferd.sdk.vision`."""

from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import asdict

from inferd.sdk.extras import require
from inferd.sdk.plugin import (
    Context,
    DataInfo,
    Plugin,
    PluginSession,
    Request,
    Response,
    plugin_interface_impl,
)
from inferd.sdk.vision import Frame, reports
from inferd.sdk.vision.steps import (
    Classifier,
    ClassifierOptions,
    Detector,
    DetectorOptions,
    Poser,
    PoserOptions,
    Positive,
    Segmenter,
    SegmenterOptions,
    Share,
    read_frame,
    read_question,
)

_GREY = Frame(bytes([114]), "grey", 1, 1)  # for `check`


class Ranking(Struct, forbid_unknown_fields=True):
    top_k: Positive = 5


class Limits(Struct, forbid_unknown_fields=True):
    threshold: Share | None = None
    max_results: Positive | None = None


class Search(Limits, forbid_unknown_fields=True):
    classes: list[str | int] | None = None


class ImagePlugin(Plugin):
    """What the image plugins share. Each makes its `_step` in `load`."""

    stateless = True
    _step: Classifier | Detector | Poser | Segmenter

    @classmethod
    def init(cls) -> Mapping[str, str]:
        return {"opencv": require("cv2", "vision").__version__}

    def prepare(self, session: PluginSession, data: DataInfo) -> bytes:
        return self._step.input.prepared(data)


@plugin_interface_impl(name="image-classification", version=1, api="1.0", algorithm_type=3)
class ImageClassification(ImagePlugin):
    """Names what a picture shows."""

    Options = ClassifierOptions
    _step: Classifier

    def load(self, context: Context) -> None:
        self._step = Classifier(context, options=context.options)

    def check(self) -> None:
        self._step.classify(_GREY)

    def sync_process(self, request: Request) -> Response:
        frame, question = read_question(request, Ranking)
        best = self._step.classify(frame, request, question.top_k)
        if request.operation == reports.OPERATION:
            return Response(request.encode(reports.predictions(self._step.input.range, best)))
        return Response(request.encode(*(value for row in best for value in row)))


@plugin_interface_impl(name="object-detection", version=1, api="1.0")
class ObjectDetection(ImagePlugin):
    """Finds the things in a picture, with a box for each."""

    Options = DetectorOptions
    _step: Detector

    def load(self, context: Context) -> None:
        self._step = Detector(context, options=context.options)

    def check(self) -> None:
        self._step.detect(_GREY)

    def sync_process(self, request: Request) -> Response:
        frame, question = read_question(request, Search)
        found = self._step.detect(frame, request, **asdict(question))
        if request.operation == reports.OPERATION:
            return Response(request.encode(reports.detections(self._step.input.range, found)))
        return Response(request.encode(found))


@plugin_interface_impl(name="pose-estimation", version=1, api="1.0")
class PoseEstimation(ImagePlugin):
    """Finds the bodies in a picture, with the keypoints of each."""

    Options = PoserOptions
    _step: Poser

    def load(self, context: Context) -> None:
        self._step = Poser(context, options=context.options)

    def check(self) -> None:
        self._step.estimate(_GREY)

    def sync_process(self, request: Request) -> Response:
        frame, question = read_question(request, Limits)
        found = self._step.estimate(frame, request, **asdict(question))
        if request.operation == reports.OPERATION:
            return Response(request.encode(reports.poses(self._step.input.range, found)))
        return Response(request.encode(found))


@plugin_interface_impl(name="image-segmentation", version=1, api="1.0")
class ImageSegmentation(ImagePlugin):
    """Gives each pixel of a picture a class."""

    Options = SegmenterOptions
    _step: Segmenter

    def load(self, context: Context) -> None:
        self._step = Segmenter(context, options=context.options)

    def check(self) -> None:
        self._step.segment(_GREY)

    def sync_process(self, request: Request) -> Response:
        found = self._step.segment(read_frame(request), request)
        if request.operation == reports.OPERATION:
            report = reports.segments(self._step.input.range, found)
            return Response(request.encode(report, found.classes))
        return Response(request.encode(*found))
