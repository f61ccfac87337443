"""`Image`'s views, EXIF orientation, wider dtypes, HEIC and AVIF."""

import io
import pickle
import sys

import imagecodecs
import numpy as np
import PIL.features
import PIL.Image
import PIL.ImageOps
import pytest

from tests.decoders.test_depth import as_tiff
from tests.decoders.test_image_decoder import by_pillow, error, opened, palette_mask, photo, planes, saved
from tiercache.decoders import Image
from tiercache.errors import ConfigError, SampleError
from tiercache_adapters.numpy import Loader

CROP = {"size": 16, "crop": "random", "flip": True}
BANDS = np.random.default_rng(0).integers(0, 65536, (20, 30, 13), np.uint16)


def turned(image, orientation, kind="JPEG"):
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    return saved(image, kind, exif=exif)


def test_views_are_independent_crops_that_a_mask_follows():
    classes = np.random.default_rng(0).integers(0, 256, (60, 80), np.uint8)
    samples = [{"a": saved(classes, "PNG"), "b": palette_mask(classes), "c": saved(photo(60, 80))}] * 4
    decode = {"a": Image(**CROP, views=3, interpolation="nearest"), "b": Image(**CROP, views=3, mode="P")}
    (batch,) = Loader(samples, 4, decode=decode | {"c": Image(**CROP, views=3)})
    assert batch["a"].shape == batch["c"].shape == (4, 3, 3, 16, 16)
    assert np.array_equal(batch["a"][:, :, :1], batch["b"])
    assert len({view.tobytes() for sample in batch["c"] for view in sample}) == 12
    assert np.array_equal(next(iter(Loader(samples, 4, decode={"c": Image(**CROP)})))["c"], batch["c"][:, 0])


def test_each_view_of_a_jpeg_is_that_of_its_whole_pixels():
    data, decoder = saved(photo(90, 120)), Image(**CROP, views=2, scale=(0.05, 0.2))
    for seed in range(20):
        assert np.array_equal(decoder.decode(data, seed), decoder.decode(saved(opened(data), "BMP"), seed))
    assert [view.size for view in Image(**CROP, views=2, output="pil")(data)] == [(16, 16)] * 2


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_exif_turns_an_image_as_pillow_does(kind):
    for orientation in range(10):
        data = turned(photo(40, 56), orientation, kind)
        same = turned(photo(40, 56), orientation, "PNG") if kind == "TIFF" else data  # Pillow 10.0 turns a TIFF twice
        upright = PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(same))).convert("RGB")
        assert np.array_equal(Image(exif=True)(data), planes(upright))
        assert np.array_equal(Image(exif=True, dtype="uint16")(data), planes(upright))
        decoder = Image(**CROP, exif=True)
        assert error(decoder.decode(data, 1), by_pillow(decoder, upright, 1)) < 0.5
        assert np.array_equal(Image()(data), planes(opened(data)))


@pytest.mark.parametrize("shape", [(900, 1200), (901, 1203)])
def test_a_large_photograph_is_turned_too(shape):
    data = turned(photo(*shape, 2), 6)
    upright = PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(data)))
    assert error(Image(96, exif=True)(data), by_pillow(Image(96), upright, 0)) < 0.6


def test_a_mask_lines_up_with_the_upright_image():
    samples = [{"image": turned(photo(40, 56), 6), "mask": saved(np.zeros((56, 40), np.uint8), "PNG")}]
    assert list(Loader(samples, 1, decode={"image": Image(8, exif=True), "mask": Image(8, mode="P")}))
    with pytest.raises(SampleError, match="exif=True"):
        list(Loader(samples, 1, decode={"image": Image(8), "mask": Image(8, mode="P")}))


