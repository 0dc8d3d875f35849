"""The files of a dump, in Ascend's format.

    header length, u64 little-endian | header, a protobuf DumpData | inputs | outputs

What that header has no field for is JSON in its attribute "inferd". A later release may add keys
to it, and raises `version` only if an earlier one would misread the file.
"""

import csv
import io
import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from inferd.ipc.errors import ConfigError, InvalidInput
from inferd.sdk.dump._records import LayerRecord, TensorRecord
from inferd.sdk.extras import require

VERSION = 1
MAX_HEADER = 2**24

#: Operator, name, task, stream and time. Some of Ascend's tasks add four numbers.
FILE_NAME = re.compile(r"([^.]*)\.([^.]*)\.([0-9]+)\.([0-9]+)\.([0-9]+)(?:\.[0-9]+){0,4}")

_LENGTH = struct.Struct("<Q")
_ATTRIBUTE = "inferd"
_ND, _STRING = 2, 13  # the format that says nothing about axes, and the type of strings

_TYPES = {
    "<f4": (1, "FLOAT"),
    "<f2": (2, "FLOAT16"),
    "|i1": (3, "INT8"),
    "|u1": (4, "UINT8"),
    "<i2": (5, "INT16"),
    "<u2": (6, "UINT16"),
    "<i4": (7, "INT32"),
    "<i8": (8, "INT64"),
    "<u4": (9, "UINT32"),
    "<u8": (10, "UINT64"),
    "|b1": (11, "BOOL"),
    "<f8": (12, "DOUBLE"),
    "<c8": (16, "COMPLEX64"),
    "<c16": (17, "COMPLEX128"),
}
_DTYPES = {number: dtype for dtype, (number, _) in _TYPES.items()}
_STRINGS = re.compile(r"(\|S|<U)[0-9]{1,8}")

# The fields that inferd uses: name, number and type. A star marks a repeated one.
_TENSOR = [("data_type", 1, "int32"), ("format", 2, "int32"), ("shape", 3, "Shape")]
_SCHEMA = {
    "Shape": [("dim", 1, "*uint64")],
    "OriginalOp": [("name", 1, "string"), ("output_index", 2, "uint32")],
    "OpAttr": [("name", 1, "string"), ("value", 2, "string")],
    "OpInput": [*_TENSOR, ("size", 5, "uint64")],
    "OpOutput": [*_TENSOR, ("original_op", 4, "OriginalOp"), ("size", 6, "uint64")],
    "DumpData": [
        ("version", 1, "string"),
        ("dump_time", 2, "uint64"),
        ("output", 3, "*OpOutput"),
        ("input", 4, "*OpInput"),
        ("op_name", 6, "string"),
        ("attr", 7, "*OpAttr"),
    ],
}

_STATISTICS = (
    *("Input/Output", "Index", "Data Size", "Data Type", "Format", "Shape"),
    *("Max Value", "Min Value", "Avg Value", "Count"),
    *("Nan Count", "Negative Inf Count", "Positive Inf Count"),
)


class _TensorNotes(Struct, omit_defaults=True):
    name: str
    scale: float | None = None
    zero_point: int = 0
    strings: str | None = None  # the numpy type, which has their width


class _Version(Struct):
    version: int


class _Notes(_Version):
    operator: str
    kernels: str
    part_of: str
    reads: list[str]
    inputs: list[_TensorNotes]
    outputs: list[_TensorNotes]


@cache
def header_type() -> Any:
    descriptor_pb2, descriptor_pool, message_factory = (
        require(f"google.protobuf.{name}", "dump", ConfigError)
        for name in ("descriptor_pb2", "descriptor_pool", "message_factory")
    )
    file = descriptor_pb2.FileDescriptorProto(name="dump.proto", syntax="proto3")
    for message, fields in _SCHEMA.items():
        described = file.message_type.add(name=message)
        for name, number, spelled in fields:
            field, kind = described.field.add(name=name, number=number), spelled.lstrip("*")
            field.label = field.LABEL_OPTIONAL if kind == spelled else field.LABEL_REPEATED
            if kind in _SCHEMA:
                field.type, field.type_name = field.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(file.SerializeToString())
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("DumpData"))


def safe_name(name: str, limit: int = 150) -> str:
    """Return at most `limit` bytes that can be part of a file's name."""
    plain = "".join(c if c.isprintable() and c not in "./\\ " else "_" for c in name[:limit])
    return plain.encode()[:limit].decode(errors="ignore") or "_"


def file_name(layer: LayerRecord, stream: int) -> str:
    names = f"{safe_name(layer.operator, 48)}.{safe_name(layer.name)}"
    return f"{names}.{layer.index}.{stream}.{layer.time}"


def header(layer: LayerRecord) -> bytes:
    """Return what comes before the tensors."""
    message = header_type()(version="2.0", dump_time=layer.time, op_name=layer.name)
    inputs = [_describe(message.input.add(), tensor) for tensor in layer.inputs]
    outputs = [_describe(message.output.add(), tensor) for tensor in layer.outputs]
    for index, output in enumerate(message.output):
        output.original_op.name = layer.part_of or layer.name
        output.original_op.output_index = index
    notes = _Notes(
        VERSION, layer.operator, layer.kernels, layer.part_of, layer.reads, inputs, outputs
    )
    message.attr.add(name=_ATTRIBUTE, value=msgspec.json.encode(notes).decode())
    data: bytes = message.SerializeToString()
    return _LENGTH.pack(len(data)) + data


