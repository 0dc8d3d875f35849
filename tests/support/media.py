"""Small models that hear tones and see colours, and the sounds and frames to try them on."""

import numpy as np

from inferd.plugins.kws.mfcc import Features, Mfcc, SlidingWindow
from tests.support.tflite import Graph

PITCHES = {"low": 400, "high": 2000}
TONE_OPTIONS = {"labels": [*PITCHES, "silence"], "features": {}}

COLOURS = {"red": (200, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 200), "grey": (93,) * 3}


def tones(*names, rate=16_000):
    """A second and a half for each name: a tone of 0.6 s, and then silence."""
    time = np.arange(rate * 3 // 2) / rate
    envelope = np.sin(np.pi * time / 0.6).clip(0) ** 0.25 * (time < 0.6)
    waves = [envelope * np.sin(2 * np.pi * PITCHES[name] * time) for name in names]
    return (np.concatenate(waves) * 12_000).astype("int16")


def tone_model(path, softmax=True):
    """Takes MLPerf Tiny's features as floats, and names the tone that fills most of a window."""
    mfcc = Mfcc(Features())
    frames = [SlidingWindow(mfcc).advance(tones(name)[:16_000])[15, 1:] for name in PITCHES]
    # Coefficient 0 is loudness. The others are 0 in silence, and tell the two pitches apart.
    weights = np.zeros((3, 49, 10))
    weights[:2, :, 1:] = np.linalg.pinv(np.array(frames)).T[:, None]
    return _linear(path, [1, 49, 10, 1], weights, [0, 0, 22], softmax)


def colour_model(path, dtype="float32", scale=None, zero_point=0):
    """Takes pixels from 0 to 1, and names the nearest of `COLOURS` to their mean."""
    colours = np.array(list(COLOURS.values())) / 255
    weights = np.broadcast_to(colours[:, None, None, :], (4, 8, 8, 3)) * 100 / 64
    bias = -50 * (colours**2).sum(axis=1)
    return _linear(path, [1, 8, 8, 3], weights, bias, True, dtype, scale, zero_point)


def media_engines(folder):
    """The engines "tones" and "colours", with their models in `folder`."""
    return {
        "tones": {
            "plugin": "keyword-spotting",
            "model": tone_model(folder / "tones.tflite"),
            "options": TONE_OPTIONS,
        },
        "colours": {
            "plugin": "image-classification",
            "model": colour_model(folder / "colours.tflite"),
            "options": {"labels": list(COLOURS), "range": [0, 1]},
        },
    }


def mirror_model(path, shape):
    """Its scores are its input, so that a test can see what the model was given."""
    graph, size = Graph(), int(np.prod(shape))
    x, y = graph.tensor("x", shape), graph.tensor("y", [1, size])
    graph.operator("RESHAPE", [x, graph.tensor("shape", [2], "int32", [1, size])], [y])
    return graph.save(path, [x], [y])


def seen(classifier, image):
    """What a `mirror_model` was given, flat."""
    predictions = classifier.classify(image, top_k=2**20)
    return np.array([each.score for each in sorted(predictions, key=lambda each: each.class_id)])


def nv12(rgb, kr=0.299, kb=0.114, full=False):
    """The two planes of a picture, by the equations of BT.601 or those with other weights."""
    red, green, blue = np.moveaxis(rgb / 255, 2, 0)
    luma = kr * red + (1 - kr - kb) * green + kb * blue
    chroma = np.dstack([(blue - luma) / (2 - 2 * kb), (red - luma) / (2 - 2 * kr)])
    height, width = luma.shape
    chroma = chroma.reshape(height // 2, 2, width // 2, 2, 2).mean(axis=(1, 3)).reshape(-1, width)
    planes = (luma * 255, chroma * 255 + 128) if full else (luma * 219 + 16, chroma * 224 + 128)
    return np.vstack(planes).round().clip(0, 255).astype("uint8")


def _linear(path, shape, weights, bias, softmax, dtype="float32", scale=None, zero_point=0):
    graph, classes = Graph(), len(bias)
    x = real = graph.tensor("x", list(shape), dtype, scale=scale, zero_point=zero_point)
    if scale:
        real = graph.tensor("real", list(shape))
        graph.operator("DEQUANTIZE", [x], [real])
    matrix = graph.tensor("weights", [classes, weights.size // classes], value=weights)
    y = logits = graph.tensor("logits", [1, classes])
    inputs = [real, matrix, graph.tensor("bias", [classes], value=bias)]
    graph.operator("FULLY_CONNECTED", inputs, [logits], "FullyConnected")
    if softmax:
        y = graph.tensor("scores", [1, classes])
        graph.operator("SOFTMAX", [logits], [y], "Softmax", beta=1.0)
    return graph.save(path, [x], [y])
