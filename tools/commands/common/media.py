"""Audio and image files in `inferd run`: each goes through the SDK of its engine's plugin."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from inferd.ipc.messages import ChannelName
from inferd.runtime.config.reading import MANIFEST_SUFFIX
from inferd.runtime.loader.registry import Registry
from inferd.runtime.shared.log import printable
from inferd.sdk import Client, InferdError, InvalidInput, kws, vision
from inferd.sdk.kinds import Framework
from inferd.tools.commands.common.drawing import draw
from inferd.tools.commands.common.inputs import is_npy, plugin_for, read_npy, read_raw

PLUGINS = (kws.PLUGIN, vision.PLUGIN, vision.DETECTION_PLUGIN)

Result = dict[str, Any]


def plugin_of(model: Path, inputs: Sequence[str], options: Mapping[str, Any]) -> str | None:
    """The plugin that a model file needs for these inputs, if they are audio or images."""
    if model.suffix.lower() == MANIFEST_SUFFIX:
        return kws.PLUGIN
    plugin = next(filter(None, map(plugin_for, map(Path, inputs))), None)
    if plugin == vision.PLUGIN and ("head" in options or _gives_boxes(model)):
        return vision.DETECTION_PLUGIN
    return plugin


def _gives_boxes(model: Path) -> bool:
    """A classifier has a row of scores, and a detector a table."""
    with suppress(InferdError, OSError, ValueError):  # which the engine will report
        metadata = Registry().find(Framework, model.suffix.lower()[1:]).metadata(model)
        shapes = metadata.output_shapes
        tables = [shape for shape in shapes if len(shape) == 3 and 1 not in shape[1:]]
        return metadata.task == "detect" or bool(tables)
    return False


def run(
    client: Client,
    engine: str,
    plugin: str,
    inputs: Sequence[str],
    channel: ChannelName,
    top_k: int | None,
    drawing: Path | None = None,
) -> Iterator[Result]:
    """One result for each file, as soon as it is there."""
    if not inputs:
        raise InvalidInput(f"engine {engine!r} runs {plugin}, and needs at least one file")
    paths = list(map(Path, inputs))
    for path in paths:
        wanted = plugin_for(path)
        if wanted and (wanted == kws.PLUGIN) != (plugin == kws.PLUGIN):
            raise InvalidInput(f"{path} is for {wanted}, and engine {engine!r} runs {plugin}")
    if plugin == kws.PLUGIN:
        return _listen(client, engine, paths, channel)
    if plugin == vision.PLUGIN:
        return _look(client, engine, paths, channel, top_k or 5)
    return _search(client, engine, paths, channel, top_k, drawing)


def as_text(result: Result) -> str:
    if "range" not in result:
        lines = [f"{result['input']}:" + ("" if result["detections"] else " no keyword")]
        lines += ["{time:7.2f} s  {score:.3f}  {label}".format(**d) for d in result["detections"]]
        return "\n".join(map(printable, lines))
    lines = ["{}, with pixels from {:g} to {:g}:".format(result["input"], *result["range"])]
    for each in result.get("predictions") or result["detections"]:
        box = "  ({:.0f}, {:.0f}, {:.0f}, {:.0f})".format(*each["box"]) if "box" in each else ""
        lines.append("{score:8.3f}  {label}".format(**each) + box)
    if len(lines) == 1:
        lines[0] += " nothing found"
    return "\n".join(map(printable, lines))


def bare_samples(path: Path) -> NDArray[Any] | bytes | None:
    """Those of a file that states no rate, and so has the engine's. None for a sound file."""
    if is_npy(path):
        return read_npy(path)
    return read_raw(path) if path.suffix.lower() in (".pcm", ".raw") else None


def _listen(
    client: Client, engine: str, paths: list[Path], channel: ChannelName
) -> Iterator[Result]:
    heard: list[kws.Detection] = []
    with kws.KeywordSpotter(engine, heard.append, client=client, channel=channel) as spotter:
        for path in paths:
            if (samples := bare_samples(path)) is None:
                spotter.feed_file(path)
            else:
                spotter.feed(samples)
            spotter.finish()
            yield {"input": _name(path), "detections": [each._asdict() for each in heard]}
            heard.clear()


def _look(
    client: Client, engine: str, paths: list[Path], channel: ChannelName, top_k: int
) -> Iterator[Result]:
    with vision.ImageClassifier(engine, client=client, channel=channel) as classifier:
        for path in paths:
            best = classifier.classify(read_npy(path) if is_npy(path) else path, top_k)
            predictions = [each._asdict() for each in best]
            yield {"input": _name(path), "range": classifier.range, "predictions": predictions}


def _search(
    client: Client,
    engine: str,
    paths: list[Path],
    channel: ChannelName,
    limit: int | None,
    drawing: Path | None,
) -> Iterator[Result]:
    with vision.ObjectDetector(engine, client=client, channel=channel) as detector:
        for path in paths:
            image = read_npy(path) if is_npy(path) else path
            found = detector.detect(image, max_results=limit)
            if drawing:
                draw(vision.to_frame(image), found, drawing)
            detections = [each._asdict() for each in found]
            yield {"input": _name(path), "range": detector.range, "detections": detections}


def _name(path: Path) -> str:
    """A file's name need not be UTF-8, and JSON must be."""
    return bytes(path).decode(errors="backslashreplace")
