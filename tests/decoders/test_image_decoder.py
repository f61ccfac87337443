"""The image decoder, against Pillow and torchvision's rules."""

import io
import pickle
import random
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import PIL.Image
import pytest

from tiercache._decoders.images.geometry import Draws
from tiercache.decoders import Image
from tiercache.errors import ConfigError, SampleError

CORPUS = Path(__file__).parents[3] / "shared" / "corpus"


def photo(height, width, noise=8):
    rng = np.random.default_rng(height * width)
    smooth = PIL.Image.fromarray(rng.integers(0, 256, (9, 12, 3), np.uint8)).resize((width, height))
    grain = rng.standard_normal((height, width, 1), np.float32) * noise
    return PIL.Image.fromarray((np.asarray(smooth) + grain).clip(0, 255).astype(np.uint8))


def saved(image, kind="JPEG", **options):
    file = io.BytesIO()
    (PIL.Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, kind, **options)
    return file.getvalue()


def opened(data, mode="RGB"):
    return PIL.Image.open(io.BytesIO(data)).convert(mode)


def planes(image):
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def by_pillow(decoder, image, seed):
    """What Pillow makes of the decoder's own choice of crop."""
    rows, columns, mirrored = decoder.geometry.view(image.height, image.width, seed)
    image = image.crop((columns.start, rows.start, columns.start + columns.length, rows.start + rows.length))
    image = image.resize((columns.resized, rows.resized), PIL.Image.Resampling[decoder.interpolation.upper()])
    result = planes(image)[:, rows.offset :, columns.offset :][:, : rows.kept, : columns.kept]
    return result[..., ::-1] if mirrored else result


def error(result, expected):
    assert (result.shape, result.dtype) == (expected.shape, np.uint8)
    return np.abs(result.astype(np.int16) - expected).mean()


def palette_mask(classes):
    image = PIL.Image.fromarray(classes)
    image.putpalette(random.Random(0).randbytes(768))
    return saved(image, "PNG")


@pytest.mark.parametrize("noise", [0, 12, 20, 200])
@pytest.mark.parametrize("shape", [(375, 500), (301, 233), (32, 32), (1, 1), (3, 90)])
def test_crops_are_close_to_pillows(shape, noise):
    data = saved(photo(*shape, noise), quality=95)
    image = opened(data)
    for decoder, seeds, limit in [
        (Image(224, "random", flip=True), 8, 0.5),
        (Image((37, 90), "random", flip=True), 2, 0.5),
        (Image(224, "random", flip=True, interpolation="bicubic"), 2, 0.5),
        (Image(64, "random", resize=80, flip=True), 2, 0.5),
        (Image(224, resize=256), 1, 0.5),
        (Image(1), 1, 0.5),
    ]:
        for seed in range(seeds):
            assert error(decoder.decode(data, seed), by_pillow(decoder, image, seed)) < limit, (
                decoder,
                seed,
            )


def test_large_images_are_close_to_pillows():
    data = saved(photo(2000, 3000, 40))
    image = opened(data)
    for decoder in (Image(224, interpolation="bicubic"), Image(224, "random")):
        assert error(decoder.decode(data, 1), by_pillow(decoder, image, 1)) < 0.6


@pytest.mark.parametrize("period", [2, 3.3, 5, 10])
def test_fine_stripes_are_close_to_pillows(period):
    wave = (128 + 120 * np.cos(np.arange(400) * 2 * np.pi / period)).astype(np.uint8)
    decoder = Image(224, "random")
    for pixels in (np.tile(wave, (400, 1)), np.tile(wave, (400, 1)).T):
        data = saved(pixels, "BMP")
        for seed in range(8):
            assert error(decoder.decode(data, seed), by_pillow(decoder, opened(data), seed)) < 0.5


@pytest.mark.skipif(not CORPUS.is_dir(), reason="needs the corpus of real files")
def test_real_files_give_what_pillow_gives():
    decoder = Image(224, "random", flip=True)
    for path in [*CORPUS.glob("exif/*.jpg"), *CORPUS.glob("png/*.png")]:
        data = path.read_bytes()
        assert error(Image()(data), planes(opened(data))) < 0.1, path
        assert error(decoder.decode(data, 5), by_pillow(decoder, opened(data), 5)) < 0.5, path


