"""Turned regions, and the way from a model's input back to the frame."""

import numpy as np
import pytest

from inferd.sdk import InvalidInput, TensorSpec
from inferd.sdk.vision import Frame, to_frame
from inferd.sdk.vision.steps import ImageInput, InputOptions
from tests.support.media import nv12

NOISE = np.random.default_rng(0).integers(0, 256, (6, 6, 3), "uint8")
SPOT = np.zeros((300, 500, 3), "uint8")
SPOT[130:170, 260:310] = 255

VIEWS = {
    "whole": lambda frame: frame,
    "cropped": lambda frame: frame.crop((100.3, 50, 450, 250.8)),
    "turned": lambda frame: frame.region((150.5, 40, 400, 240), 30),
    "outside": lambda frame: frame.region((100, -120, 560, 320), -100),
}


def step(width, height, channels=3, **options):
    return ImageInput(TensorSpec("x", "uint8", (height, width, channels)), InputOptions(**options))


@pytest.mark.parametrize("turns", [-1, 0, 1, 2])
def test_a_thing_that_leans_clockwise_reaches_the_model_upright(turns):
    frame = to_frame(np.rot90(NOISE, -turns)).region((0, 0, 6, 6), 90 * turns)
    np.testing.assert_array_equal(step(6, 6).tensor(frame), NOISE)


def test_a_region_is_filled_where_it_leaves_the_frame():
    padded = step(9, 8, fill=77).tensor(to_frame(NOISE).region((-2, -1, 7, 7)))
    wanted = np.pad(NOISE, [(1, 1), (2, 1), (0, 0)], constant_values=77)
    np.testing.assert_array_equal(padded, wanted)
    away = to_frame(NOISE).region((50, 50, 60, 60), 45)
    assert (step(9, 8, fill=77).tensor(away) == 77).all()
    assert not step(9, 8).mask_to_frame(np.ones((8, 9)), away).any()
    assert away.crop((0, 0, 3, 3)).angle is None


def test_a_turned_region_is_antialiased():
    stripes = to_frame(np.tile(np.array([0, 255], "uint8"), (600, 300)))
    tensor = step(16, 16).tensor(stripes.region((150, 150, 450, 450), 20))
    np.testing.assert_allclose(tensor, 127.5, atol=12)


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("fit", ["stretch", "crop", "pad"])
@pytest.mark.parametrize("antialias", [True, False])
def test_points_boxes_and_masks_lead_back_to_what_the_model_saw(view, fit, antialias):
    image_input = step(200, 250, 1, fit=fit, antialias=antialias)
    for whole in (to_frame(SPOT), Frame(nv12(SPOT), "nv12", 500, 300)):
        frame = VIEWS[view](whole)
        bright = image_input.tensor(frame)[..., 0] / 255
        centres = np.dstack(np.meshgrid(np.arange(200), np.arange(250))) + 0.5
        centre = np.average(centres.reshape(-1, 2), 0, bright.ravel())
        np.testing.assert_allclose(image_input.points_to_frame(centre, frame), (285, 150), atol=0.3)

        inside = centres[bright > 0.5]
        (box,) = image_input.to_frame([*inside.min(0) - 0.5, *inside.max(0) + 0.5], frame)
        assert (box[:2] < (262, 132)).all()
        assert (box[2:] > (308, 168)).all()

        halved = bright.reshape(125, 2, 100, 2).mean((1, 3))
        for mask in (bright, halved, bright > 0.5, (halved > 0.5).astype("int64")):
            back = image_input.mask_to_frame(mask, frame)
            assert back.dtype == mask.dtype
            wrong = (back > 0.5) != (SPOT[..., 0] > 0)
            assert wrong.sum() < (260 if mask.dtype.kind == "i" else 150)  # its edge has 180 pixels


def test_a_mask_has_the_fill_where_the_model_did_not_look():
    frame, classes = to_frame(SPOT), np.full((7, 7), 70_000)
    back = step(50, 50, fit="crop").mask_to_frame(classes, frame, fill=-1)
    wanted = np.pad(np.full((300, 300), 70_000), [(0, 0), (100, 100)], constant_values=-1)
    np.testing.assert_array_equal(back, wanted)
    turned = step(50, 50).mask_to_frame(classes, frame.region((200, 100, 300, 200), 45))
    assert np.count_nonzero(turned) == pytest.approx(100 * 100, rel=0.02)


def test_points_are_not_cut_and_keep_their_shape():
    back = step(50, 50, fit="pad").points_to_frame(np.zeros((2, 17, 2)), to_frame(SPOT))
    np.testing.assert_allclose(back, np.broadcast_to((0, -100), (2, 17, 2)))
    assert step(50, 50).points_to_frame([], to_frame(SPOT)).shape == (0, 2)


def test_results_of_another_shape_are_refused():
    with pytest.raises(InvalidInput, match=r"points have a last axis of 2, .* \(17, 3\)"):
        step(8, 8).points_to_frame(np.zeros((17, 3)), to_frame(SPOT))
    with pytest.raises(InvalidInput, match=r"mask is rows of numbers, .* \(1, 8, 8\)"):
        step(8, 8).mask_to_frame(np.zeros((1, 8, 8)), to_frame(SPOT))
    with pytest.raises(InvalidInput, match=r"box is \(left, top"):
        to_frame(SPOT).region((1, 2, 3))
