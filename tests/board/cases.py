"""Ten public models for vision and voice, each with an input."""

import shutil

import numpy as np
from PIL import Image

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
_PATIENT = "hang_timeout = 120\nload_timeout = 280\n"


def reference(data, name):
    with np.load(data / f"vectors/random/{REFERENCED[name]}.npz") as vectors:
        return vectors["in0"][0], vectors["out0"][0]


def write(data, folder):
    """Fills what the board sees as /srv with the cases, and the configuration that serves them."""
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
        config += f'[engines.{name}]\nmodel = "{path}"\npreload = true\n{_PATIENT}'
    for name in ("leaky", "probe"):
        config += f'[engines.{name}]\nplugin = "{name}"\n{_PATIENT}'
    (folder / "ten.toml").write_text(config)


def _photo(data, side):
    with Image.open(data / "public/vision/cats_and_dogs.jpg") as photo:
        return np.asarray(photo.resize((side, side)))[None]


def _planar(pixels):
    return np.ascontiguousarray(pixels.transpose(0, 3, 1, 2), np.float32) / 255


def _noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)
