"""Audio and image files in `inferd run`: each goes through the SDK of its engine's plugin."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

from inferd.runtime.log import printable
from inferd.sdk import Client, InvalidInput, kws, vision
from inferd.tools.inputs import is_npy, plugin_for, read_npy, read_raw

PLUGINS = (kws.PLUGIN, vision.PLUGIN)

Channel = Literal["zmq", "lane"]
Result = dict[str, Any]


def run(
    client: Client, engine: str, plugin: str, inputs: Sequence[str], channel: Channel, top_k: int
) -> Iterator[Result]:
    """One result for each file, as soon as it is there."""
    if not inputs:
        raise InvalidInput(f"engine {engine!r} runs {plugin}, and needs at least one file")
    paths = list(map(Path, inputs))
    for path in paths:
        if (wanted := plugin_for(path)) not in (None, plugin):
            raise InvalidInput(f"{path} is for {wanted}, and engine {engine!r} runs {plugin}")
    if plugin == kws.PLUGIN:
        return _listen(client, engine, paths, channel)
    return _look(client, engine, paths, channel, top_k)


def as_text(result: Result) -> str:
    if "detections" in result:
        lines = [f"{result['input']}:" + ("" if result["detections"] else " no keyword")]
        lines += ["{time:7.2f} s  {score:.3f}  {label}".format(**d) for d in result["detections"]]
    else:
        lines = ["{}, with pixels from {:g} to {:g}:".format(result["input"], *result["range"])]
        lines += ["{score:8.3f}  {label}".format(**each) for each in result["predictions"]]
    return "\n".join(map(printable, lines))


def _listen(client: Client, engine: str, paths: list[Path], channel: Channel) -> Iterator[Result]:
    heard: list[kws.Detection] = []
    with kws.KeywordSpotter(engine, heard.append, client=client, channel=channel) as spotter:
        for path in paths:
            if is_npy(path):
                spotter.feed(read_npy(path))
            elif path.suffix.lower() in (".pcm", ".raw"):
                spotter.feed(read_raw(path))
            else:
                spotter.feed_file(path)
            spotter.finish()
            yield {"input": _name(path), "detections": [each._asdict() for each in heard]}
            heard.clear()


def _look(
    client: Client, engine: str, paths: list[Path], channel: Channel, top_k: int
) -> Iterator[Result]:
    with vision.ImageClassifier(engine, client=client, channel=channel) as classifier:
        for path in paths:
            best = classifier.classify(read_npy(path) if is_npy(path) else path, top_k)
            predictions = [each._asdict() for each in best]
            yield {"input": _name(path), "range": classifier.range, "predictions": predictions}


def _name(path: Path) -> str:
    """A file's name need not be UTF-8, and JSON must be."""
    return bytes(path).decode(errors="backslashreplace")
