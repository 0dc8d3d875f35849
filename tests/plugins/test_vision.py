"""What the model is given, for each model and set of options. The plugin runs in this process."""

from pathlib import Path
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest

from inferd.plugins.classifier import read_labels
from inferd.plugins.frames import Form, picture
from inferd.plugins.vision import ImageClassification, Settings
from inferd.sdk import LoadFailed, TensorSpec, decode, encode
from tests.support.media import nv12

PICTURE = np.random.default_rng(0).integers(0, 256, (4, 6, 3), "uint8")
NHWC = (1, 4, 6, 3)


def given(shape=NHWC, dtype="float32", scale=None, zero_point=0, **options):
    """The tensor that a model with this input gets for `PICTURE`."""
    tensors = []
    model = SimpleNamespace(
        inputs=[TensorSpec("x", dtype, shape, scale, zero_point)],
        outputs=[TensorSpec("y", "float32", (1, 2))],
        stateful=False,
        run=lambda inputs, request: tensors.extend(inputs) or [np.zeros((1, 2), "float32")],
    )
    plugin, settings = ImageClassification(), msgspec.convert(options, Settings)
    plugin.load(SimpleNamespace(options=settings, open_model=lambda: model, folder=Path()))
    message = encode(PICTURE, {"format": "rgb", "width": 6, "height": 4})
    response = plugin.sync_process(SimpleNamespace(msg=message, encode=encode))
    assert decode(response.result) == ("0", 0, 0, "1", 0, 1)
    assert tensors[0].dtype == dtype
    return tensors[0]


@pytest.mark.parametrize(
    ("dtype", "scale", "zero_point", "wanted"),
    [
        ("int8", 1.0, -128, PICTURE - 128.0),
        ("int8", 1 / 255, -128, PICTURE - 128.0),
        ("uint8", 1 / 128, 128, PICTURE),
        ("uint8", None, 0, PICTURE),
    ],
)
def test_a_quantised_input_states_its_range(dtype, scale, zero_point, wanted):
    np.testing.assert_allclose(given(NHWC, dtype, scale, zero_point)[0] + 0.0, wanted, atol=1)


def test_range_comes_before_mean_and_std():
    mean, std = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
    wanted = (PICTURE / 255 - mean) / std
    np.testing.assert_allclose(given(range=[0, 1], mean=mean, std=std)[0], wanted, atol=1e-5)
    steps = given(NHWC, "int8", 0.01866, -14, range=[0, 1], mean=mean, std=std)[0]
    np.testing.assert_allclose(steps, wanted / 0.01866 - 14, atol=0.501)
    np.testing.assert_allclose(given(range=[-1, 1])[0], PICTURE / 127.5 - 1, atol=1e-6)


@pytest.mark.parametrize(
    ("shape", "options", "wanted"),
    [
        ((None, 3, 4, 6), {}, PICTURE.transpose(2, 0, 1)[None]),
        ((4, 6, 3), {}, PICTURE),
        ((1, None, None, 3), {"size": [6, 4]}, PICTURE[None]),
        ((None,) * 4, {"size": [6, 4], "layout": "nchw"}, PICTURE.transpose(2, 0, 1)[None]),
        (NHWC, {"channels": "bgr", "mean": [1, 2, 3]}, PICTURE[None, ..., ::-1] - [1, 2, 3]),
        ((1, 4, 6, 1), {}, PICTURE[None] @ [[0.299], [0.587], [0.114]]),
        ((1, 4, 2, 3), {"fit": "crop"}, PICTURE[None, :, 2:4]),
        ((1, 6, 6, 3), {"fit": "pad"}, np.pad(PICTURE, [(1, 1), (0, 0), (0, 0)])[None]),
    ],
)
def test_layout_follows_the_model_and_the_options(shape, options, wanted):
    tensor = given(shape, range=[0, 255], **options)
    assert tensor.shape == wanted.shape
    np.testing.assert_allclose(tensor, wanted, atol=1e-3)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ((), {}, r"\(float32\) does not say how its pixels are scaled.*`range`"),
        ((NHWC, "int8"), {}, "does not say how"),
        ((NHWC, "int8", 0.01866, -14), {}, r"spans -2.127 to 2.631, which is no usual"),
        ((NHWC, "int8", 1.0, -128), {"range": [0, 1]}, "from 0 to 1, and .* spans 0 to 255"),
        ((NHWC, "int8", 1 / 255, -128), {"range": [-1, 1]}, "from -1 to 1, and .* spans 0 to 1"),
        (((1, 3, 8, 3), "uint8"), {}, "could be either layout"),
        ((NHWC, "uint8"), {"layout": "nchw"}, "no axis of 1 or 3 channels"),
        (((None,) * 4, "uint8"), {"size": [6, 4]}, "see the option `layout`"),
        (((1, 640), "uint8"), {}, "not one image"),
        (((8, 4, 6, 3), "uint8"), {}, "not one image"),
        (((1, None, None, 3), "uint8"), {}, "set the option `size`"),
        ((NHWC, "uint8"), {"size": [4, 6]}, "set the option `size`"),
        (((1, 4, 6, 1),), {"range": [0, 1], "std": [1, 2, 3]}, "takes grey"),
        ((NHWC, "uint8"), {"labels": ["a"]}, "2 classes, and there are 1 labels"),
    ],
)
def test_nothing_is_guessed(model, options, message):
    with pytest.raises(LoadFailed, match=message):
        given(*model, **options)


@pytest.mark.parametrize(
    "options", [{"mean": 0.5}, {"range": [1, 1]}, {"range": [0, 1], "std": [1, 0, 1]}]
)
def test_a_scaling_that_means_nothing_is_refused(options):
    with pytest.raises(msgspec.ValidationError, match="range"):
        msgspec.convert(options, Settings)


@pytest.mark.parametrize("fit", ["stretch", "crop", "pad"])
def test_resizing_first_gives_what_converting_first_does(fit):
    y, x = np.mgrid[:360, :640]
    rgb = (128 + 90 * np.sin(np.dstack([x / 40, y / 30, (x + y) / 50]))).astype("uint8")
    first, second = (
        picture(data.ravel(), Form(format=format, width=640, height=360), (32, 32), fit)
        for format, data in (("nv12", nv12(rgb)), ("rgb", rgb))
    )
    assert np.abs(first - second).mean() < 1
    assert np.abs(first - second).max() < 5


def test_a_fine_pattern_turns_grey():
    stripes = np.tile(np.array([0, 255], "uint8"), 320 * 480)
    small = picture(stripes, Form(format="grey", width=640, height=480), (32, 32), "stretch")
    np.testing.assert_allclose(small, 127.5, atol=1)


@pytest.mark.parametrize(
    "raw", [b"a b\n\xc3\xa9", b"\xef\xbb\xbfa b\r\n\xc3\xa9\r\n\r\n", b" a b\t\r\xc3\xa9\r"]
)
def test_labels_are_read_as_editors_save_them(tmp_path, raw):
    (tmp_path / "labels.txt").write_bytes(raw)
    assert read_labels(tmp_path / "labels.txt") == ["a b", "é"]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_labels_in_another_encoding_are_refused(tmp_path, encoding):
    (tmp_path / "labels.txt").write_text("cat\ncafé\n", encoding)
    with pytest.raises(LoadFailed, match=r"labels\.txt is not UTF-8"):
        read_labels(tmp_path / "labels.txt")
