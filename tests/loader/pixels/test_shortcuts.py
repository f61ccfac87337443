"""Whichever way a crop is resized, it stays close to Pillow's."""

import numpy as np
import pytest

from tests.decoders.test_image_decoder import by_pillow, error, photo
from tiercache._decoders.images import shortcut
from tiercache.decoders import Image


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_ever_noisier_images_take_every_way(mode):
    decoder, heights = Image(96, "random", scale=(0.5, 1), flip=True, mode=mode), set()
    for noise in range(0, 44, 2):
        image = photo(150, 180, noise).convert(mode)
        pixels = np.atleast_3d(np.asarray(image))
        for seed in range(6):
            view = decoder.geometry.view(150, 180, seed)
            assert error(decoder.render(pixels, view, None), by_pillow(decoder, image, seed)) < 1.5, (noise, seed)
            resized = shortcut.resize(pixels, view)
            heights.add("none" if resized is None else "result's" if len(resized) == 96 else "crop's")
    assert heights == {"none", "result's", "crop's"}
