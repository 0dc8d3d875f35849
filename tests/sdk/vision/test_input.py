"""What a model is given, for each frame, model and set of options."""

import tracemalloc

import cv2
import msgspec
import numpy as np
import pytest

from inferd.sdk import InvalidInput, LoadFailed, TensorSpec
from inferd.sdk.metadata import Metadata
from inferd.sdk.vision import Frame, to_frame
from inferd.sdk.vision.steps import ImageInput, InputOptions

PICTURE = np.random.default_rng(0).integers(0, 256, (4, 6, 3), "uint8")
GREY = np.rint(PICTURE @ [0.299, 0.587, 0.114])
NHWC = (1, 4, 6, 3)

Y, X = np.mgrid[:360, :640]
WAVES = (128 + 90 * np.sin(np.dstack([X / 40, Y / 30, (X + Y) / 50]))).astype("uint8")

both_ways = pytest.mark.parametrize("antialias", [True, False])


def given(
    shape=NHWC, dtype="float32", scale=None, zero_point=0, image=PICTURE, metadata=None, **options
):
    """The tensor that a model with this input gets."""
    spec = TensorSpec("x", dtype, shape, scale, zero_point)
    step = ImageInput(spec, msgspec.convert(options, InputOptions), metadata)
    tensor = step.tensor(to_frame(image))
    assert (tensor.dtype, tensor.flags.c_contiguous) == (dtype, True)
    return tensor


def small(image, side=32, **options):
    return given((side, side, 3), image=image, range=[0, 255], **options)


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
        ((1, 4, 6, 1), {}, GREY[None, ..., None]),
        ((1, 4, 6), {}, GREY[None]),
        ((None, 4, 6), {"layout": "nhwc"}, GREY[None]),
        ((4, 6), {}, GREY),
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
        ((NHWC, "int32"), {"range": [0, 255]}, "integers of 8 or 16 bits"),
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
        msgspec.convert(options, InputOptions)


def test_metadata_gives_what_the_options_leave_open():
    stated = Metadata(mean=[10, 20, 30], std=[2, 4, 5], size=(6, 4), channels="bgr")
    wanted = (PICTURE[..., ::-1] - np.array([10, 20, 30])) / [2, 4, 5]
    np.testing.assert_allclose(given((None, None, 3), metadata=stated), wanted, atol=1e-4)
    chosen = given(metadata=stated, range=[0, 1], channels="rgb")
    np.testing.assert_allclose(chosen[0], PICTURE / 255, atol=1e-6)


def test_metadata_that_a_quantised_input_contradicts_is_passed_over():
    stated = Metadata(mean=[127.5], std=[127.5])
    np.testing.assert_array_equal(given(NHWC, "uint8", metadata=stated)[0], PICTURE)
    np.testing.assert_array_equal(given(NHWC, "uint8", 1 / 255, metadata=stated)[0], PICTURE)


def in_format(format, rgb):
    """By OpenCV, and with three bytes of padding after each row of the packed formats."""
    height, width, _ = rgb.shape
    if format in ("yuyv", "uyvy"):
        code = {"yuyv": cv2.COLOR_RGB2YUV_YUYV, "uyvy": cv2.COLOR_RGB2YUV_UYVY}[format]
        rows = np.pad(cv2.cvtColor(rgb, code).reshape(height, -1), [(0, 0), (0, 3)])
        return Frame(rows, format, width, height, 2 * width + 3)
    data = cv2.cvtColor(rgb, cv2.COLOR_RGB2YUV_I420).ravel()
    if format != "i420":
        colours = data[width * height :].reshape(2, -1)
        data[width * height :] = colours[:: 1 if format == "nv12" else -1].T.ravel()
    return Frame(data, format, width, height)


@both_ways
@pytest.mark.parametrize("format", ["nv12", "nv21", "i420", "yuyv", "uyvy"])
def test_resizing_first_gives_what_converting_first_does(format, antialias):
    frame = in_format(format, WAVES)
    cases = [("stretch", 32), ("crop", 150), ("pad", 64), ("stretch", 400)]
    for roi in (None, (101, 51.5, 333, 360)):
        for fit, side in cases:
            first, second = (
                small(each.crop(roi) if roi else each, side, fit=fit, antialias=antialias)
                for each in (frame, to_frame(WAVES))
            )
            assert np.abs(first - second).mean() < 1.5
            # Sampling takes the nearest colour, which in 4:2:0 can be a pixel away on both axes.
            assert np.abs(first - second).max() < (8 if antialias else 11)


def test_i420_with_planes_of_its_own_strides():
    tight = in_format("i420", WAVES)
    y, u, v = np.split(tight.data, [640 * 360, 640 * 450])
    planes = [np.pad(y.reshape(360, 640), [(0, 8), (0, 4)])]
    planes += [np.pad(each.reshape(180, 320), [(0, 4), (0, 16)]) for each in (u, v)]
    data, start = b"".join(map(bytes, planes)), planes[0].size
    form = {"stride": 644, "uv_stride": 336, "uv_offset": start}
    spaced = Frame(data, "i420", 640, 360, **form, v_offset=start + planes[1].size)
    np.testing.assert_array_equal(small(spaced), small(tight))
    with pytest.raises(InvalidInput, match="give its v_offset as"):
        small(Frame(data, "i420", 640, 360, **form))


def test_nv12_of_an_odd_width_with_no_padding():
    """Its rows of colours are then longer than those of brightness."""
    rows = in_format("nv12", WAVES).data.reshape(540, 640)
    data = rows[:360, :639].tobytes() + rows[360:].tobytes()
    tight = Frame(data, "nv12", 639, 360, 639, uv_stride=640)
    np.testing.assert_array_equal(small(tight), small(Frame(rows, "nv12", 639, 360)))
    with pytest.raises(InvalidInput, match="colour rows of 640 bytes, more than its uv_stride"):
        small(Frame(data, "nv12", 639, 360, 639))


