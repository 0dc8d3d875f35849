"""Ten public models for vision and voice, each with an input, and made-up ones of any size."""

import json
import shutil

import numpy as np
import onnx
from PIL import Image

from tests.support.onnx import build

# For these, the test data has inputs with the outputs of LiteRT's reference kernels.
REFERENCED = {
    "anomaly": "ad01_int8",
    "keywords": "kws_ref_model",
    "person": "vww_96_int8",
    "resnet": "pretrainedResnet_quant",
}
PUBLIC = {
    "mobilenet": ("vision/mobilenet_v1_0.25_224_quant.tflite", lambda data: _photo(data, 224)),
    "pose": ("vision/movenet_single_pose_lightning_ptq.tflite", lambda data: _photo(data, 192)),
    "ssd": ("vision/coco_ssd_mobilenet_v1.tflite", lambda data: _photo(data, 300)),
    "fastestdet": ("vision/fastestdet.onnx", lambda data: _planar(_photo(data, 352))),
    "embedding": ("voice/embedding_model.onnx", lambda _: _noise(1, 76, 32, 1)),
    "alexa": ("voice/alexa_v0.1.onnx", lambda _: _noise(1, 16, 96)),
}
ENGINES = [*REFERENCED, *PUBLIC]

# An emulated core is slow enough for a real model's call to look like a hang.
_PATIENT = {"hang_timeout": 120, "load_timeout": 280}
_ROWS = 1024


def table(name, **settings):
    lines = (f"{key} = {json.dumps(value)}\n" for key, value in (settings | _PATIENT).items())
    return f"[engines.{name}]\n{''.join(lines)}"


def reference(data, name):
    with np.load(data / f"vectors/random/{REFERENCED[name]}.npz") as vectors:
        return vectors["in0"][0], vectors["out0"][0]


def write(data, folder, **settings):
    """Fills what the board sees as /srv with the ten cases, and gives their configuration."""
    cases = {
        name: (data / f"models/{stem}.tflite", reference(data, name)[0])
        for name, stem in REFERENCED.items()
    } | {name: (data / "public" / file, make(data)) for name, (file, make) in PUBLIC.items()}
    config = 'group = "video"\nplugin_path = ["/srv/plugins"]\n'
    for name, (model, tensor) in cases.items():
        case = folder / "cases" / name
        case.mkdir(parents=True)
        shutil.copyfile(model, case / f"model{model.suffix}")
        np.save(case / "input.npy", tensor)
        tensor.tofile(case / "input")
        path = f"/srv/cases/{name}/model{model.suffix}"
        config += table(name, model=path, **settings)
    return config + table("leaky", plugin="leaky") + table("probe", plugin="probe")


def write_sums(path, megabytes, seed):
    """Saves a model whose exact answer to a row of ones depends on each weight, and gives that."""
    columns = megabytes * 2**20 // (4 * _ROWS)
    weights = np.random.default_rng(seed).integers(1, 100, (_ROWS, columns)).astype(np.float32)
    model = build(f"sums (float[1,{_ROWS}] x) => (float[1,{columns}] y) {{ y = MatMul(x, w) }}")
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    onnx.save(model, path)
    return weights.sum(axis=0).tobytes()


def write_large(folder, name, megabytes, seed):
    """Adds a case, and gives its table."""
    case = folder / "cases" / name
    case.mkdir()
    (case / "expected").write_bytes(write_sums(case / "sums.onnx", megabytes, seed))
    np.save(case / "input.npy", np.ones((1, _ROWS), np.float32))
    return table(name, model=f"/srv/cases/{name}/sums.onnx")


def _photo(data, side):
    with Image.open(data / "public/vision/cats_and_dogs.jpg") as photo:
        return np.asarray(photo.resize((side, side)))[None]


def _planar(pixels):
    return np.ascontiguousarray(pixels.transpose(0, 3, 1, 2), np.float32) / 255


def _noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)
