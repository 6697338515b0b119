"""From a frame to a member's input: the field of view, resizing, and frames that are turned away."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFilter

from dermedge import Classifier, Verdict
from dermedge.inference.field import crop_to_field
from dermedge.inference.resizing import resize
from support import frame

PICTURE = frame("dotted", 3)[:200]


@given(st.integers(1, 1500), st.integers(1, 2500), st.sampled_from([112, 160, 224]))
def test_any_shape_resizes_as_pillows_bicubic_does(height, width, size):
    image = Image.fromarray(PICTURE).resize((width, height))
    assert np.abs(resize(np.asarray(image), size).astype(int) - image.resize((size, size))).mean() < 0.7


def test_views_resize_as_copies_do():
    large = np.tile(PICTURE, (5, 6, 1))
    for view in (large[..., ::-1], large[::-1, 100:], np.rot90(large), np.dstack([large, large])[..., :3]):
        assert np.abs(resize(view, 112).astype(int) - resize(view.copy(), 112)).max() <= 1


def test_a_white_frame_of_any_size_stays_white():
    assert (resize(np.full((70_000, 4, 3), 255, np.uint8), 112) == 255).all()


def through_a_dermoscope(picture, width):
    axis = np.linspace(-1, 1, len(picture))
    disc = picture * (np.hypot(axis, axis[:, None]) < 1)[..., None]
    return np.pad(disc, ((20, 20), ((width - len(picture)) // 2,) * 2, (0, 0))) + np.uint8(4)


def test_the_verdict_ignores_how_much_black_surrounds_the_field(bundle):
    classifier, picture = Classifier.load(bundle), frame("ringed", 11, 480).clip(0, 250)
    square, wide = (classifier.classify(through_a_dermoscope(picture, width)) for width in (520, 1400))
    assert square.label == wide.label == "ringed"
    assert square.probabilities == pytest.approx(wide.probabilities, abs=0.05)
    assert (crop_to_field(through_a_dermoscope(picture, 1400)).max(axis=2) < 40).mean() < 0.08


def test_bars_are_cut_off_but_a_black_lesion_is_no_vignette():
    picture = frame(size=480)
    picture[100:380, 100:380] = 0
    assert crop_to_field(picture).shape == picture.shape
    assert crop_to_field(np.pad(picture, ((0, 0), (200, 200), (0, 0)))).shape == pytest.approx((480, 480, 3), abs=14)


def spoiled(blur):
    """Out of focus or shaken, and then with a sensor's noise, which is sharp."""
    noise = np.random.default_rng(0).normal(0, 8, (480, 480, 3))
    return (blur(Image.fromarray(frame("dotted", size=480))) + noise).clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize(
    ("status", "rgb"),
    [
        ("dark", PICTURE // 8),
        ("dark", np.zeros((480, 640, 3), np.uint8)),
        ("overexposed", (PICTURE * 3.0).clip(0, 255).astype(np.uint8)),
        ("empty", np.full((480, 640, 3), (200, 160, 150), np.uint8)),
        ("empty", np.random.default_rng(0).normal(150, 20, (224, 224, 3)).astype(np.uint8)),
        ("empty", PICTURE[:1, :1]),
        ("dark", PICTURE // 3),
        ("blurred", spoiled(lambda image: image.filter(ImageFilter.GaussianBlur(12)))),
        ("blurred", spoiled(lambda image: image.resize((16, 480), Image.BOX).resize((480, 480)))),
        ("blurred", np.asarray(Image.fromarray(PICTURE).resize((24, 24)))),
        ("blurred", np.asarray(Image.fromarray(PICTURE).filter(ImageFilter.GaussianBlur(4)))),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("fast", [True, False])
def test_useless_frames_get_a_reason_and_no_diagnosis(bundle, fast, status, rgb):
    assert Classifier.load(bundle, fast=fast).classify(rgb) == Verdict(status, None, None, None)


def test_dark_skin_is_not_turned_away(bundle):
    assert Classifier.load(bundle).classify((frame("dotted", clinic=3) * 0.65).astype(np.uint8)).status == "ok"