@both_ways
def test_nothing_outside_the_region_of_interest_is_seen(antialias):
    cut = np.ascontiguousarray(WAVES[50:300, 100:500])
    part = to_frame(np.pad(cut, [(7, 9), (11, 5), (0, 0)])).crop((11, 7, 411, 257))
    for side in (20, 200, 500):
        np.testing.assert_array_equal(*(small(x, side, antialias=antialias) for x in (part, cut)))


@pytest.mark.parametrize("roi", [(0, 0, 7, 4), (3, 0, 3, 4), (-1, 0, 2, 2), (0, 0, np.nan, 2)])
def test_a_region_that_is_not_in_the_frame_is_refused(roi):
    with pytest.raises(InvalidInput, match="inside the rgb frame of 6 x 4"):
        small(Frame(PICTURE, "rgb", 6, 4, roi=roi))


@pytest.mark.parametrize("size", [(300, 300), (700, 123), (213, 120)])
def test_without_antialiasing_it_resizes_as_opencv_does(size):
    noise = np.random.default_rng(0).integers(0, 256, (360, 640, 3), "uint8")
    ours = given((*size[::-1], 3), "uint8", image=noise, antialias=False)
    np.testing.assert_allclose(ours + 0.0, cv2.resize(noise, size), atol=1)


@both_ways
def test_a_fine_pattern_turns_grey(antialias):
    stripes = np.tile(np.array([0, 255], "uint8"), (480, 320))
    np.testing.assert_allclose(small(stripes, antialias=antialias), 127.5, atol=1)


@pytest.mark.parametrize("fit", ["stretch", "crop", "pad"])
def test_a_box_in_the_input_leads_back_to_the_frame(fit):
    picture = np.zeros((300, 500), "uint8")
    picture[120:200, 260:330] = 255
    frame = to_frame(picture).crop((100, 50, 450, 250))
    step = ImageInput(TensorSpec("x", "uint8", (250, 200, 1)), InputOptions(fit=fit))
    ys, xs, _ = np.nonzero(step.tensor(frame) > 127)
    boxes = np.array([[xs.min(), ys.min(), xs.max() + 1, ys.max() + 1], [-999, -999, 999, 999]])
    wanted = [(260, 120, 330, 200), (100, 50, 450, 250)]
    np.testing.assert_allclose(step.to_frame(boxes, frame), wanted, atol=1)


@pytest.mark.parametrize("planar", [True, False])
@pytest.mark.parametrize("std", [0.5, (0.4, 0.5, 0.6)])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int16", "int8", "uint8"])
def test_every_type_is_scaled_and_padded_alike(dtype, std, planar):
    scale = None if "float" in dtype else 3 / np.iinfo(dtype).max
    shape, options = (3, 4, 8) if planar else (4, 8, 3), {"fit": "pad", "fill": 51, "std": std}
    tensor = given(shape, dtype, scale, range=[0, 1], **options) * (scale or 1)
    wanted = np.pad(PICTURE, [(0, 0), (1, 1), (0, 0)], constant_values=51) / 255 / std
    wanted = wanted.transpose(2, 0, 1) if planar else wanted
    np.testing.assert_allclose(tensor, wanted, atol=0.501 * (scale or 0.004))


def test_only_a_tensor_that_is_reused_is_overwritten():
    step = ImageInput(TensorSpec("x", "uint8", (6, 6, 3)), InputOptions(fit="pad", fill=9))
    frames = [to_frame(each) for each in (PICTURE, ~PICTURE, np.rot90(PICTURE), WAVES[:6, :6])]
    fresh = [step.tensor(frame) for frame in frames]
    first = step.tensor(frames[0], reuse=True)
    for frame, wanted in 2 * list(zip(frames, fresh, strict=True)):
        assert np.shares_memory(step.tensor(frame, reuse=True), first)
        np.testing.assert_array_equal(first, wanted)
    np.testing.assert_array_equal(fresh[0][1:5], PICTURE)


def test_regions_outside_the_frame_leave_no_memory_behind():
    step = ImageInput(TensorSpec("x", "uint8", (1, 100, 100, 3)))
    outside = to_frame(PICTURE).region((50, 50, 60, 60))
    step.tensor(outside)
    tracemalloc.start()
    try:
        assert not any(step.tensor(outside).any() for _ in range(20))
        assert tracemalloc.get_traced_memory()[0] < 100_000
    finally:
        tracemalloc.stop()


def test_metadata_says_how_a_picture_is_fitted():
    shape, stated = (1, 4, 2, 3), Metadata(fit="crop")
    np.testing.assert_array_equal(given(shape, "uint8", metadata=stated)[0], PICTURE[:, 2:4])
    chosen = given(shape, "uint8", metadata=stated, fit="stretch")
    np.testing.assert_array_equal(chosen, given(shape, "uint8"))


def test_a_mean_with_blue_first_needs_the_order_of_channels():
    caffe = {"range": [0, 255], "mean": [104, 117, 123]}
    torch = {"range": [0, 1], "mean": [0.406, 0.456, 0.485], "std": [0.225, 0.224, 0.229]}
    for options in (caffe, torch, {"metadata": Metadata(mean=caffe["mean"], std=[1])}):
        with pytest.raises(LoadFailed, match="set the option `channels`"):
            given(**options)
    wanted = PICTURE[..., ::-1] - np.array(caffe["mean"])
    np.testing.assert_allclose(given(**caffe, channels="bgr")[0], wanted, atol=1e-4)
