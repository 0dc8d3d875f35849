"""Writes dumps with no service, and alters models."""

import numpy as np

from inferd.plugins.tflite import reader
from inferd.sdk.dump._format import file_name, header
from inferd.sdk.dump._records import LayerRecord, TensorRecord


def tensor(name, values, dtype=None, scale=None, zero_point=0):
    array = np.asarray(values, dtype)
    return TensorRecord(name, array.dtype.str, array.shape, scale, zero_point), array


def layer(output, *inputs, operator="ADD", kernels="litert-reference", reads=(), part_of=""):
    """It is named after its output, and reads its inputs and the tensors named in `reads`."""
    reads = [*reads, *(record.name for record, _ in inputs)]
    return (output[0].name, operator, kernels, part_of, reads), inputs, [output]


def write_dump(folder, *layers):
    folder.mkdir(parents=True)
    for index, (labels, inputs, outputs) in enumerate(layers):
        sides = ([record for record, _ in side] for side in (inputs, outputs))
        record = LayerRecord(*labels, *sides, index, 1_700_000_000_000_000)
        data = b"".join(array.tobytes() for _, array in (*inputs, *outputs))
        (folder / file_name(record, 1)).write_bytes(header(record) + data)
    return folder


def alter_weights(model, index, path):
    """Copy a TFLite model, with one operator's first weights negated. Returns the layer's name."""
    data = bytearray(model.read_bytes())
    node = reader.parse(memoryview(data)).nodes[index]
    weights = np.frombuffer(node.inputs[1].data, "int8")
    weights[: max(weights.size // 8, 1)] *= -1
    path.write_bytes(data)
    return node.name
