"""A frame's layout and colours are stated or borne out by its buffer, and never guessed."""

import cv2
import numpy as np
import pytest

from inferd.sdk import InvalidInput, TensorSpec, decode, encode
from inferd.sdk.vision import Frame, to_frame
from inferd.sdk.vision.steps import ImageInput, InputOptions
from tests.support.media import nv12

NOISE = np.random.default_rng(0).integers(0, 256, (20, 30, 4), "uint8")
RGB = NOISE[..., :3].copy()


def seen(frame, size=None, **options):
    """What a model of the frame's own size is given, both in place and over the wire."""
    width, height = size or (frame.width, frame.height)
    spec = TensorSpec("x", "uint8", (height, width, 3))
    step = ImageInput(spec, InputOptions(layout="nhwc", **options))
    data, form = decode(encode(*frame.values()))
    np.testing.assert_array_equal(step.tensor(frame), step.tensor(Frame(data, **form)))
    return step.tensor(frame).astype(int)


@pytest.mark.parametrize("format", ["rgb", "bgr", "rgbx", "bgrx", "xrgb", "xbgr"])
def test_a_format_names_the_order_of_its_bytes(format):
    pixels = NOISE[..., ["rgbx".index(letter) for letter in format]].copy()
    wide = np.pad(pixels, [(0, 0), (0, 2), (0, 0)])
    for frame in (
        Frame(pixels.tobytes(), format, 30, 20),
        Frame(wide, format, 30, 20, wide.strides[0]),
        Frame(wide[:, :30], format, 30, 20),
        Frame(wide[:, :30], format, 30, 20, wide.strides[0]),
        Frame(pixels[..., ::-1].copy()[..., ::-1], format, 30, 20),
        Frame(pixels[::-1, ::-1].copy()[::-1, ::-1], format, 30, 20),
        Frame(np.asfortranarray(pixels), format, 30, 20),
    ):
        np.testing.assert_array_equal(seen(frame), RGB)
        np.testing.assert_array_equal(seen(frame, channels="bgr"), RGB[..., ::-1])


@pytest.mark.parametrize("fourth", [0, 255])
def test_a_fourth_channel_that_changes_nothing_is_left_out(fourth):
    pixels = np.dstack([RGB, np.full((20, 30), fourth, "uint8")])
    np.testing.assert_array_equal(to_frame(pixels).data, RGB)
    np.testing.assert_array_equal(to_frame(pixels.astype("uint16") * 257).data, RGB)


def test_any_other_spare_channel_is_refused():
    with pytest.raises(InvalidInput, match=r'fourth channel .* "rgbx", .* Pillow image'):
        to_frame(NOISE)
    with pytest.raises(InvalidInput, match=r'second channel .* "yuyv" or "uyvy"'):
        to_frame(cv2.cvtColor(RGB, cv2.COLOR_RGB2YUV_YUYV))
    opaque = np.dstack([RGB[..., 0], np.full((20, 30), 255, "uint8")])
    np.testing.assert_array_equal(seen(to_frame(opaque))[..., 2], RGB[..., 0])


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (Frame(NOISE, "rgb", 30, 20, 120), r"of 3 bytes, unlike its array .* rgbx, bgrx, xrgb"),
        (Frame(RGB, "grey", 30, 20, 90), "formats for that are rgb, bgr"),
        (Frame(RGB, "nv12", 30, 12, 90, uv_offset=1080), r"unlike its array \(20, 30, 3\)"),
        (Frame(RGB[:, :20], "rgb", 20, 20, 72), "check its format, width and stride"),
        (Frame(np.zeros((30, 64), "u1")[:, :32], "i420", 32, 20), "cut from rows of 64 bytes"),
        (Frame(np.zeros((30, 64), "u1")[:, :32], "nv12", 32, 20, 64), "give the whole array"),
        (Frame(bytes(23), "i420", 4, 4), "height, stride, uv_offset, uv_stride and v_offset"),
        (Frame(NOISE, "rgba", 30, 20), "one of rgb, bgr, rgbx, bgrx, xrgb, xbgr, grey, nv12"),
        (Frame(bytes(24), "nv12", 4, 4, matrix="709"), "one of bt601, bt709, bt2020"),
        (Frame(RGB, "rgb", 30, 20).region((0, 0, 0, 5)), "give no region"),
        (Frame(RGB, "rgb", 30, 20).region((0, 0, 5, 5), np.nan), "give no region"),
        (Frame(RGB, "rgb", 60, 40, reduced=(0, 0, 61, 40, 30, 20)), "no part of the frame"),
        (Frame(RGB, "rgb", 60, 40, reduced=(0, 0, 60, 40, 30, 20), angle=0), "cannot have"),
        (Frame(RGB, "rgb", 60, 40, roi=(0, 0, 9, 9), reduced=(9, 0, 60, 40, 30, 20)), "needs"),
    ],
)
def test_a_frame_that_contradicts_itself_is_refused(frame, message):
    with pytest.raises(InvalidInput, match=message):
        seen(frame)


