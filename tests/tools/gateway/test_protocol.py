import json
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from inferd.sdk import InvalidInput, PluginError, TensorSpec, decode, encode
from inferd.tools.gateway.protocol import MAX_JSON, Inference
from inferd.tools.gateway.tensors import MAX_VALUES, datatype
from tests.support import onnx
from tests.support.opening import opened

OUTPUTS = [TensorSpec("a", "int16", None), TensorSpec("b", "bytes", None)]
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3)


def parse(dtype="int8", binary=None, request=None, **fields):
    x = {"name": "x", "datatype": datatype(dtype), "shape": [2], **fields}
    if binary is not None:
        x.setdefault("parameters", {"binary_data_size": len(binary)})
    header = json.dumps({"inputs": [x], **(request or {})}).encode()
    length = None if binary is None else str(len(header))
    body = bytearray(header + (binary or b""))
    return Inference(body, length, [TensorSpec("x", dtype, None)], OUTPUTS)


def elements(*values):
    return b"".join(struct.pack("<I", len(value)) + value for value in values)


@pytest.mark.parametrize(
    ("shape", "data"),
    [([2, 3], [[1, 2, 3], [4, 5, 6]]), ([2, 3], [1, 2, 3, 4, 5, 6]), ([], [7]), ([0, 3], [])],
)
def test_data_is_flat_or_nested(shape, data):
    (array,) = parse(shape=shape, data=data).arrays
    np.testing.assert_array_equal(array, np.array(data, "int8").reshape(shape), strict=True)


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"data": [1, 128]}, r"input 'x'.*<= 127.*\[1\]"),
        ({"data": [1, 1.5]}, "Expected `int`, got `float`"),
        ({"data": [1, True]}, "Expected `int`, got `bool`"),
        ({"data": [1, None], "dtype": "float32"}, "Expected `float`, got `null`"),
        ({"data": [np.nan, "1.5"], "dtype": "float32"}, "Expected `float`, got `str`"),
        ({"data": [1, np.nan]}, "Expected `int`"),
        ({"data": {"a": 1, "b": 2}}, "must be a list"),
        ({"data": [[1], []], "shape": [2, 1]}, "input 'x'"),
        ({"data": [1, -1], "dtype": "uint64"}, ">= 0"),
        ({"data": [1, 2**64], "dtype": "uint64"}, "out of range"),
        ({"data": [1, 1e39], "dtype": "float32"}, "out of range for FP32"),
        ({"data": [1, 10**400], "dtype": "float64"}, "out of range"),
        ({"data": [1]}, "takes 2 values, not 1"),
        ({"data": [[1, 2], [3, 4], [5, 6]], "shape": [2, 3]}, "neither flat nor nested"),
        ({"data": [1], "shape": [2**62, 2**62]}, "values, not 1"),
        ({"data": [], "shape": [0, 2**62, 2**62]}, "input 'x'"),
        ({"data": [1], "shape": [-1]}, ">= 0"),
        ({"data": [1, 2], "datatype": "INT32"}, "must be INT8, not INT32"),
        ({"data": [1, 2], "name": "z"}, r"no input 'z'; the inputs are \['x'\]"),
        ({}, "either data or a binary_data_size"),
        ({"data": [1, 2], "binary": b"12"}, "either data or a binary_data_size"),
        ({"binary": b"123"}, "takes 2 bytes, not 3"),
        ({"binary": b"1", "parameters": {"binary_data_size": 2}}, "1 bytes are left"),
        ({"binary": b"123", "parameters": {"binary_data_size": 2}}, "belong to no input"),
        ({"binary": elements(b"a", b"bc")[:-1], "dtype": "str"}, "not 2 elements"),
        ({"binary": elements(b"a", b"\xff"), "dtype": "str"}, "utf-8"),
        ({"binary": elements(b"a", b"b\0"), "dtype": "bytes"}, "ends in a zero byte"),
        ({"data": ["a" * 9999] + [""] * 9999, "shape": [10000], "dtype": "str"}, "padded"),
        ({"parameters": {"shared_memory_region": "r"}}, "'shared_memory_region'"),
        ({"request": {"inputs": []}}, r"lacks the inputs \['x'\]"),
        ({"data": [1, 2], "request": {"outputs": [{"name": "c"}]}}, "no output 'c'"),
        ({"data": [1, 2], "request": {"outputs": [{"name": "a"}] * 2}}, "named twice"),
    ],
)
def test_what_does_not_fit_is_refused_with_its_cause(fields, text):
    with pytest.raises(InvalidInput, match=text):
        parse(**fields)


