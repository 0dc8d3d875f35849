"""The step that gives each pixel of a frame a class."""

from inferd.sdk.kinds import LoadFailed
from inferd.sdk.plugin import Context, PluginError, Request
from inferd.sdk.scorer import Labels, choose_labels
from inferd.sdk.vision._frames import Frame
from inferd.sdk.vision._heads.grid import YOLO
from inferd.sdk.vision._heads.head import Unfit
from inferd.sdk.vision._heads.masks import MaskHead
from inferd.sdk.vision._heads.subject import Subject, Training
from inferd.sdk.vision._options import InputOptions
from inferd.sdk.vision._results import Segmentation


class SegmenterOptions(InputOptions, kw_only=True):
    """The options of the plugin `image-segmentation`."""

    labels: Labels = None
    output: str | None = None


class Segmenter:
    """Segments a frame, with the engine's `model` or the one of its `models` by `name`."""

    def __init__(
        self, context: Context, name: str | None = None, options: SegmenterOptions | None = None
    ) -> None:
        options = options or SegmenterOptions()
        self._subject = subject = Subject(context, name, options)
        subject.check_task("semantic")
        names = [each.name for each in subject.specs]
        if options.output not in names and (options.output or len(names) != 1):
            raise LoadFailed(f"set the option `output` to the one of {names} that holds the mask")
        self._at = at = names.index(options.output) if options.output else 0
        training = YOLO if subject.metadata.task else Training()  # only Ultralytics states it
        outputs, size = subject.trial(training)
        subject.forget_trials()
        try:
            self._head = MaskHead(spec := subject.specs[at], outputs[at], size)
        except Unfit as unfit:
            raise LoadFailed(f"{subject}, and {names[at]!r} is no mask: {unfit}") from None
        self.input, embedded = subject.input(training), subject.metadata.labels
        if self._head.classes in (2, None) and len(embedded) == 1:
            embedded = ["background", *embedded]
        self.labels = choose_labels(context, options.labels, embedded, self._head.classes)
        # Bytes could also be a matte, which says from 0 to 255 how much of a pixel is covered.
        self._could_be_matte = self._head.classes is None and spec.dtype in ("uint8", "int8")
        if self._could_be_matte and not self.labels:
            raise LoadFailed(
                f"{subject}, whose bytes could be classes or the levels of a matte; set the option "
                "`labels` if they are classes"
            )

    def segment(self, frame: Frame, request: Request | None = None) -> Segmentation:
        """What the model does not see of the frame, as outside its region, has the class 0."""
        output = self._subject.run(self.input, frame, request)[self._at]
        try:
            mask = self._head.decode(output)
        except Unfit as unfit:
            raise PluginError(f"the model does not answer with a mask: {unfit}") from None
        unnamed = [*map(str, range(len(self.labels), int(mask.max()) + 1))]
        if unnamed and self._could_be_matte:
            raise PluginError(
                f"the model gave {unnamed[-1]}, and has {len(self.labels)} labels, so its bytes "
                "may be the levels of a matte and not classes; see the option `labels`"
            )
        return Segmentation(self.input.mask_to_frame(mask, frame), [*self.labels, *unnamed])
