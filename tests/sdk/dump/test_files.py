"""The configuration that users write, and the files that they keep."""

import json
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from inferd.sdk import ConfigError, InvalidInput, dump
from inferd.sdk.dump._config import load
from inferd.sdk.dump._records import statistics
from tests.support.dumps import layer, tensor, write_dump


def field(number, value):
    """Protobuf's encoding, written without the library."""
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    return varint(number << 3 | 2) + varint(len(value)) + value


def varint(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def stored(notes, after=b""):
    """A file of version 1. Later releases must read exactly these bytes."""
    output = field(1, 3) + field(2, 2) + field(3, field(1, b"\1\2")) + field(4, field(1, b"a/y"))
    header = b"".join(
        [
            field(1, b"2.0"),
            field(2, 1_700_000_000_000_000),
            field(3, output + field(6, 2)),
            field(4, field(1, 1) + field(2, 2) + field(3, field(1, b"\1")) + field(5, 4)),
            field(6, b"a/y"),
            field(7, field(1, b"inferd") + field(2, notes)) if notes else b"",
            after,
        ]
    )
    return struct.pack("<Q", len(header)) + header + struct.pack("<f2b", 1.5, -3, 4)


NOTES = (
    b'{"version":1,"operator":"QUANTIZE","kernels":"litert-reference","part_of":"","reads":["x"],'
    b'"inputs":[{"name":"x"}],"outputs":[{"name":"a/y","scale":0.5,"zero_point":-1}]}'
)


def read(folder, data):
    (path := folder / "QUANTIZE.a_y.0.1.1700000000000000").write_bytes(data)
    return dump.read_layer(path)


def test_files_are_written_with_ascends_field_numbers(tmp_path):
    x, y = tensor("x", [1.5], "float32"), tensor("a/y", [[-3, 4]], "int8", 0.5, -1)
    (path,) = write_dump(tmp_path / "d", layer(y, x, operator="QUANTIZE")).iterdir()
    assert path.name == "QUANTIZE.a_y.0.1.1700000000000000"
    assert path.read_bytes() == stored(NOTES)


def test_version_1_opens_with_keys_and_fields_that_it_does_not_know(tmp_path):
    found = read(tmp_path, stored(NOTES.replace(b"{", b'{"new":1,'), field(9, b"more")))
    assert (found.name, found.operator, found.kernels) == ("a/y", "QUANTIZE", "litert-reference")
    assert (found.inputs["x"].tolist(), found.outputs["a/y"].tolist()) == ([1.5], [[-3, 4]])
    assert (found.specs["a/y"].scale, found.specs["a/y"].zero_point) == (0.5, -1)


def test_a_file_without_inferds_attribute_opens(tmp_path):
    found = read(tmp_path, stored(None))
    assert (found.operator, found.outputs["a/y"].tolist()) == ("QUANTIZE", [[-3, 4]])


def test_a_later_version_is_refused_by_number(tmp_path):
    with pytest.raises(InvalidInput, match="version 2, and this inferd reads up to 1"):
        read(tmp_path, stored(b'{"version":2}'))


def test_every_cut_is_refused(tmp_path):
    for length in range(len(stored(NOTES))):
        with pytest.raises(InvalidInput, match="not a usable dump file"):
            read(tmp_path, stored(NOTES)[:length])


@settings(max_examples=300)
@given(st.integers(0, len(stored(NOTES)) - 1), st.integers(0, 255))
def test_damage_gives_a_layer_or_a_clear_error(tmp_path, at, value):
    data = bytearray(stored(NOTES))
    data[at] = value
    try:
        found = read(tmp_path, data)
    except InvalidInput as error:
        assert "not a usable dump file" in str(error)
    else:
        assert sum(each.nbytes for each in (found.inputs | found.outputs).values()) <= 6


def test_statistics_span_slices_and_leave_out_what_is_not_finite():
    values = np.random.default_rng(0).normal(size=(700, 300)).T
    expected = values[1:].max(), values[1:].min(), values[1:].mean()
    values[0] = np.resize([np.nan, np.inf, np.inf, -np.inf, -np.inf, -np.inf, -np.inf], 700)
    found = statistics(values)
    assert (found.max, found.min, found.mean) == pytest.approx(expected)
    assert (found.nan, found.positive_inf, found.negative_inf) == (100, 200, 400)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_configuration_loads_as_editors_save_it(tmp_path, encoding):
    entries = [{"model_name": "a", "layer": ["é"]}, {"model_name": "b"}, {"layer": ["z"]}]
    table = {"dump_path": str(tmp_path), "dump_list": entries, "dump_op_switch": "off"}
    table |= {"dump_mode": "input", "dump_step": "0 | 5-7"}
    text = json.dumps({"dump": table}, indent=2, ensure_ascii=False).replace("\n", "\r\n")
    (path := tmp_path / "acl.json").write_bytes(text.encode(encoding))
    models = load(path).models
    assert {name: each.layers for name, each in models.items()} == {
        "a": ["z", "é"],
        "b": None,
        None: ["z"],
    }
    assert (models["a"].inputs, models["a"].outputs) == (True, False)
    assert models["b"].steps == [(0, 0), (5, 7)]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"dump_stats": ["Max"]}, "not supported.*'dump_stats'"),
        ({"dump_op_switch": "on"}, "not supported.*'dump_op_switch'"),
        ({"dump_list": [{"opname_range": []}]}, "not supported.*'opname_range'"),
        ({"dump_list": []}, "dump_list must be"),
        ({"dump_list": [{"model_name": ""}]}, "model_name must be"),
        ({"dump_list": [{"layer": []}]}, "`layer` must be"),
        ({"dump_list": [{"layer": "conv"}]}, "`layer` must be"),
        ({"dump_list": [{"layer": [f"{n:099}" for n in range(400)]}]}, "the limit is 32768"),
        ({"dump_mode": "both"}, "dump_mode is 'both'; the choices are output, input, all"),
        ({"dump_data": ["stats"]}, "dump_data is"),
        ({"dump_step": "5-2"}, "dump_step is '5-2'"),
        ({"dump_step": 3}, "dump_step is 3"),
        ({"dump_step": "|".join("1" * 101)}, "101 parts"),
        ({"dump_path": None}, "dump_path must name a folder"),
        ({"dump_path": "no/such\0folder"}, "is not a folder"),
        ({"dump_path": "x" * 513}, "the limit is 512"),
    ],
)
def test_a_bad_configuration_is_refused_by_name(tmp_path, keys, message):
    with pytest.raises(ConfigError, match=message):
        load({"dump": {"dump_path": tmp_path, **keys}})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"dump": {},}', "not JSON.*line 1 column 1[23]"),
        ('{"dump": {}, "dump": {}}', "'dump' is given twice"),
        ('{"profiler": {}}', "not supported.*'profiler'"),
        ("[]", "must be an object"),
        ("[" * 100_000, "not JSON"),
        (" " * 2**21, "larger than the limit"),
    ],
    ids=range(6),
)
def test_a_bad_file_is_refused_with_its_path(tmp_path, text, message):
    (path := tmp_path / "acl.json").write_text(text)
    with pytest.raises(ConfigError, match=f"acl.json.*{message}"):
        load(path)
