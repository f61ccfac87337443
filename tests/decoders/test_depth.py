"""Images of more than 8 bits, sound images of unsupported kinds, and the types that `Image` gives."""

import io
import struct

import imagecodecs
import numpy as np
import PIL.Image
import pytest
import tifffile
import torch

from tests.samples import image_of
from tiercache import SampleError
from tiercache.decoders import Image
from tiercache_adapters.numpy import Loader
from tiercache_adapters.torch import ImageFolder

RAMP = np.arange(256, dtype=np.uint8).reshape(16, 16)
DEEP = RAMP.astype(np.uint16) * 257


def saved(array, kind, **options):
    PIL.Image.fromarray(array).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def as_tiff(array, **options):
    options = {"compression": "lzw", "photometric": "rgb" if array.shape[2:] == (3,) else "minisblack"} | options
    tifffile.imwrite(file := io.BytesIO(), array, **options)
    return file.getvalue()


def tiff_of(pixels, bands, bits, planes=1):
    """An uncompressed TIFF of one pixel, with its directory first."""
    tags = {256: 1, 257: 1, 258: bits, 259: 1, 262: 2 if bands == 3 else 1, 273: 134, 277: bands, 278: 1}
    tags |= {279: len(pixels), 284: planes}
    entries = b"".join(struct.pack("<HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4) + pixels


RAMPS = {
    "png": saved(DEEP, "PNG"),
    "tiff": saved(DEEP, "TIFF"),
    "big-endian tiff": saved(DEEP.astype(">u2"), "TIFF"),
    "compressed tiff": as_tiff(DEEP),
    "tiff whose white is zero": saved(65535 - DEEP, "TIFF", tiffinfo={262: 0}),
    "pgm": b"P5 16 16 65535\n" + DEEP.astype(">u2").tobytes(),
    "10-bit pgm": b"P5 16 16 1020\n" + (RAMP.astype(int) * 4).astype(">u2").tobytes(),
    "jpeg 2000": saved(DEEP, "JPEG2000"),
    "colour png": imagecodecs.png_encode(np.dstack([DEEP] * 3)),
    "colour tiff": as_tiff(np.dstack([DEEP] * 3)),
    "float tiff": saved(RAMP / np.float32(255), "TIFF"),
}


@pytest.mark.parametrize("name", RAMPS)
def test_deep_images_are_scaled_by_their_range(name):
    for options in ({}, {"mode": "L"}, {"size": 8}, {"size": 8, "interpolation": "nearest"}, {"max_side": 4}):
        difference = Image(**options)(RAMPS[name]).astype(int) - Image(**options)(saved(RAMP, "PNG"))
        assert not difference.any(), options


def test_twelve_bits_have_their_own_range():
    assert Image(mode="L")(tiff_of(b"\xff\xf0", 1, 12)).item() == 255


def test_cached_pixels_and_image_folders_are_scaled_too(make_node, store, prefix):
    node = make_node()
    store.put_many({f"{prefix}a/{number}.png": data for number, data in enumerate(RAMPS.values())})
    with Loader(node.dataset(prefix, "files"), len(RAMPS), decode={"data": Image(16, cache=True)}) as loader:
        for _ in range(2):
            assert all((batch["data"] == RAMP).all() for batch in loader)
        assert loader.report()["pixel_hit_rate"] == 1
    assert all((np.asarray(image) == RAMP[..., None]).all() for image, _ in ImageFolder(prefix))


@pytest.mark.parametrize(
    "values", [np.float32([[0, 3000]]), np.float32([[0, np.nan]]), np.int32([[0, 70000]]), np.int16([[-1000, 900]])]
)
def test_an_unknown_range_is_refused(values):
    with pytest.raises(SampleError, match="range from black to white is unknown"):
        Image()(as_tiff(values))


def test_class_numbers_are_not_scaled():
    classes = np.arange(21).reshape(3, 7)
    files = [saved(classes.astype(dtype), "TIFF") for dtype in ("<u2", ">u2", "i4", "f4")]
    files += [b"P5 7 3 20\n" + classes.astype("u1").tobytes(), b"P5 7 3 1000\n" + classes.astype(">u2").tobytes()]
    for data in files:
        assert Image(mode="P")(data)[0].tolist() == classes.tolist()
    with pytest.raises(SampleError, match="several 16-bit channels"):
        Image(mode="P")(imagecodecs.png_encode(np.dstack([classes.astype("u2")] * 3)))


UNSUPPORTED = {
    "JPEG XL": b"\0\0\0\x0cJXL \r\n\x87\n" + bytes(99),
    "SVG": b'<?xml version="1.0"?>\n<svg xmlns="http://www.w3.org/2000/svg"/>',
    "DICOM": bytes(128) + b"DICM" + bytes(99),
    "5 bands of 16-bit integers": tiff_of(bytes(10), 5, 16),
    "3 bands of 32-bit floats": as_tiff(np.zeros((4, 4, 3), np.float32)),
    "separate planes": tiff_of(bytes(6), 3, 16, planes=2),
    "12-bit JPEG": image_of(0).replace(b"\xff\xc0\x00\x11\x08", b"\xff\xc1\x00\x11\x0c"),
}


@pytest.mark.parametrize("name", UNSUPPORTED)
def test_an_unsupported_kind_is_named_and_not_called_damaged(name):
    with pytest.raises(SampleError, match=f"{name}.*does not support") as raised:
        list(Loader([{"x": UNSUPPORTED[name]}], 1, decode={"x": Image(8)}))
    assert "damage" not in str(raised.value)
    assert "skip" not in str(raised.value)


def test_a_cut_tiff_of_many_bands_is_damaged():
    with pytest.raises(SampleError, match="damaged"):
        Image()(tiff_of(bytes(10), 5, 16)[:-1])


@pytest.mark.parametrize("options", [{}, {"processes": 1}, {"cache": True}])
@pytest.mark.parametrize(
    ("output", "kind"), [("numpy", np.ndarray), ("tensor", torch.Tensor), ("pil", PIL.Image.Image)]
)
def test_output_is_what_a_call_and_a_transform_get(node, store, prefix, options, output, kind):
    def planes(image):
        assert isinstance(image, kind)
        return np.asarray(image).transpose(2, 0, 1) if output == "pil" else np.asarray(image)

    store.put(f"{prefix}0.jpg", data := image_of(0))
    assert np.array_equal(planes(Image(8, output=output)(data)), Image(8)(data))
    decode = {"data": Image(8, output=output, cache="cache" in options)}
    arguments = {"transform": lambda sample: planes(sample["data"]), "processes": options.get("processes", 0)}
    with Loader(node.dataset(prefix, "files"), 1, decode=decode, **arguments) as loader:
        assert np.array_equal([*loader, *loader], [[Image(8)(data)]] * 2)


def test_a_pillow_mask_keeps_its_numbers():
    mask = Image(mode="P", output="pil")(saved(RAMP, "PNG"))
    assert (mask.mode, np.asarray(mask).tolist()) == ("P", RAMP.tolist())