@pytest.mark.parametrize(
    ("decoder", "shape", "resized", "corner"),
    [
        (Image(224, resize=256), (375, 500), (256, 341), (16, 58)),
        (Image(224, resize=256), (500, 373), (343, 256), (60, 16)),
        (Image(224), (333, 500), (224, 336), (0, 56)),
        (Image((20, 60)), (100, 100), (60, 60), (20, 0)),
        (Image(resize=50), (100, 151), (50, 75), (0, 0)),
        (Image(resize=(50, 20)), (100, 151), (50, 20), (0, 0)),
        (Image((40, 65), resize=40), (80, 100), (40, 50), (0, -7)),
    ],
)
def test_centre_crops_round_as_torchvision_does(decoder, shape, resized, corner):
    image = photo(*shape, 60)
    (top, left), (height, width) = corner, decoder.geometry.size or resized
    expected = image.resize(resized[::-1], PIL.Image.BILINEAR).crop((left, top, left + width, top + height))
    assert error(decoder(saved(image, "BMP")), planes(expected)) < 0.5


def test_random_choices_never_change():
    draws = Draws(0)
    assert [draws.bits(), draws.bits()] == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]
    views = [Image(224, "random", flip=True).geometry.view(375, 500, seed) for seed in (0, 3, 2**64 - 1)]
    assert [(*rows[:2], *columns[:2], mirrored) for rows, columns, mirrored in views] == [
        (32, 343, 25, 261, True),
        (1, 357, 25, 381, False),
        (79, 280, 174, 316, True),
    ]
    rows, columns, _ = Image(224, "random", resize=256).geometry.view(375, 500, 7)
    assert (rows.offset, columns.offset) == (0, 106)


def test_random_crops_keep_to_their_scale_and_ratio():
    geometry = Image(224, "random", scale=(0.2, 0.5), flip=True).geometry
    views = [geometry.view(600, 800, seed) for seed in range(1000)]
    areas = [rows.length * columns.length / (600 * 800) for rows, columns, _ in views]
    ratios = [columns.length / rows.length for rows, columns, _ in views]
    assert (min(areas), max(areas)) == pytest.approx((0.2, 0.5), abs=0.01)
    assert (min(ratios), max(ratios)) == pytest.approx((3 / 4, 4 / 3), abs=0.01)
    assert 450 < sum(view.mirrored for view in views) < 550
    rows, columns, _ = geometry.view(30, 1000, 0)
    assert (rows[:2], columns[:2]) == ((0, 30), (480, 40))


def test_calls_draw_from_the_random_module():
    data, decoder = saved(photo(60, 80)), Image(16, "random")
    random.seed(1)
    first, second = decoder(data), decoder(data)
    random.seed(1)
    assert np.array_equal(decoder(data), first)
    assert not np.array_equal(first, second)


@pytest.mark.parametrize("options", [{"mode": "P"}, {"mode": None}, {"mode": "L", "interpolation": "nearest"}])
def test_masks_keep_their_class_numbers(options):
    classes = np.random.default_rng(0).integers(0, 256, (75, 100), np.uint8)
    for data in (palette_mask(classes), saved(classes, "PNG"), saved(classes.astype(np.uint16), "PNG")):
        for geometry in ({"size": 42, "crop": "random"}, {"size": 90}, {}):
            mask = Image(**geometry, flip=True, **options)
            picture = Image(**geometry, flip=True, interpolation="nearest")
            for seed in range(10):
                expected = by_pillow(picture, PIL.Image.fromarray(classes), seed)
                assert np.array_equal(mask.decode(data, seed), expected)
    with pytest.raises(SampleError, match="to 300, do not fit"):
        Image(**options)(saved(np.array([[0, 300]], np.uint16), "PNG"))


def test_colours_are_not_class_numbers():
    data = saved(photo(8, 8).convert("RGBA"), "PNG")
    assert Image(mode=None)(data).shape == (4, 8, 8)
    with pytest.raises(SampleError, match="colours, not class numbers"):
        Image(mode="P")(data)
    assert Image(mode="P")(saved(np.array([[False, True]]), "PNG")).tolist() == [[[0, 1]]]


