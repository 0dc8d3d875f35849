"""A first session of ONNX Runtime, for the template to open before it forks.

The first session of a process builds tables of every operator and kernel, which take some MB. Made
here, they are shared by all workers. The field numbers are those of onnx.proto.
"""

import numpy as np

from inferd.plugins.formats.protobuf import field
from inferd.plugins.onnx import reader
from inferd.plugins.onnx.session import CPU, library


def rehearse() -> None:
    """Run a model of one operator, with no thread besides this one."""
    floats = field(2, field(1, b"\x08\x01"))  # the type of a tensor of float32
    node = field(reader.INPUT, b"x") + field(reader.OUTPUT, b"y") + field(4, b"Relu")
    graph = field(reader.NODE, node) + field(2, b"rehearsal")
    graph += field(11, field(1, b"x") + floats) + field(12, field(1, b"y") + floats)
    versions = b"\x08\x08" + field(8, b"\x10\x11")  # of the format, 8, and of the operators, 17
    options = library().SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    session = library().InferenceSession(versions + field(reader.GRAPH, graph), options, [CPU])
    session.run(None, {"x": np.zeros(1, np.float32)})
