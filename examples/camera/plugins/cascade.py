from inferd.sdk.plugin import Context, Plugin, Request, Response, plugin_interface_impl
from inferd.sdk.vision.steps import Classifier, ClassifierOptions, Detector, read_frame


@plugin_interface_impl(name="cascade", version=1, api="1.0")
class Cascade(Plugin):
    """Finds up to three things in a frame, and has a second model name each more closely."""

    stateless = True

    def load(self, context: Context) -> None:
        self.detector = Detector(context, "detector")
        self.classifier = Classifier(context, "classifier", ClassifierOptions(antialias=False))

    def sync_process(self, request: Request) -> Response:
        frame, things = read_frame(request), []
        for found in self.detector.detect(frame, request, max_results=3):
            (best,) = self.classifier.classify(frame.crop(found.box), request, top_k=1)
            things.append({**found._asdict(), "kind": best.label, "kind_score": best.score})
        return Response(request.encode({"detections": things}))
