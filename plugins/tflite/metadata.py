"""A TFLite model's metadata. The slot numbers are those of tflite-support's metadata_schema.fbs.

The metadata is a FlatBuffer in one of the model's buffers. The files that it names are in a ZIP
archive at the end of the model.
"""

import math
import struct
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Final

from inferd.plugins.formats import export_notes
from inferd.plugins.formats.flat import Table
from inferd.plugins.tflite import reader
from inferd.sdk.kinds import Graph
from inferd.sdk.labels import MAX_LABELS_FILE, embedded_labels, literal
from inferd.sdk.metadata import Calibration, Metadata

POST_PROCESSING = "TFLite_Detection_PostProcess"

_SUBGRAPHS = 3  # of the model
_INPUTS, _OUTPUTS = 2, 3  # of a subgraph
_CONTENT, _PROCESS_UNITS, _FILES = 3, 4, 6  # of a tensor
_NAME, _TYPE = 0, 2  # of a file
_LABEL_FILES = (2, 3)  # the types TENSOR_AXIS_LABELS and TENSOR_VALUE_LABELS
_CALIBRATION_FILE = 4  # the type TENSOR_AXIS_SCORE_CALIBRATION
_NORMALISATION, _CALIBRATION = 1, 2  # members of the union ProcessUnitOptions
_IMAGE = 2  # a member of the union ContentProperties
_TRANSFORMS: Final = ("identity", "log", "logit")  # by ScoreTransformationType

_NOTES = ("metadata.json", "temp_meta.txt", "meta.txt")  # as Ultralytics has named them

# `zipfile` raises OSError for an offset before the file's start, and RuntimeError for odd flags.
_DAMAGE = struct.error, IndexError, zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError


def read(path: Path) -> Metadata:
    graph = reader.read(path)
    metadata = Metadata(output_shapes=[each.spec.shape or () for each in graph.outputs])
    try:
        _post_processing(graph, metadata)
        notes = literal(_packed(path, _NOTES))
        stored = graph.metadata.get("TFLITE_METADATA")
        if isinstance(notes, dict):  # its label file is these notes, and no list of labels
            export_notes.add(notes, metadata)
        elif stored is not None and bytes(stored[4:8]) == b"M001":
            for main in Table.root(stored).tables(_SUBGRAPHS)[:1]:
                for tensor in main.tables(_INPUTS)[:1]:
                    _image(tensor, metadata)
                files = [file for each in main.tables(_OUTPUTS) for file in each.tables(_FILES)]
                names = [f.text(_NAME) for f in files if f.number(_TYPE, "b") in _LABEL_FILES]
                metadata.labels = embedded_labels(_packed(path, names[:1]))
                calibrations = (_calibration(path, each) for each in main.tables(_OUTPUTS))
                metadata.calibration = next(filter(None, calibrations), None)
    except _DAMAGE as error:
        raise ValueError(str(error)) from None
    return metadata


def _packed(path: Path, names: Sequence[str]) -> str:
    """The first of these files that the model carries."""
    if not zipfile.is_zipfile(path):
        return ""
    with zipfile.ZipFile(path) as archive:
        for name in filter(archive.namelist().__contains__, names):
            if archive.getinfo(name).file_size > MAX_LABELS_FILE:
                raise ValueError(f"{name} is longer than the limit of {MAX_LABELS_FILE} bytes")
            with archive.open(name) as file:
                return file.read(MAX_LABELS_FILE).decode("utf-8-sig")
    return ""


def _image(tensor: Table, metadata: Metadata) -> None:
    for unit in tensor.tables(_PROCESS_UNITS):
        if options := _member(unit, _NORMALISATION):
            metadata.mean, metadata.std = (options.array(at, "<f4").tolist() for at in (0, 1))
            break
    image = _member(tensor.table(_CONTENT), _IMAGE)
    if size := image and image.table(1):
        metadata.size = size.number(0, "I"), size.number(1, "I")


def _calibration(path: Path, tensor: Table) -> Calibration | None:
    """Its file has a line for each class, with no numbers, or three, or four."""
    units = (_member(each, _CALIBRATION) for each in tensor.tables(_PROCESS_UNITS))
    files = tensor.tables(_FILES)
    names = [each.text(_NAME) for each in files if each.number(_TYPE, "b") == _CALIBRATION_FILE]
    if (options := next(filter(None, units), None)) is None or not names:
        return None
    lines = _packed(path, names[:1]).splitlines()
    sigmoids = [[*map(float, line.split(","))] if line.strip() else [] for line in lines]
    usable = (len(each) in (0, 3, 4) and all(map(math.isfinite, each)) for each in sigmoids)
    if not sigmoids or not all(usable):
        raise ValueError(f"{names[0]} is no table of sigmoids for its scores")
    (default,) = struct.unpack("<f", struct.pack("<I", options.number(1, "I")))
    return Calibration(_TRANSFORMS[options.number(0, "B")], default, sigmoids)


def _member(table: Table | None, kind: int) -> Table | None:
    """Of a union that is the table's first field."""
    return table.table(1) if table and table.number(0, "B") == kind else None


def _post_processing(graph: Graph, metadata: Metadata) -> None:
    """The operator's outputs have one order. Converters give the model's outputs several."""
    node = next((each for each in graph.nodes if each.operator == POST_PROCESSING), None)
    if node is None:
        return
    roles = {tensor: role for role, tensor in enumerate(node.outputs)}
    for later in graph.nodes[node.index :]:
        if later.operator in ("QUANTIZE", "DEQUANTIZE", "RESHAPE") and later.inputs[0] in roles:
            roles[later.outputs[0]] = roles[later.inputs[0]]
    found = {roles[tensor]: at for at, tensor in enumerate(graph.outputs) if tensor in roles}
    if sorted(found) == [0, 1, 2, 3]:
        metadata.task, metadata.head = "detect", "ssd"
        metadata.order = [found[role] for role in range(4)]
        metadata.classes = _integer(node.options, b"num_classes")
        if not _integer(node.options, b"use_regular_nms"):  # which counts rows, and not boxes
            metadata.rows_per_box = _integer(node.options, b"max_classes_per_detection") or 1


def _integer(data: bytes, key: bytes) -> int | None:
    """From a map in FlexBuffers, whose root is at the end and whose offsets point backwards."""

    def number(at: int, width: int) -> int:
        return int.from_bytes(data[at : at + width], "little")

    root, width = len(data) - 2 - data[-1], 1 << (data[-2] & 3)
    values = root - number(root, data[-1])
    keys = values - 3 * width - number(values - 3 * width, width)
    key_width, count = number(values - 2 * width, width), number(values - width, width)
    for index in range(min(count, len(data))):
        at = keys + index * key_width
        if data.startswith(key + b"\0", at - number(at, key_width)):
            return number(values + index * width, width)
    return None
