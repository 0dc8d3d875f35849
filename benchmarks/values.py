"""Strings, lists and maps through a served model, against ONNX Runtime in this process."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import parser

from inferd.plugins.onnx.session import library
from inferd.sdk import Client, Service
from inferd.tools.bench.measure import Figure, Settings, take_turns

_OPSETS = '<ir_version: 9, opset_import: ["" : 18, "ai.onnx.ml" : 3]>'
_MODELS = {
    "strings": "g (string[N] x) => (string[N] y) { y = Identity(x) }",
    "floats": "g (float[N] x) => (float[N] y) { y = Relu(x) }",
    # scikit-learn's logistic regression is exported as these two operators.
    "maps": """g (float[N, 2] x) => (int64[N] label, seq(map(int64, float[])) y) {
        label, p = ai.onnx.ml.LinearClassifier <classlabels_ints = [0, 1, 2],
            coefficients = [1.0, 0.5, -1.0, 0.2, 0.3, -0.7], intercepts = [0.0, 0.1, 0.2],
            post_transform = "SOFTMAX"> (x)
        y = ai.onnx.ml.ZipMap <classlabels_int64s = [0, 1, 2]> (p) }""",
}


def measure(settings: Settings) -> Iterator[Figure]:
    random = np.random.default_rng(0)
    words = np.array([f"word number {at}" for at in range(999)] + ["x" * 20_000], object)
    cases = {
        "1,000 strings, one of 20 KB": ("strings", words),
        "1,000 short strings": ("strings", words[:-1]),
        "a list of 10,000 floats": ("floats", random.random(10_000).tolist()),
        "a list of 1,000 maps": ("maps", random.random((1000, 2), np.float32)),
        "a list of 10,000 maps": ("maps", random.random((10_000, 2), np.float32)),
        "an array of 1M floats": ("floats", random.random(2**20, np.float32)),
    }
    options = library().SessionOptions()
    options.intra_op_num_threads = 1
    with tempfile.TemporaryDirectory() as folder:
        for name, text in _MODELS.items():
            onnx.save(parser.parse_model(f"{_OPSETS} {text}"), Path(folder, f"{name}.onnx"))
        with Service(folder) as service, Client(service.dir) as client:
            for title, (name, value) in cases.items():
                own = library().InferenceSession(Path(folder, f"{name}.onnx"), options)
                with client.prepare(name) as session:
                    served, plain = (
                        partial(session.infer, value),
                        partial(own.run, None, {"x": value}),
                    )
                    times = take_turns({"served": served, "plain": plain}, settings.count(10), 10)
                yield times["served"].figure(f"values: {title}", ("in process", times["plain"]))
