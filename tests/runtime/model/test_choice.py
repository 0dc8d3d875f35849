import pytest

from inferd.sdk import LoadFailed
from tests.support.opening import backends, opened
from tests.support.tflite import Graph

FAST, SLOW = "litert", "litert-reference"


@pytest.fixture
def model(tmp_path):
    """ABS of an image, then a reshape, then ABS of the rows."""
    graph = Graph()
    x, a = graph.tensor("x", [1, 2, 2, 1]), graph.tensor("a", [1, 2, 2, 1])
    b, y = graph.tensor("b", [1, 4]), graph.tensor("y", [1, 4])
    graph.operator("ABS", [x], [a])
    graph.operator("RESHAPE", [a, graph.tensor("shape", [2], "int32", [1, 4])], [b])
    graph.operator("ABS", [b], [y])
    return graph.save(tmp_path / "model.tflite", [x], [y])


def with_backend(model, body, top=""):
    model.with_name("third.py").write_text(f"""
from inferd.plugins.tflite.litert import LiteRt
from inferd.sdk.kinds import Backend, register_backend
{top}
@register_backend(name="third", api="1.0")
class Third(Backend):
    frameworks = ("tflite",)
    load = LiteRt.load
    {body}
""")
    return opened(model, [model.parent])


def test_the_highest_score_takes_a_model_whole(model):
    result = opened(model)
    assert result.backend == FAST
    assert [(each.part, each.scores) for each in result.plan.operators] == [
        (0, {FAST: 100, SLOW: 10})
    ] * 3


@pytest.mark.parametrize(
    ("heuristics", "expected"),
    [
        ({"litert-reference::abs": 200}, [SLOW, FAST, SLOW]),
        ({"litert::ABS": 0}, [SLOW, FAST, SLOW]),
        ({"litert-reference::abs::nhwc": 200}, [SLOW, FAST, FAST]),
        ({"litert-reference::*": 200}, [SLOW, SLOW, SLOW]),
        ({"litert-reference::*::nc": 200}, [FAST, FAST, SLOW]),
        ({"litert-reference::*": 200, "litert-reference::reshape": 1}, [SLOW, FAST, SLOW]),
        ({"litert::abs::nc": 100, "litert::abs": 0}, [SLOW, FAST, FAST]),
        ({"litert-reference::abs": 100}, [FAST, FAST, FAST]),
    ],
)
def test_the_most_specific_heuristic_sets_a_score(model, heuristics, expected):
    keys = {f"heuristic::{key}": score for key, score in heuristics.items()}
    assert backends(opened(model, **keys)) == expected


def test_the_plan_names_the_keys_that_counted_and_those_that_did_not(model):
    plan = opened(model, **{"heuristic::litert::abs": 5, "heuristic::litert::asb": 5}).plan
    assert plan.operators[0].overrides == {FAST: "heuristic::litert::abs"}
    assert plan.notes == ["heuristic::litert::asb changes no score of this model"]


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("heuristic::litret::abs", "names no backend.*litert"),
        ("heuristic::litert", "is not like heuristic::backend::operator"),
        ("heuristic::litert::", "is not like heuristic::backend::operator"),
        ("litert::abs::nc", "is not like heuristic::backend::operator"),
    ],
)
def test_a_malformed_heuristic_is_refused(model, key, message):
    with pytest.raises(LoadFailed, match=message):
        opened(model, heuristics={key: 1})


def test_a_backend_scores_by_operator_and_layout(model):
    result = with_backend(model, 'scores = {"ABS::nc": 101, "ABS": 100}')
    assert backends(result) == [FAST, FAST, "third"]


def test_a_backend_for_another_device_is_not_asked(model):
    result = with_backend(model, 'scores = {"*": 500}; devices = ("npu",)')
    assert (result.backend, result.plan.notes) == (FAST, [])


@pytest.mark.parametrize(
    ("body", "top", "note"),
    [
        ("pass", "import os; os.abort()", "crashes: its process was killed by SIGABRT"),
        ("init = classmethod(lambda cls: __import__('vendor_sdk'))", "", "named 'vendor_sdk'"),
        ("def score(self, node, target): return 1 / 0", "", "cannot score: ZeroDivisionError"),
    ],
)
def test_a_broken_backend_is_passed_over(model, body, top, note):
    result = with_backend(model, f'scores = {{"*": 500}}\n    {body}', top)
    assert result.backend == FAST
    assert note in " ".join(result.plan.notes)