def unusual_files():
    image = photo(70, 93)
    cmyk, plain = saved(image.convert("CMYK")), saved(image)
    transform_at = cmyk.index(b"Adobe") + 11
    rotated = PIL.Image.Exif()
    rotated[0x0112] = 6
    return {
        "cmyk": cmyk,
        "ycck": cmyk[:transform_at] + b"\x02" + cmyk[transform_at + 1 :],
        "grey": saved(image.convert("L")),
        "progressive": saved(image, progressive=True),
        "full colour": saved(image, subsampling=0),
        "restarts": saved(image, restart_marker_blocks=2),
        "exif": saved(image, exif=rotated),
        "trailer": plain + b"\xff\xd8 and more",
        "stray bytes": plain.replace(b"\xff\xdb", b"\x00\x00\xff\xdb", 1),
        "palette": saved(image.convert("P"), "PNG", transparency=3),
        "rgba": saved(image.convert("RGBA"), "PNG"),
        "1 bit": saved(image.convert("1"), "PNG"),
    }


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_unusual_files_give_what_pillow_gives(mode):
    decoder = Image(32, "random", scale=(0.08, 0.3), mode=mode)
    for name, data in unusual_files().items():
        assert error(Image(mode=mode)(data), planes(opened(data, mode))) < 0.1, name
        for seed in range(4):
            assert error(decoder.decode(data, seed), by_pillow(decoder, opened(data, mode), seed)) < 0.5, name


def test_stopping_at_the_crops_last_row_changes_nothing():
    data = saved(np.random.default_rng(0).integers(0, 256, (80, 24, 3), np.uint8))
    whole, decoder = PIL.Image.fromarray(Image()(data).transpose(1, 2, 0)), Image(24, "random", resize=24)
    for seed in range(200):
        assert np.array_equal(decoder.decode(data, seed), by_pillow(decoder, whole, seed))


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"kind": "PNG"}])
def test_cut_files_raise_wherever_the_crop_lies(options):
    # The comment holds an end marker, as an embedded thumbnail does.
    data = saved(photo(400, 40), comment=b"\xff\xd9", **options)
    for length in (0, 1, 3, 30, 170, len(data) // 2, len(data) - 100):
        for seed in range(4):
            with pytest.raises(SampleError, match="damaged"):
                Image(16, "random", resize=16).decode(data[:length], seed)


def test_damaged_files_raise_exactly_where_pillow_does():
    data, decoder, rng = saved(photo(200, 40)), Image(16), random.Random(0)
    for _ in range(500):
        at = rng.randrange(len(data) - 2)
        damaged = data[:at] + bytes([rng.choice([0xFF, 0]), rng.randrange(256)]) + data[at + 2 :]
        try:
            opened(damaged)
        except (OSError, SyntaxError, ValueError):
            with pytest.raises(SampleError):
                decoder(damaged)
        else:
            decoder(damaged)


def test_decompression_bombs_are_refused():
    data = bytearray(saved(photo(16, 16)))
    struct.pack_into(">HH", data, data.index(b"\xff\xc0") + 5, 60000, 60000)
    with pytest.raises(SampleError, match="decompression bomb"):
        Image(8)(bytes(data))


@pytest.mark.parametrize(
    "options",
    [
        {"size": 0},
        {"size": 2.5},
        {"size": True},
        {"size": (1, 2, 3)},
        {"crop": "centre"},
        {"crop": "random"},
        {"resize": 100, "size": 224},
        {"scale": (0.9, 0.1)},
        {"scale": 0.5},
        {"flip": 0.5},
        {"interpolation": "lanczos"},
        {"mode": "BGR"},
    ],
)
def test_bad_options_are_named(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        Image(**options)


def test_layouts():
    assert Image((4, 6)).layout() == ((3, 4, 6), np.uint8)
    assert Image(resize=(4, 6), mode="P").layout() == ((1, 4, 6), np.uint8)
    assert Image().layout() is Image(resize=4).layout() is Image(4, mode=None).layout() is None


def test_threads_fill_a_batch_through_a_pickled_decoder():
    data, decoder = saved(photo(120, 160)), Image(48, "random", flip=True)
    copy, batch = pickle.loads(pickle.dumps(decoder)), np.zeros((64, 3, 48, 48), np.uint8)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda seed: copy.decode(data, seed, batch[seed]), range(64)))
    assert np.array_equal(batch, [decoder.decode(data, seed) for seed in range(64)])


def test_importing_loads_no_codec():
    code = "import sys, tiercache.decoders; assert not {'PIL', 'torch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], check=True)
