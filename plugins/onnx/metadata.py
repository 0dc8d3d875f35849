"""An ONNX model's `metadata_props`. The keys for images are those of ONNX's MetadataProps.md."""

from pathlib import Path

from inferd.plugins import export_notes
from inferd.plugins.onnx.protobuf import fields, texts, varint
from inferd.plugins.onnx.reader import GRAPH, GRAPH_OUTPUT, mapped
from inferd.sdk.labels import literal
from inferd.sdk.metadata import Metadata

_PROPERTIES = 14  # of a model
_DIMENSIONS = (2, 1, 2, 1)  # from an output: its type, which is a tensor's, its shape, each axis

# The mean and std that bring pixels into each range.
_RANGES = {
    "nominalrange_0_255": (0.0, 1.0),
    "normalized_0_1": (0.0, 255.0),
    "normalized_1_1": (127.5, 127.5),
    "nominalrange_16_235": (-16 * 255 / 219, 255 / 219),
}


def read(path: Path) -> Metadata:
    model = memoryview(mapped(path))
    metadata = Metadata(output_shapes=[_shape(each) for each in _all(model, GRAPH, GRAPH_OUTPUT)])
    notes = dict(texts(each, (1, 2)) for each in _all(model, _PROPERTIES))
    export_notes.add({key: literal(text) for key, text in notes.items()}, metadata)
    image = {key.lower(): text.lower() for key, text in notes.items()}
    if scaling := _RANGES.get(image.get("image.nominalpixelrange", "")):
        metadata.mean, metadata.std = scaling[:1], scaling[1:]
    if image.get("image.bitmappixelformat") == "bgr8":
        metadata.channels = "bgr"
    return metadata


def _shape(output: memoryview) -> tuple[int | None, ...]:
    sizes = (_all(axis, 1) for axis in _all(output, *_DIMENSIONS))
    return tuple((varint(size[0], 0)[0] or None) if size else None for size in sizes)


def _all(message: memoryview, *way: int) -> list[memoryview]:
    """The values at the end of a way of field numbers."""
    found = [message]
    for field in way:
        found = [value for each in found for at, value, _ in fields(each) if at == field]
    return found
