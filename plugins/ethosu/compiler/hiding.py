"""Keeping single operators on the CPU, where Vela itself can only be told kinds of them.

Vela passes the kinds in `ignore_ops` through with their options. So an operator goes in as a custom
one that is named after its kind, and gets its own code back in the result.
"""

import struct
from collections.abc import Collection

from inferd.plugins.ethosu.device.editor import CODES, Editor
from inferd.plugins.formats.flat import Table
from inferd.plugins.tflite.reader import OPERATOR_CODES, PLAN
from inferd.sdk.kinds import Graph, Node

#: What `ignore_ops` has to name. Otherwise Vela crashes on a custom operator with such options.
KIND = "CUSTOM"

_MARK = "on the CPU: "


def hide(model: bytes, graph: Graph, nodes: Collection[Node]) -> bytes:
    """A memory plan that the model has goes too, for Vela would keep it in place of its own."""
    if not nodes and PLAN not in graph.metadata:
        return model
    editor = Editor(model, additions=len(nodes))
    editor.drop_plan()
    for node in nodes:
        editor.rename(node.index, _MARK + node.operator)
    return editor.finish()


def reveal(compiled: bytes) -> bytes:
    model = bytearray(compiled)
    for code in Table.root(memoryview(model)).tables(OPERATOR_CODES):
        if (name := code.text(1)).startswith(_MARK):
            number = CODES[name.removeprefix(_MARK)]
            struct.pack_into("<b", model, code._field(0), min(number, 127))
            struct.pack_into("<i", model, code._field(3), number)
    return bytes(model)