def test_i420_with_colour_rows_that_are_rounded_up():
    """At a width of 300, GStreamer's have 152 bytes."""
    picture = cv2.resize(RGB, (300, 200))
    tight = cv2.cvtColor(picture, cv2.COLOR_RGB2YUV_I420).ravel()
    data = (
        tight[:60_000].tobytes()
        + np.pad(tight[60_000:].reshape(-1, 150), [(0, 0), (0, 2)]).tobytes()
    )
    stated = {"stride": 300, "uv_offset": 60_000, "v_offset": 75_200}
    for fields in ({}, {"stride": 300}, stated):
        for length in (len(data), len(data) + 4096, len(data) - 200):
            with pytest.raises(InvalidInput, match=r"give its .*uv_stride") as caught:
                seen(Frame(data.ljust(length)[:length], "i420", 300, 200, **fields))
            assert "75000" not in str(caught.value)
    wanted = seen(Frame(tight, "i420", 300, 200))
    for fields in ({}, stated):
        frame = Frame(data, "i420", 300, 200, uv_stride=152, **fields)
        np.testing.assert_array_equal(seen(frame), wanted)


def test_i420_with_spare_rows_needs_no_uv_stride():
    tight = cv2.cvtColor(RGB, cv2.COLOR_RGB2YUV_I420)
    tall = cv2.cvtColor(np.pad(RGB, [(0, 12), (0, 0), (0, 0)]), cv2.COLOR_RGB2YUV_I420)
    frame = Frame(tall, "i420", 30, 20, 30, uv_offset=30 * 32, v_offset=30 * 40)
    np.testing.assert_array_equal(seen(frame), seen(Frame(tight, "i420", 30, 20)))


@pytest.mark.parametrize(
    ("height", "matrix", "weights"),
    [
        (576, None, (0.299, 0.114)),
        (578, None, (0.2126, 0.0722)),
        (1080, None, (0.2126, 0.0722)),
        (1080, "bt601", (0.299, 0.114)),
        (480, "bt709", (0.2126, 0.0722)),
        (2160, "bt2020", (0.2627, 0.0593)),
    ],
)
def test_the_matrix_follows_the_size_unless_it_is_given(height, matrix, weights):
    green = np.full((height, 16, 3), (30, 210, 40))
    frame = Frame(nv12(green, *weights), "nv12", 16, height, matrix=matrix)
    for each in (frame, frame.crop((0, 0, 8, 8)), frame.region((4, 4, 12, 12), 10)):
        assert np.abs(seen(each, (8, 8)) - green[:8, :8]).max() <= 2


@pytest.mark.parametrize("antialias", [True, False])
def test_every_format_keeps_a_colour_at_any_size_and_region(antialias):
    """Sides of 1 and odd edges are where a library would read an array in another way."""
    random, colour = np.random.default_rng(0), np.array([200, 60, 30], "uint8")
    y, u, v = nv12(np.tile(colour, (2, 2, 1))).ravel()[3:].tolist()
    for _ in range(30):
        width, height, *size = random.choice([1, 2, 3, 4, 7, 16, 33], 4).tolist()
        pairs, halves = -(-width // 2), -(-height // 2)
        buffers = {
            "nv12": [y] * 2 * pairs * height + [u, v] * pairs * halves,
            "nv21": [y] * 2 * pairs * height + [v, u] * pairs * halves,
            "i420": [y] * width * height + [u] * pairs * halves + [v] * pairs * halves,
            "yuyv": [y, u, y, v] * pairs * height,
            "uyvy": [u, y, v, y] * pairs * height,
            "xbgr": [9, *colour[::-1]] * width * height,
        }
        box = (random.uniform(0, width / 2), random.uniform(0, height / 2), width, height)
        for format, data in buffers.items():
            frame = Frame(bytes(data), format, width, height)
            for each in (frame, frame.crop(box)):
                assert np.abs(seen(each, size, antialias=antialias) - colour).max() <= 2
