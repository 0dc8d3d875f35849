"""The image plugins: a raw frame in, and labels or boxes out. See `inferd.sdk.vision`."""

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
from inferd.sdk.vision.steps import (
    Classifier,
    ClassifierOptions,
    Detector,
    DetectorOptions,
    Positive,
    Share,
    read_question,
)


class Ranking(Struct, forbid_unknown_fields=True):
    top_k: Positive = 5


class Search(Struct, forbid_unknown_fields=True):
    threshold: Share | None = None
    classes: list[str | int] | None = None
    max_results: Positive | None = None


@plugin_interface_impl(name="image-classification", version=1, api="1.0", algorithm_type=3)
class ImageClassification(Plugin):
    """Names what a picture shows."""

    Options = ClassifierOptions
    stateless = True

    @classmethod
    def init(cls) -> Mapping[str, str]:
        return {"opencv": require("cv2", "vision").__version__}

    def load(self, context: Context) -> None:
        self._classifier = Classifier(context, options=context.options)

    def prepare(self, session: PluginSession, data: DataInfo) -> bytes:
        return self._classifier.input.prepared(data)

    def sync_process(self, request: Request) -> Response:
        frame, question = read_question(request, Ranking)
        best = self._classifier.classify(frame, request, question.top_k)
        return Response(request.encode(*(value for row in best for value in row)))


@plugin_interface_impl(name="object-detection", version=1, api="1.0")
class ObjectDetection(Plugin):
    """Finds the things in a picture, with a box for each."""

    Options = DetectorOptions
    stateless = True

    def load(self, context: Context) -> None:
        self._detector = Detector(context, options=context.options)

    def prepare(self, session: PluginSession, data: DataInfo) -> bytes:
        return self._detector.input.prepared(data)

    def sync_process(self, request: Request) -> Response:
        frame, question = read_question(request, Search)
        return Response(request.encode(self._detector.detect(frame, request, **asdict(question))))
