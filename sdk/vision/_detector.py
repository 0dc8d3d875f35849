"""The step that finds things in a frame."""

from collections.abc import Sequence

from inferd.sdk.kinds import LoadFailed
from inferd.sdk.labels import scored
from inferd.sdk.plugin import Context, InvalidInput, Request
from inferd.sdk.scorer import Labels, choose_labels
from inferd.sdk.vision._finder import Finder, FinderOptions
from inferd.sdk.vision._frames import Frame
from inferd.sdk.vision._heads.choice import BOX_HEADS, BoxFamily
from inferd.sdk.vision._heads.subject import Subject
from inferd.sdk.vision._results import Detection


class DetectorOptions(FinderOptions, kw_only=True):
    """The options of the plugin `object-detection`."""

    labels: Labels = None
    head: BoxFamily | None = None
    classes: list[str | int] | None = None


class Detector:
    """Finds things in a frame, with the engine's `model` or the one of its `models` by `name`."""

    def __init__(
        self, context: Context, name: str | None = None, options: DetectorOptions | None = None
    ) -> None:
        options = options or DetectorOptions()
        subject = Subject(context, name, options, options.head, options.labels is not None)
        if options.head is None:
            subject.check_task("detect")
        self._finder = finder = Finder(subject, BOX_HEADS, options)
        self.input, count = finder.input, finder.head.classes
        self.family = finder.head.name
        """The `head` that the model was found to have."""
        embedded = scored(subject.metadata.labels, count)[:count]
        self.labels = choose_labels(context, options.labels, embedded, count)
        self._numbers: dict[str, list[int]] = {}
        for number, label in enumerate(self.labels):
            self._numbers.setdefault(label, []).append(number)
        try:
            self._classes = self._wanted(options.classes)
        except InvalidInput as error:
            raise LoadFailed(f"{error}; see the option `classes`") from None

    def detect(
        self,
        frame: Frame,
        request: Request | None = None,
        *,
        threshold: float | None = None,
        classes: Sequence[str | int] | None = None,
        max_results: int | None = None,
    ) -> list[Detection]:
        """The best first. The keywords replace the options of the same names."""
        wanted = self._classes if classes is None else self._wanted(classes)
        found = self._finder.find(frame, request, threshold, max_results, wanted)
        return [Detection(self._label(n), score, n, box) for score, n, box, _ in found]

    def _label(self, number: int) -> str:
        return self.labels[number] if 0 <= number < len(self.labels) else str(number)

    def _wanted(self, classes: Sequence[str | int] | None) -> list[int] | None:
        if classes is None:
            return None
        numbers = []
        for each in classes:
            if isinstance(each, str) and each in self._numbers:
                numbers += self._numbers[each]
            elif isinstance(each, int) and 0 <= each < (self._finder.head.classes or 2**31):
                numbers.append(each)
            else:
                raise InvalidInput(f"the model has no class {each!r}")
        return numbers
