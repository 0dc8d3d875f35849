"""Train a small classifier of handwritten digits, and save it as an int8 TFLite model.

The data is "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (UCI Machine
Learning Repository, CC BY 4.0), which scikit-learn bundles: 8x8 images with pixels from 0 to 16.

    python train.py digits.tflite
"""

import sys
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from numpy.typing import NDArray
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

Array = NDArray[Any]

PIXEL_SCALE = 1 / 16


def train(path: Path) -> tuple[Array, Array]:
    """Write the model, and return the images that it has not seen, as int8, with their labels."""
    images, labels = load_digits(return_X_y=True)
    seen, unseen, taught, withheld = train_test_split(images, labels, test_size=360, random_state=0)
    network = MLPClassifier([32], solver="lbfgs", alpha=0.1, max_iter=1000, random_state=0)
    network.fit(seen * PIXEL_SCALE, taught)
    path.write_bytes(_quantised(network, seen * PIXEL_SCALE))
    return unseen.astype(np.int8), withheld


def _quantised(network: MLPClassifier, values: Array) -> bytes:
    """Each tensor gets a symmetric scale, from the largest value that it holds on `values`."""
    graph = schema.SubGraphT(tensors=[], operators=[])
    code = schema.BuiltinOperator.FULLY_CONNECTED
    model = schema.ModelT(version=3, subgraphs=[graph], buffers=[schema.BufferT()])
    model.operatorCodes = [schema.OperatorCodeT(deprecatedBuiltinCode=code, builtinCode=code)]

    def tensor(
        name: str, like: Array, scale: float, kind: str = "int8", fixed: bool = False
    ) -> int:
        made = schema.TensorT(name=name, shape=list(like.shape))
        made.type = getattr(schema.TensorType, kind.upper())
        made.quantization = schema.QuantizationParametersT(scale=[scale], zeroPoint=[0])
        if fixed:
            made.buffer, steps = len(model.buffers), np.rint(like / scale).astype(kind)
            model.buffers.append(schema.BufferT(data=np.frombuffer(steps.tobytes(), np.uint8)))
        graph.tensors.append(made)
        return len(graph.tensors) - 1

    scale = PIXEL_SCALE
    graph.inputs = graph.outputs = [tensor("pixels", values[:1], scale)]
    layers = zip(("hidden", "scores"), network.coefs_, network.intercepts_, strict=True)
    for name, weights, bias in layers:
        weight_scale = np.abs(weights).max() / 127
        inputs = [
            *graph.outputs,
            tensor(f"{name}/weights", weights.T, weight_scale, fixed=True),
            tensor(f"{name}/bias", bias, scale * weight_scale, "int32", fixed=True),
        ]
        values, options = values @ weights + bias, schema.FullyConnectedOptionsT()
        if name == "hidden":
            values = np.maximum(values, 0)
            options.fusedActivationFunction = schema.ActivationFunctionType.RELU
        scale = np.abs(values).max() / 127
        graph.outputs = [tensor(name, values[:1], scale)]
        operator = schema.OperatorT(inputs=inputs, outputs=graph.outputs, builtinOptions=options)
        operator.builtinOptionsType = schema.BuiltinOptions.FullyConnectedOptions
        graph.operators.append(operator)
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


if __name__ == "__main__":
    train(Path(sys.argv[1]))
