"""Inference requests and responses: the Open Inference Protocol, with Triton's binary tensors.

A body is a JSON object. The bytes of the tensors that have a `binary_data_size` follow it in order.
msgspec leaves each tensor's `data` as text, which is read once its type and shape are known.
"""

import codecs
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta, Raw, Struct

from inferd.sdk import InvalidInput, PluginError, TensorSpec
from inferd.tools.gateway import lists, tensors

JSON_LENGTH = "Inference-Header-Content-Length"
MAX_JSON = 4 * 2**20  # bytes of the inputs' strings, and bytes besides the inputs' data

_NULL = Raw(b"null")

Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Scalar = bool | int | float | str | None


class Parameters(Struct):
    """Those of a request and those of a tensor. Any others are ignored."""

    binary_data_size: Count | None = None
    binary_data: bool | None = None
    binary_data_output: bool = False
    timeout: Count = 0  # in microseconds

    # Ignoring one of these would give an answer to another question than the one asked.
    sequence_id: Scalar = None
    classification: Scalar = None
    shared_memory_region: Scalar = None

    def __post_init__(self) -> None:
        for name in ("sequence_id", "classification", "shared_memory_region"):
            if getattr(self, name):
                raise ValueError(f"the gateway does not support the parameter {name!r}")


class Input(Struct):
    name: str
    shape: Annotated[tuple[Count, ...], Meta(max_length=32)]
    datatype: str
    parameters: Parameters | None = None
    data: Raw = _NULL


class Output(Struct):
    name: str
    parameters: Parameters | None = None


class Header(Struct):
    inputs: list[Input]
    outputs: list[Output] | None = None
    id: str | None = None
    parameters: Parameters | None = None


class _Data(Struct):
    data: Raw = _NULL


class _Outline(Struct):
    """Only where a request's data lies. Decoding this copies nothing."""

    inputs: list[_Data]


_read_header = msgspec.json.Decoder(Header).decode
_read_outline = msgspec.json.Decoder(_Outline).decode
_encode = msgspec.json.Encoder().encode


class Inference:
    """One request, checked against an engine's tensors, and the form that its response takes.

    With `by_name`, the engine decides which inputs may be left out, and which others it takes.
    """

    def __init__(
        self,
        body: bytearray,
        json_length: str | None,
        inputs: Sequence[TensorSpec],
        outputs: Sequence[TensorSpec],
        by_name: bool = False,
    ) -> None:
        header, binary = _raw(body, inputs) if json_length == "0" else _split(body, json_length)
        parameters = header.parameters or Parameters()
        self.timeout = parameters.timeout / 1e6 or None
        self.arrays = _arrays(header.inputs, binary, inputs, by_name)
        self._id = header.id
        self._outputs = [spec.name for spec in outputs]
        wanted = header.outputs or [Output(name) for name in self._outputs]
        _check_names("output", [each.name for each in wanted], self._outputs)
        self._binary: dict[str, bool] = {}
        for each in wanted:
            own = each.parameters.binary_data if each.parameters else None
            self._binary[each.name] = parameters.binary_data_output if own is None else own

    def respond(self, model: str, version: int, values: Sequence[Any]) -> list[bytes | memoryview]:
        """The JSON object, and then each binary tensor."""
        if len(values) != len(self._outputs):
            raise PluginError(
                f"engine {model!r} names {len(self._outputs)} outputs and gave {len(values)}"
            )
        by_name = dict(zip(self._outputs, values, strict=True))
        text, parts = bytearray(), list[bytes | memoryview]()
        for name, binary in self._binary.items():
            if by_name[name] is None:  # an optional output
                continue
            with _about(f"output {name!r}"):
                array = tensors.as_tensor(by_name[name])
                kind = tensors.datatype(array.dtype)
                output: dict[str, Any] = {"name": name, "datatype": kind, "shape": array.shape}
                if binary:
                    parts.append(tensors.to_binary(array))
                    output["parameters"] = {"binary_data_size": len(parts[-1])}
                text += b"," * bool(text) + _encode(output)
                if not binary:
                    text[-1:] = b',"data":['
                    for piece in tensors.to_json(array):
                        text += piece
                    text += b"]}"
        header = {"model_name": model, "model_version": str(version)}
        if self._id is not None:
            header["id"] = self._id
        text[:0] = _encode(header)[:-1] + b',"outputs":['
        text += b"]}"
        return [text, *parts]  # type: ignore[list-item]


