"""Vela writes its models for TFLite Micro. This makes one mean the same when it is run in parts.

Two things differ. There, all operators see the same resource variables, and here each part on the
CPU would have its own. And there a result has the shape that the file gives it, while LiteRT works
it out from the operator's inputs, whose shapes Vela may have changed.
"""

import math

import numpy as np

from inferd.plugins.ethosu.device import variables
from inferd.plugins.ethosu.device.compiled import OPERATOR, shape_of
from inferd.plugins.ethosu.device.editor import Editor
from inferd.plugins.formats.files import contents
from inferd.plugins.tflite.reader import NODES, reading
from inferd.sdk.kinds import Graph

#: Operators that map each value by itself, so that the shape of their input does not matter.
BY_ELEMENT = frozenset(
    """ABS CAST CEIL COS DEQUANTIZE ELU EXP FLOOR GELU HARD_SWISH LEAKY_RELU LOG LOGICAL_NOT
    LOGISTIC NEG QUANTIZE RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 ROUND RSQRT SIGN SIN SQRT SQUARE
    TANH""".split()  # noqa: SIM905
)


def adapted(graph: Graph, data: bytes | None = None) -> bytes | None:
    """None if the model needs no change. `data` stands in for the graph's file."""
    with reading(source := data or contents(graph.path)):
        held = variables.in_arena(graph)
        additions, room = 4 * len(graph.nodes) + 6 * len(held), sum(each.size for each in held)
        editor = Editor(source, additions, room)
        variables.replace(graph, editor)
        variables.take_from_arena(graph, editor, held)
        _restore_shapes(graph, editor)
        return editor.finish() if editor.changed else None


def has_inner_parts(data: bytes | memoryview) -> bool:
    """Whether the NPU has work inside a loop, a branch or a second signature."""
    with reading(data):
        editor = Editor(data, additions=0)
        skipped = {0, *variables.setups(editor)}
        inner = (each for at, each in enumerate(editor.subgraphs) if at not in skipped)
        operators = (operator for each in inner for operator in each.tables(NODES))
        return any(editor.name_of(each) == OPERATOR for each in operators)


def _restore_shapes(graph: Graph, editor: Editor) -> None:
    for node in graph.nodes:
        if node.operator in BY_ELEMENT and (given := node.inputs[0]):
            has, wanted = shape_of(given), shape_of(node.outputs[0])
            if has != wanted and math.prod(has) == math.prod(wanted):
                shaped = editor.add_tensor(editor.tensors[given.index], wanted)
                inputs = [given.index, editor.add_constant(np.array(wanted, "int32"))]
                editor.insert(node.index, "RESHAPE", inputs, [shaped])
                editor.rewire(node.index, [shaped])
