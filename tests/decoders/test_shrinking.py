"""Large JPEGs are decoded at a reduced size only where the result stays close to Pillow's."""

import functools

import numpy as np
import PIL.Image
import PIL.ImageDraw
import pytest

from tests.decoders.test_image_decoder import by_pillow, error, opened, photo, planes, saved
from tiercache import _native
from tiercache._decoders.images import pixels
from tiercache.decoders import Image

HEIGHT, WIDTH = 901, 1203
needs_c = pytest.mark.skipif(_native.compiled is None, reason="the C module is not built")


def stripes(period):
    return np.tile((128 + 100 * np.cos(np.arange(WIDTH) * 2 * np.pi / period)).astype(np.uint8), (HEIGHT, 1))


def page():
    image = PIL.Image.new("L", (WIDTH, HEIGHT), 255)
    PIL.ImageDraw.Draw(image).text((0, 20), ("The quick brown fox jumps over the lazy dog. " * 6 + "\n") * 2)
    return np.vstack([np.asarray(image)[:20], *[np.asarray(image)[20:48]] * 32])[:HEIGHT]


@functools.cache
def smooth():
    return saved(photo(HEIGHT, WIDTH, 3))


def shrink_of(decoder, data):
    stored = pixels.stored_as(data, decoder.form)
    return pixels.shrink_of(data, stored, decoder.form, decoder.geometry, decoder.interpolation)


@needs_c
@pytest.mark.parametrize(
    ("decoder", "shrink"),
    [
        (Image(224), 2),
        (Image(96, resize=100, flip=True), 4),
        (Image(200, "random", scale=(0.9, 1), interpolation="bicubic", flip=True), 2),
        (Image(224, "random"), 1),
        (Image(300), 1),
        (Image(96, interpolation="nearest"), 1),
    ],
)
def test_a_photograph_shrinks_as_far_as_its_crops_allow(decoder, shrink):
    assert shrink_of(decoder, smooth()) == shrink
    assert error(decoder.decode(smooth(), 3), by_pillow(decoder, opened(smooth()), 3)) < 0.6


@pytest.mark.parametrize(
    "make",
    [page, lambda: photo(HEIGHT, WIDTH, 60), lambda: stripes(2.3), lambda: stripes(5), lambda: stripes(3.3).T.copy()],
)
def test_fine_detail_stays_close_to_pillows(make):
    picture = make()
    for quality in (50, 90):
        image = opened(data := saved(picture, quality=quality))
        for decoder in (Image(224), Image(100)):
            assert error(decoder(data), by_pillow(decoder, image, 0)) < 1.5
        small = Image(max_side=256)(data)
        assert error(small, planes(image.resize(small.shape[:0:-1], PIL.Image.BILINEAR))) < 1.5


@needs_c
def test_pillow_shrinks_alike_where_the_file_is_suspect():
    short = smooth()[:-200] + b"\xff\xd9"  # Pillow fills in the last blocks
    assert shrink_of(Image(224), short) == 2
    assert np.array_equal(Image(224)(short)[:, :200], Image(224)(smooth())[:, :200])


@pytest.mark.parametrize(
    "options",
    [
        {"size": 64, "crop": "random", "flip": True},
        {"size": 64, "interpolation": "bicubic"},
        {"size": (40, 90), "resize": 40, "mode": "L", "flip": True},
        {"max_side": 50},
    ],
)
def test_without_the_c_module_pillow_does_it_all(options, monkeypatch):
    data, decoder = saved(photo(150, 200, 30)), Image(**options)
    expected = [decoder.decode(data, seed) for seed in range(4)]
    monkeypatch.setattr(_native, "compiled", None)
    assert max(error(decoder.decode(data, seed), expected[seed]) for seed in range(4)) < 0.5