def _split(body: bytearray, json_length: str | None) -> tuple[Header, memoryview]:
    with _about(JSON_LENGTH):
        end = len(body) if json_length is None else int(json_length)
        if not 0 <= end <= len(body):
            raise InvalidInput(f"{end} is outside the body of {len(body)} bytes")
    start = len(codecs.BOM_UTF8) if body.startswith(codecs.BOM_UTF8) else 0
    text, binary = memoryview(body)[start:end], memoryview(body)[end:]
    most = tensors.MAX_OBJECTS
    if end > most and lists.occurrences(text, b"{") + lists.occurrences(text, b'"') // 4 > most:
        raise InvalidInput("the JSON has too many objects and strings; send binary data")
    with _about("the body is not an inference request"):
        try:
            return _header(text), binary
        except msgspec.DecodeError:
            if b"NaN" not in body and b"Infinity" not in body:
                raise
        return _header(lists.with_words_quoted(text)), binary


def _header(text: bytes | memoryview) -> Header:
    if len(text) > MAX_JSON:
        data = sum(len(each.data) for each in _read_outline(text).inputs)
        if len(text) - data > MAX_JSON:
            raise InvalidInput(f"besides the inputs' data, JSON holds at most {MAX_JSON} bytes")
    return _read_header(text)


def _raw(body: bytearray, specs: Sequence[TensorSpec]) -> tuple[Header, memoryview]:
    """A body with no JSON is the one input, and its length gives the one free dimension."""
    spec, dtype = specs[0], np.dtype(specs[0].dtype)
    if len(specs) > 1 or spec.shape is None or spec.shape.count(None) > 1 or dtype.kind in "SUO":
        raise InvalidInput(
            f"with {JSON_LENGTH}: 0, a model needs one input, of numbers, "
            "with at most one free dimension"
        )
    step = math.prod(filter(None, spec.shape)) * dtype.itemsize
    shape = tuple(len(body) // step if size is None else size for size in spec.shape)
    given = Input(spec.name, shape, tensors.datatype(dtype), Parameters(binary_data_size=len(body)))
    return Header([given], parameters=Parameters(binary_data_output=True)), memoryview(body)


def _arrays(
    given: Sequence[Input], binary: memoryview, specs: Sequence[TensorSpec], by_name: bool
) -> list[Any]:
    """In the engine's order. Whether their shapes fit is for the engine to say."""
    dtypes = {spec.name: np.dtype(spec.dtype) for spec in specs}
    names = [each.name for each in given]
    _check_names("input", names, names if by_name else list(dtypes))
    if sum(len(each.data) for each in given if each.datatype == "BYTES") > MAX_JSON:
        raise InvalidInput(f"JSON holds at most {MAX_JSON} bytes of strings; send binary data")
    arrays = {}
    for each in given:
        dtype = dtypes[each.name] if each.name in dtypes else tensors.dtype_for(each.datatype)
        size = each.parameters.binary_data_size if each.parameters else None
        with _about(f"input {each.name!r}"):
            if each.datatype != tensors.datatype(dtype):
                raise InvalidInput(f"it must be {tensors.datatype(dtype)}, not {each.datatype}")
            if (size is None) == (each.data == _NULL):
                raise InvalidInput("it needs either data or a binary_data_size")
            if size is None:
                arrays[each.name] = tensors.from_json(memoryview(each.data), each.shape, dtype)
            elif size > len(binary):
                raise InvalidInput(f"its binary_data_size is {size}; {len(binary)} bytes are left")
            else:
                arrays[each.name] = tensors.from_binary(binary[:size], each.shape, dtype)
                binary = binary[size:]
            # A model takes a list of strings, but a list cannot hold an empty shape.
            if dtype.kind in "SUO" and not (by_name and each.shape and arrays[each.name].size):
                arrays[each.name] = tensors.padded(arrays[each.name], dtype)
    if not by_name and (missing := [name for name in dtypes if name not in arrays]):
        raise InvalidInput(f"the request lacks the inputs {missing}")
    if binary:
        raise InvalidInput(f"{len(binary)} bytes of the body belong to no input")
    return [arrays[name] for name in dtypes] if arrays.keys() == dtypes.keys() else [arrays]


def _check_names(kind: str, given: Sequence[str], known: Sequence[str]) -> None:
    allowed, seen = set(known), set()
    for name in given:
        if name not in allowed:
            raise InvalidInput(f"there is no {kind} {name!r}; the {kind}s are {known}")
        if name in seen:
            raise InvalidInput(f"{kind} {name!r} is named twice")
        seen.add(name)


@contextmanager
def _about(subject: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise InvalidInput(f"{subject}: {error}") from None
