import colorsys
import io

import numpy as np
import torch
from PIL import Image

from tiercache_adapters.torch import Loader

EVERYTHING = {
    "size": (20, 24),
    "crop": "random",
    "flip": True,
    "brightness": 0.4,
    "contrast": 0.4,
    "saturation": 0.4,
    "hue": 0.1,
    "rotation": 30,
    "noise": 0.05,
    "mean": (0.485, 0.456, 0.406),
    "std": (0.229, 0.224, 0.225),
    "mask": "mask",
    "mask_fill": 255,
}


def pixels_of(seed, height=45, width=61, channels=3):
    """Sharp noise, on which any aliasing or shift shows."""
    return np.random.default_rng(seed).integers(0, 256, (channels, height, width), np.uint8)


def samples_of(count, height=45, width=61):
    return [
        {"image": pixels_of(n, height, width), "mask": pixels_of(~n % 999, height, width, 1)[0] % 21}
        for n in range(count)
    ]


def pillow_of(pixels):
    pixels = np.asarray(pixels)
    return Image.fromarray(pixels if pixels.ndim == 2 else pixels.transpose(1, 2, 0))


def planes_of(image):
    return np.atleast_3d(np.array(image)).transpose(2, 0, 1)


def file_of(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def photo_of(seed, width, height):
    """Smooth, so that JPEG decoders agree on it."""
    return pillow_of(pixels_of(seed, 3, 3)).resize((width, height), Image.Resampling.BICUBIC)


def awkward_files():
    """What a GPU's decoder is not given."""
    return [
        file_of(photo_of(1, 50, 40).convert("CMYK"), "JPEG"),
        file_of(photo_of(2, 33, 70)),
        file_of(photo_of(3, 41, 41).convert("P")),
        file_of(photo_of(4, 90, 30).convert("L")),
        file_of(photo_of(5, 30, 30), "JPEG") + b"a trailer",
    ]


def jpeg_files():
    return [
        file_of(photo_of(6, 120, 90), "JPEG"),
        file_of(photo_of(7, 83, 131), "JPEG", progressive=True),
        file_of(photo_of(8, 64, 64).convert("L"), "JPEG"),
        file_of(photo_of(9, 99, 70), "JPEG", subsampling=0),
    ]


def one_batch(samples, augment, **options):
    with Loader(samples, len(samples), augment={"image": augment}, **options) as loader:
        (batch,) = loader
    return batch


def furthest(ours, theirs):
    ours, theirs = np.asarray(ours.cpu() if isinstance(ours, torch.Tensor) else ours, float), np.asarray(theirs, float)
    assert ours.shape == theirs.shape
    return np.abs(ours - theirs).max()


def hue_shifted(pixels, turns):
    colours = (colorsys.rgb_to_hsv(*colour) for colour in pixels.reshape(3, -1).T.tolist())
    return np.array([colorsys.hsv_to_rgb((h + turns) % 1, s, v) for h, s, v in colours]).T.reshape(pixels.shape)
