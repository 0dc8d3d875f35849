"""Serves a model with a custom operator between two convolutions, and compares it with numpy.

Afterwards, see what ran where:

    inferd plugins explain edges-reference --config inferd.toml
"""

from pathlib import Path

import make_model
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from inferd.sdk import Client, Service

HERE = Path(__file__).parent


def convolve(image, weights):
    return (sliding_window_view(image, weights.shape) * weights).sum(axis=(2, 3))


def main():
    make_model.write(HERE / "edges.tflite")
    image = np.random.default_rng(0).random((make_model.SIZE, make_model.SIZE), "float32")
    edges = convolve(image, make_model.EDGES)
    expected = convolve(make_model.LIMIT * np.tanh(edges / make_model.LIMIT), make_model.BLUR)

    with Service(config=HERE / "inferd.toml") as service, Client(service.dir) as client:
        for engine in ("edges", "edges-reference"):
            with client.prepare(engine) as session:
                result = session.infer(image[None, :, :, None])
                np.testing.assert_allclose(result[0, :, :, 0], expected, atol=1e-5)
                print(f"{engine}: {session.info.backend} agrees with numpy")


if __name__ == "__main__":
    main()
