"""Writes edges.tflite: a convolution that finds edges, SoftClip, and a convolution that blurs."""

import struct
from pathlib import Path

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

SIZE, LIMIT = 16, 0.5
EDGES = np.array([[-1, 0, 1], [-2, 0, 2], [-1, 0, 1]], "float32")
BLUR = np.full((3, 3), 1 / 9, "float32")


def fill(table, **fields):
    vars(table).update(fields)
    return table


def convolution(inputs, output):
    options = fill(schema.Conv2DOptionsT(), padding=schema.Padding.VALID, strideW=1, strideH=1)
    kind = schema.BuiltinOptions.Conv2DOptions
    fields = {"builtinOptionsType": kind, "builtinOptions": options}
    return fill(schema.OperatorT(), inputs=inputs, outputs=[output], **fields)


def write(path):
    constants = [EDGES.reshape(1, 3, 3, 1), BLUR.reshape(1, 3, 3, 1), np.zeros(1, "float32")]
    sizes = {"image": SIZE, "edges": SIZE - 2, "clipped": SIZE - 2, "blurred": SIZE - 4}
    tensors = [fill(schema.TensorT(), name=n, shape=[1, s, s, 1]) for n, s in sizes.items()]
    buffers = [schema.BufferT()]
    for value in constants:
        tensors.append(fill(schema.TensorT(), shape=value.shape, buffer=len(buffers)))
        buffers.append(fill(schema.BufferT(), data=value.ravel().view("uint8")))

    limit = list(struct.pack("<f", LIMIT))
    clip = fill(schema.OperatorT(), opcodeIndex=1, inputs=[1], outputs=[2], customOptions=limit)
    operators = [convolution([0, 4, 6], 1), clip, convolution([2, 5, 6], 3)]
    graph = fill(schema.SubGraphT(), tensors=tensors, operators=operators, inputs=[0], outputs=[3])
    codes = [
        fill(schema.OperatorCodeT(), builtinCode=code, deprecatedBuiltinCode=code, customCode=name)
        for code, name in [
            (schema.BuiltinOperator.CONV_2D, None),
            (schema.BuiltinOperator.CUSTOM, "SoftClip"),
        ]
    ]
    model = fill(schema.ModelT(), version=3, operatorCodes=codes, subgraphs=[graph])
    builder = flatbuffers.Builder()
    builder.Finish(fill(model, buffers=buffers).Pack(builder), b"TFL3")
    path.write_bytes(builder.Output())


if __name__ == "__main__":
    write(Path(__file__).with_name("edges.tflite"))
