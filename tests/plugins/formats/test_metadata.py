"""What the frameworks read beside the graph."""

import struct

import onnx
import pytest

from inferd.plugins.formats.protobuf import field
from inferd.plugins.onnx.plugin import Onnx
from inferd.plugins.tflite.framework import TfLite
from tests.support.detectors import ssd, with_metadata
from tests.support.onnx import build

NEGATE = "g (float[N, 1, 1, 4] x) => (float[N, 1, ?, 4] y) { y = Neg(x) }"


def test_each_form_of_a_free_dimension_is_none(tmp_path):
    model = build(NEGATE)
    model.graph.output[0].type.tensor_type.shape.dim[1].dim_value = -1
    onnx.save(model, path := tmp_path / "m.onnx")
    assert Onnx().metadata(path).output_shapes == [(None, None, None, 4)]


@pytest.mark.parametrize("entry", [b"\x0f", b"\x0a"])
def test_a_damaged_property_is_a_value_error(tmp_path, entry):
    (path := tmp_path / "m.onnx").write_bytes(build(NEGATE).SerializeToString() + field(14, entry))
    with pytest.raises(ValueError, match="cut short, or of an unknown type"):
        Onnx().metadata(path)


def test_an_archive_that_points_before_the_file_is_a_value_error(tmp_path):
    path = with_metadata(ssd(tmp_path / "m.tflite", range(4)), "cat\ndog")
    data = bytearray(path.read_bytes())
    struct.pack_into("<I", data, len(data) - 6, 2**20)  # where the archive's directory starts
    path.write_bytes(data)
    with pytest.raises(ValueError, match="Invalid argument"):
        TfLite().metadata(path)
