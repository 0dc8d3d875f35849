"""An ONNX model's `metadata_props`. The keys for images are those of ONNX's MetadataProps.md."""

from pathlib import Path

from inferd.plugins.formats import export_notes
from inferd.plugins.formats.files import contents
from inferd.plugins.formats.protobuf import values
from inferd.plugins.onnx.reader import GRAPH, GRAPH_OUTPUT, properties, shape
from inferd.sdk.labels import literal
from inferd.sdk.metadata import Metadata

# The mean and std that bring pixels into each range.
_RANGES = {
    "nominalrange_0_255": (0.0, 1.0),
    "normalized_0_1": (0.0, 255.0),
    "normalized_1_1": (127.5, 127.5),
    "nominalrange_16_235": (-16 * 255 / 219, 255 / 219),
}


def read(path: Path) -> Metadata:
    model = contents(path)
    try:
        shapes = [shape(each) or () for each in values(model, GRAPH, GRAPH_OUTPUT)]
        notes = properties(model)
    except LookupError:
        raise ValueError("a field is cut short, or of an unknown type") from None
    metadata = Metadata(output_shapes=shapes)
    export_notes.add({key: literal(text) for key, text in notes.items()}, metadata)
    image = {key.lower(): text.lower() for key, text in notes.items()}
    if scaling := _RANGES.get(image.get("image.nominalpixelrange", "")):
        metadata.mean, metadata.std = scaling[:1], scaling[1:]
    if image.get("image.bitmappixelformat") == "bgr8":
        metadata.channels = "bgr"
    return metadata