DEEP_FILES = {
    "interleaved": (as_tiff(BANDS, planarconfig="contig"), 13),
    "planes in tiles": (as_tiff(planes(BANDS), planarconfig="separate", tile=(16, 16), compression="zlib"), 13),
    "pages": (as_tiff(planes(BANDS), metadata=None), 13),
    "saved as it stood": (as_tiff(BANDS, byteorder=">"), 13),
    "rgb and infrared": (as_tiff(BANDS[..., :4], photometric="rgb", extrasamples=["unspecified"]), 4),
    "floats": (as_tiff(BANDS[..., :3].astype(np.float64)), 3),
    "grey tiff": (as_tiff(BANDS[..., 0]), 1),
    "grey png": (saved(BANDS[..., 0], "PNG"), 1),
    "colour png": (imagecodecs.png_encode(BANDS[..., :3].copy()), 3),
    "jpeg 2000": (imagecodecs.jpeg2k_encode(BANDS[..., :3].copy(), reversible=True), 3),
}


@pytest.mark.parametrize("name", DEEP_FILES)
def test_wider_dtypes_keep_every_band_and_bit(name):
    data, count = DEEP_FILES[name]
    for dtype in ("uint16", np.float32):
        result = pickle.loads(pickle.dumps(Image(dtype=dtype)))(data)
        assert result.dtype == dtype
        assert np.array_equal(result, planes(BANDS[..., :count]))
    with pytest.raises(SampleError, match="damaged"):
        Image(dtype="uint16")(data[: len(data) * 2 // 3])


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "nearest"])
def test_each_band_is_resized_as_pillow_resizes_floats(interpolation):
    for dtype, limit in (("float32", 0.1), ("uint16", 0.6)):
        decoder = Image(**CROP, interpolation=interpolation, dtype=dtype)
        expected = np.concatenate([by_pillow(decoder, PIL.Image.fromarray(np.float32(b)), 7) for b in planes(BANDS)])
        expected = expected.clip(0, 65535) if dtype == "uint16" else expected
        assert np.abs(decoder.decode(DEEP_FILES["interleaved"][0], 7) - expected).max() < limit


def test_modes_of_wider_dtypes():
    assert Image(8, mode="RGB", dtype="uint16")(DEEP_FILES["grey png"][0]).shape == (3, 8, 8)
    assert Image(8, mode="L", dtype="uint16")(DEEP_FILES["colour png"][0]).shape == (1, 8, 8)
    assert Image(mode="P", dtype="uint16")(saved(np.uint16([[0, 300]]), "PNG")).tolist() == [[[0, 300]]]
    assert Image(mode="P", dtype="uint16")(palette_mask(np.uint8([[0, 9]]))).tolist() == [[[0, 9]]]
    palette = palette_mask(np.uint8([[0, 9]]))
    assert np.array_equal(Image(dtype="float32")(palette), Image()(palette))
    with pytest.raises(SampleError, match="13 bands"):
        Image(mode="RGB", dtype="uint16")(DEEP_FILES["pages"][0])


@pytest.mark.parametrize("values", [np.int16([[-5, 900]]), np.float32([[0.5, 1]]), np.uint32([[0, 2**31]])])
def test_numbers_that_uint16_cannot_hold_are_refused(values):
    with pytest.raises(SampleError, match="do not fit in uint16: pass dtype='float32'"):
        Image(dtype="uint16")(as_tiff(values))
    assert np.array_equal(Image(dtype="float32")(as_tiff(values))[0], values)


def test_heic_needs_its_extra_and_leaves_pillow_alone(monkeypatch):
    pillow_heif = pytest.importorskip("pillow_heif")
    pillow_heif.from_pillow(image := photo(240, 320, 0)).save(file := io.BytesIO(), quality=95)
    data = file.getvalue()
    assert error(Image()(data), planes(image)) < 4
    assert "HEIF" not in PIL.Image.OPEN
    with pytest.raises(SampleError, match="damaged"):
        Image()(data[:-200])
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(ConfigError, match=r"tiercache\[heif\]"):
        Image()(data)


@pytest.mark.skipif("avif" not in PIL.features.get_supported_modules(), reason="this Pillow has no AVIF")
def test_avif():
    assert np.array_equal(Image()(data := saved(photo(40, 56), "AVIF")), planes(opened(data)))


@pytest.mark.parametrize(
    "options", [{"views": 0}, {"exif": "yes"}, {"dtype": "int8"}, {"dtype": "uint16", "output": "pil"}]
)
def test_bad_options_are_named(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        Image(**options)