def _describe(field: Any, tensor: TensorRecord) -> _TensorNotes:
    known = _TYPES.get(tensor.dtype)
    field.data_type, field.format, field.size = known[0] if known else _STRING, _ND, tensor.size
    field.shape.dim.extend(tensor.shape)
    scale = tensor.scale if tensor.scale and np.isfinite(tensor.scale) else None
    return _TensorNotes(tensor.name, scale, tensor.zero_point, None if known else tensor.dtype)


def statistics_table(layer: LayerRecord) -> bytes:
    """Return the CSV file of a layer in the mode "stats". It holds none of the model's text."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(_STATISTICS)
    for side, tensors in (("Input", layer.inputs), ("Output", layer.outputs)):
        for index, tensor in enumerate(tensors):
            assert tensor.statistics is not None
            kind = _TYPES.get(tensor.dtype, (_STRING, "STRING"))[1]
            form = [f"DT_{kind}", "ND", "x".join(map(str, tensor.shape)) or "-"]
            figures = list(msgspec.structs.astuple(tensor.statistics))
            figures.insert(3, int(np.prod(tensor.shape)))
            writer.writerow([side, index, tensor.size, *form, *figures])
    return text.getvalue().encode()


@dataclass(frozen=True, eq=False)
class StoredTensor:
    record: TensorRecord
    path: Path
    offset: int

    def array(self) -> NDArray[Any]:
        """Return a read-only view of the file."""
        record = self.record
        if not record.size:
            return np.zeros(record.shape, record.dtype)
        flat = np.memmap(self.path, np.uint8, "r", self.offset, record.size)
        return np.ndarray(record.shape, record.dtype, flat)


@dataclass(frozen=True, eq=False)
class StoredLayer:
    record: LayerRecord
    inputs: Sequence[StoredTensor]
    outputs: Sequence[StoredTensor]


def open_layer(path: Path) -> StoredLayer:
    """Read the header alone. A file of Ascend's own opens too, if numpy has its types."""
    message = header_type()()
    from google.protobuf.message import DecodeError

    try:
        with path.open("rb") as file:
            (length,) = _LENGTH.unpack(file.read(_LENGTH.size))
            size, offset = path.stat().st_size, _LENGTH.size + length
            if not 0 < length <= MAX_HEADER or offset > size:
                raise ValueError("it does not start with a header")
            message.ParseFromString(file.read(length))
        record, tensors = _layer(message, path.name), []
        for tensor in record.tensors:
            tensors.append(StoredTensor(tensor, path, offset))
            offset += tensor.size
        if offset > size:
            raise ValueError(f"it is cut short: it has {size} of {offset} bytes")
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, struct.error, DecodeError, msgspec.DecodeError) as error:
        raise InvalidInput(f"{path} is not a usable dump file: {error}") from None
    return StoredLayer(record, tensors[: len(record.inputs)], tensors[len(record.inputs) :])


def _layer(message: Any, name_of_file: str) -> LayerRecord:
    parts = FILE_NAME.fullmatch(name_of_file)
    operator, name, index = (parts[1], parts[2], int(parts[3])) if parts else ("", name_of_file, 0)
    name = message.op_name or name
    text = next((each.value for each in message.attr if each.name == _ATTRIBUTE), None)
    if text is None:
        inputs = [_TensorNotes(f"{name}:input{at}") for at in range(len(message.input))]
        outputs = [
            _TensorNotes(f"{name}:{at}" if at else name) for at in range(len(message.output))
        ]
        notes = _Notes(VERSION, operator, "", "", [], inputs, outputs)
    elif (version := msgspec.json.decode(text, type=_Version).version) > VERSION:
        raise ValueError(f"its format is version {version}, and this inferd reads up to {VERSION}")
    else:
        notes = msgspec.json.decode(text, type=_Notes)
    return LayerRecord(
        *(name, notes.operator, notes.kernels, notes.part_of, notes.reads),
        inputs=[_tensor(*each) for each in zip(message.input, notes.inputs, strict=True)],
        outputs=[_tensor(*each) for each in zip(message.output, notes.outputs, strict=True)],
        index=index,
        time=message.dump_time,
    )


def _tensor(field: Any, notes: _TensorNotes) -> TensorRecord:
    dtype = _DTYPES.get(field.data_type)
    if field.data_type == _STRING and _STRINGS.fullmatch(notes.strings or ""):
        dtype = notes.strings
    if dtype is None:
        raise ValueError(f"{notes.name!r} has the data type {field.data_type}, which numpy lacks")
    shape = tuple(field.shape.dim)
    record = TensorRecord(notes.name, dtype, shape, notes.scale, notes.zero_point)
    if len(shape) > 32 or max(shape, default=0) >= 2**48 or record.size != field.size:
        raise ValueError(f"{notes.name!r} has {field.size} bytes, which its shape does not fit")
    return record
