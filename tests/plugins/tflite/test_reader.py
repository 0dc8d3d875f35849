import random
from contextlib import suppress

import numpy as np
import pytest

from inferd.plugins.tflite import names, reader
from inferd.sdk import LoadFailed, TensorSpec
from tests.support.tflite import Graph, schema


@pytest.fixture
def model(tmp_path):
    graph = Graph()
    x = graph.tensor("x", [None, 2], "int8", scale=0.5, zero_point=-3)
    w = graph.tensor("w", [2, 2], "int8", [[1, 2], [3, 4]], scale=[0.25, 0.125])
    a, y = graph.tensor("a", [None, 2], "int8"), graph.tensor("", [2])
    graph.operator("FULLY_CONNECTED", [x, w, -1], [a], "FullyConnected")
    graph.operator("Mine", [a], [y]).customOptions = list(b"abc")
    graph.operator("GELU", [y], [graph.tensor("z", [2])])
    return graph.save(tmp_path / "m.tflite", [x], [y]).read_bytes()


def test_it_reads_operators_tensors_and_constants(model):
    graph = reader.parse(model)
    dense, custom, gelu = graph.nodes
    assert graph.inputs[0].spec == TensorSpec("x", "int8", (None, 2), 0.5, -3)
    assert (dense.operator, dense.layout, dense.inputs[2]) == ("FULLY_CONNECTED", "nc", None)
    assert dense.inputs[1].scales == [0.25, 0.125]
    np.testing.assert_array_equal(dense.inputs[1].value, [[1, 2], [3, 4]])
    assert (custom.name, custom.custom, custom.options) == ("Mine_1", True, b"abc")
    assert custom.inputs[0] is dense.outputs[0]
    assert gelu.operator == "GELU"


def test_operator_names_are_those_of_the_schema():
    theirs = {v: k for k, v in vars(schema.BuiltinOperator).items() if k.isupper()}
    shared = theirs.keys() & names.OPERATORS.keys()
    assert len(shared) > 200
    assert {n: names.OPERATORS[n] for n in shared} == {n: theirs[n] for n in shared}


@pytest.mark.parametrize("contents", [b"", b"version https://git-lfs", b"<!DOCTYPE html>"])
def test_another_kind_of_file_is_refused_by_its_first_bytes(contents):
    with pytest.raises(LoadFailed, match=f"not a TFLite model: it starts with {contents!r}"):
        reader.parse(contents)


def test_a_model_that_is_cut_short_is_refused(model):
    for length in range(8, len(model) - 4, 7):
        with pytest.raises(LoadFailed, match="damaged or cut short"):
            reader.parse(model[:length])


def test_damage_raises_no_other_error(model):
    choose, survived = random.Random(0), 0
    for _ in range(1000):
        damaged = bytearray(model)
        damaged[choose.randrange(8, len(model))] = choose.randrange(256)
        with suppress(LoadFailed):
            reader.parse(bytes(damaged))
            survived += 1
    assert 0 < survived < 1000
