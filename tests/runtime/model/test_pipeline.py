from pathlib import Path

import numpy as np
import pytest

from inferd.sdk import Client, LoadFailed, PluginError, Service
from tests.support.opening import backends, opened
from tests.support.tflite import Graph, add_constant

LAYERS = [Path(__file__).with_name("layers")]
X = np.array([[1, -2, 3, -4]], "float32")


def chain(folder, *operators, rows=1, options=b""):
    graph = Graph()
    tensors = [graph.tensor(f"t{index}", [rows, 4]) for index in range(len(operators) + 1)]
    for name, source, result in zip(operators, tensors, tensors[1:], strict=False):
        graph.operator(name, [source], [result]).customOptions = list(options)
    return graph.save(folder / "chain.tflite", tensors[:1], tensors[-1:])


def test_each_custom_operator_is_a_part_and_the_rest_stays_together(tmp_path):
    model = opened(chain(tmp_path, "ABS", "NEG", "Twice", "Twice", "NEG"), LAYERS)
    assert backends(model) == ["litert", "litert", "layers", "layers", "litert"]
    assert [each.part for each in model.plan.operators] == [0, 0, 1, 2, 3]
    np.testing.assert_array_equal(model.run([X]), [4 * abs(X)])


def test_free_dimensions_pass_through_every_part(tmp_path):
    model = opened(chain(tmp_path, "ABS", "Twice", "NEG", rows=None), LAYERS)
    for rows in (3, 2000, 1):
        x = X.repeat(rows, axis=0)
        np.testing.assert_array_equal(model.run([x]), [-2 * abs(x)])


def test_a_layer_gets_constants_and_tensors_can_skip_parts(tmp_path):
    graph = Graph()
    x, a, total, difference, y = (graph.tensor(name, [1, 4]) for name in "xatdy")
    ten = graph.tensor("ten", [1], value=[10])
    graph.operator("ABS", [x], [a])
    graph.operator("SumAndDifference", [a, -1, ten], [total, difference])
    graph.operator("MUL", [total, x], [y], "Mul")
    model = opened(graph.save(tmp_path / "m.tflite", [x], [y, difference, a, x]), LAYERS)
    np.testing.assert_array_equal(model.run([X]), [(abs(X) + 10) * X, abs(X) - 10, abs(X), X])


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (b"shape", r"gave float32 of shape \(1, 2\) for 't1', not float32 of shape \(1, 4\)"),
        (b"dtype", "gave float64"),
        (b"bare", "must return a list of 1 arrays"),
        (b"list", "gave a list"),
    ],
)
def test_a_wrong_result_of_a_layer_goes_no_further(tmp_path, fault, message):
    model = opened(chain(tmp_path, "Faulty", "ABS", options=fault), LAYERS)
    with pytest.raises(PluginError, match=f"Faulty {message}"):
        model.run([X])


@pytest.mark.parametrize(
    ("operator", "message"),
    [
        ("Unknown", "no layers plugin is named after the custom operator 'Unknown'"),
        ("Old", "is for plugin API '0.9'"),
        ("Tagged", "needs the `device` 'tagging'"),
    ],
)
def test_an_operator_that_nothing_runs_is_refused_with_the_reason(tmp_path, operator, message):
    with pytest.raises(LoadFailed, match=message):
        opened(chain(tmp_path, "ABS", operator), LAYERS)


def test_a_device_supplies_the_allocator(tmp_path):
    path = chain(tmp_path, "ABS", rows=None)
    (result,) = opened(path, LAYERS, device="tagging").run([X.repeat(2000, axis=0)])
    assert type(result).__name__ == "TaggedArray"


def test_a_device_brings_its_own_layers(tmp_path):
    model = opened(chain(tmp_path, "Tagged", "ABS"), LAYERS, device="tagging")
    np.testing.assert_array_equal(model.run([X]), [2 * abs(X)])


def test_a_device_may_rewrite_the_model(tmp_path):
    add_constant(tmp_path / "other.tflite", 7)
    model = opened(chain(tmp_path, "ABS"), LAYERS, device="swapping")
    np.testing.assert_array_equal(model.run([X]), [X + 7])


@pytest.mark.parametrize(
    ("device", "message"),
    [("absent", "not present: no card is plugged in"), ("cup", "no device plugin 'cup'.*cpu")],
)
def test_a_missing_device_is_refused(tmp_path, device, message):
    with pytest.raises(LoadFailed, match=message):
        opened(chain(tmp_path, "ABS"), LAYERS, device=device)


def test_an_unknown_format_is_refused(tmp_path):
    with pytest.raises(LoadFailed, match=r"no framework reads files that end in '\.tflit'"):
        opened(chain(tmp_path, "ABS").rename(tmp_path / "m.tflit"))


def test_sessions_of_a_stateful_layer_do_not_share_state(tmp_path):
    engines = {"sum": {"model": chain(tmp_path, "ABS", "RunningSum")}}
    with (
        Service(config={"plugin_path": LAYERS, "engines": engines}) as service,
        Client(service.dir) as client,
        client.prepare("sum") as one,
        client.prepare("sum") as two,
    ):
        assert not one.info.stateless
        assert [each.infer(X)[0, 0] for each in (one, one, two, one, two)] == [1, 2, 1, 3, 2]