@pytest.mark.parametrize(
    ("body", "length", "text"),
    [
        (b"{}", "3", "outside the body"),
        (b"{}", "-1", "outside the body"),
        (b"{}", "two", "Inference-Header-Content-Length"),
        (b"", None, "not an inference request"),
        (b'{"a":' + b"[" * 100_000, None, "recursion"),
        (b"," * (MAX_VALUES + 1), None, "not an inference request"),
        (b'{"inputs":[],"id":"%b"}' % (b"x" * MAX_JSON), None, "besides the inputs' data"),
        (b'{"inputs":[],"outputs":[%b{}]}' % (b"{}," * 2**18), None, "too many objects"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_malformed_body_is_refused(body, length, text):
    with pytest.raises(InvalidInput, match=text):
        Inference(bytearray(body), length, [], OUTPUTS)


def test_words_for_floats_are_told_from_text_that_holds_them():
    text = ['NaN, \\" -Infinity', "\\", "NaN"]
    floats = {"name": "x", "datatype": "FP32", "shape": [3], "data": [np.nan, -np.inf, "Infinity"]}
    strings = {"name": "s", "datatype": "BYTES", "shape": [3], "data": text}
    body = bytearray(json.dumps({"inputs": [strings, floats]}, indent=1), "utf-8-sig")
    specs = [TensorSpec("x", "float32", None), TensorSpec("s", "str", None)]
    x, s = Inference(body, None, specs, OUTPUTS).arrays
    np.testing.assert_array_equal(x, [np.nan, -np.inf, np.inf])
    assert s.tolist() == text


def test_outputs_come_in_the_order_and_form_asked_for():
    outputs = [{"name": "b", "parameters": {"binary_data": False}}, {"name": "a"}]
    request = {"outputs": outputs, "parameters": {"binary_data_output": True}}
    inference = parse(data=[1, 2], request=request)
    header, *binary = inference.respond("m", 1, [np.array([1, 2], ">i2"), np.array([b"hi"])])
    assert json.loads(header)["outputs"] == [
        {"name": "b", "datatype": "BYTES", "shape": [1], "data": ["hi"]},
        {"name": "a", "datatype": "INT16", "shape": [2], "parameters": {"binary_data_size": 4}},
    ]
    assert binary == [b"\1\0\2\0"]
    with pytest.raises(InvalidInput, match=r"output 'b'.*ask for it as binary"):
        inference.respond("m", 1, [1, b"\xff"])
    with pytest.raises(PluginError, match="names 2 outputs and gave 1"):
        inference.respond("m", 1, [1])


def test_a_sequence_of_arrays_is_one_element_of_json():
    (text,) = parse(data=[1, 2]).respond("m", 1, [1, [np.int8([1, 2]), np.float32([np.nan])]])
    assert json.loads(text)["outputs"][1]["data"] == ["[[1,2],[null]]"]


@settings(max_examples=150)
@given(
    st.sampled_from(["bool", "uint8", "int64", "float16", "str", "bytes"]),
    st.lists(st.integers(0, 2), max_size=3),
    st.lists(SCALARS | st.lists(SCALARS | st.lists(SCALARS, max_size=2), max_size=2), max_size=4),
)
def test_any_data_gives_an_array_of_its_shape_or_a_refusal(dtype, shape, data):
    try:
        (array,) = parse(dtype, shape=shape, data=data).arrays
    except InvalidInput as error:
        assert str(error).startswith("input 'x': ")
    else:
        assert (list(array.shape), datatype(array.dtype)) == (shape, datatype(dtype))


def test_a_body_with_no_json_is_the_one_input():
    x, body = TensorSpec("x", "int16", (None, 2)), bytearray(struct.pack("<4h", 1, 2, 3, 4))
    inference = Inference(body, "0", [x], OUTPUTS[:1])
    assert inference.arrays[0].tolist() == [[1, 2], [3, 4]]
    assert inference.respond("m", 1, inference.arrays)[1:] == [body]
    with pytest.raises(InvalidInput, match=r"shape \[1, 2\] takes 4 bytes, not 7"):
        Inference(body[:-1], "0", [x], OUTPUTS)
    for inputs in ([x, x], [TensorSpec("x", "int16", (None, None))], OUTPUTS[1:]):
        with pytest.raises(InvalidInput, match="at most one free dimension"):
            Inference(body, "0", inputs, OUTPUTS)


def test_a_model_gets_its_strings_with_no_padding(tmp_path):
    graph = "g (string[N, 1] x) => (string[N, 1] a) { a = Identity(x) }"
    words = ["a" * 20_000] + ["é"] * 999
    x = {"name": "x", "datatype": "BYTES", "shape": [1000, 1], "data": words}
    model = opened(onnx.save(tmp_path / "words.onnx", graph))
    body = bytearray(json.dumps({"inputs": [x]}).encode())
    request = encode(*Inference(body, None, model.inputs, model.outputs, by_name=True).arrays)
    assert len(request) < 30_000
    assert model.run(decode(request))[0].tolist() == [[each] for each in words]
