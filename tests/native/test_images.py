"""The C loops for images, on seeded random shapes."""

import hashlib
import io
import math
import random

import numpy as np
import PIL.Image
import pytest

from tiercache import _native
from tiercache._decoders.images import jpeg

pytestmark = pytest.mark.skipif(_native.compiled is None, reason="the C module is not built")


def random_resizes():
    """Return a digest of resizes of exactly allocated arrays, each of which is checked against Pillow."""
    rng, digest = random.Random(0), hashlib.sha256()
    for _ in range(400):
        height, width = (rng.choice([rng.randint(1, 6), rng.randint(1, 140)]) for _ in range(2))
        channels, is_cubic, is_mirrored = rng.choice([1, 3]), rng.random() < 0.4, rng.random() < 0.5
        values = np.frombuffer(rng.randbytes(height * width * channels), np.uint8)
        source = (values // 2 + 64 if is_cubic else values.copy()).reshape(height, width, channels)
        top, left = (rng.choice([0, rng.randrange(4 * side) / 8]) for side in (height, width))
        rows, columns = (rng.randint(math.ceil(side / 16), 100) for side in (height, width))
        target = np.empty((3, rows, columns), np.uint8)
        if rng.random() < 0.3:
            target = target.reshape(rows, columns, 3).transpose(2, 0, 1)
        axes = top, (height - top) / rows, left, (width - left) / columns
        _native.compiled.resize([(source, target, *axes, is_mirrored, is_cubic)])
        image = PIL.Image.fromarray(source[..., 0] if channels == 1 else source)
        expected = np.atleast_3d(image.resize((columns, rows), 2 + is_cubic, (left, top, width, height)))
        assert np.abs(expected[:, :: -1 if is_mirrored else 1].transpose(2, 0, 1) - target.astype(int)).max() <= 2
        digest.update(target.tobytes())
    return digest.hexdigest()


def random_jpeg_parts():
    """Return how many parts were decoded. Each equals Pillow's, unless its file was damaged."""
    rng, decoded = random.Random(0), 0
    for _ in range(150):
        size, mode, shrink = (rng.randint(4, 120), rng.randint(4, 120)), rng.choice(["RGB", "L"]), rng.choice([1, 2, 4])
        options = {"subsampling": rng.randrange(3), "restart_marker_rows": rng.randrange(2)}
        noise = PIL.Image.frombytes(mode, size, rng.randbytes(math.prod(size) * len(mode)))
        noise.save(file := io.BytesIO(), "JPEG", progressive=rng.random() < 0.2, **options)
        image, data = PIL.Image.open(file), file.getvalue()
        head = jpeg.header(data)
        image.draft(None, (size[0] // shrink, size[1] // shrink))
        if image.width != -(-size[0] // shrink):
            continue
        whole = np.atleast_3d(image)
        for _ in range(8):
            (top, bottom), (left, right) = (sorted(rng.sample(range(side + 1), 2)) for side in whole.shape[:2])
            box = head, range(top, bottom), range(left, right), shrink
            assert np.array_equal(jpeg.part(data, *box), whole[top:bottom, left:right])
            at = rng.randrange(len(data))
            assert jpeg.part(data[:at], *box) is None
            jpeg.part(data[:at] + rng.randbytes(1) + data[at + 1 :], *box)
            decoded += 1
        assert jpeg.part(data, head, range(1, len(whole) + 1), range(1), shrink) is None
    return decoded


def everything():
    return random_resizes(), random_jpeg_parts() > 1000


def test_the_loops_are_clean_under_the_sanitizers(sanitized):
    assert sanitized(everything) == str((random_resizes(), True))


def test_the_portable_loops_give_the_same_integers(sanitized):
    assert sanitized(random_resizes, "-DPORTABLE") == random_resizes()


@pytest.mark.parametrize("value", [0, 1, 127, 200, 255])
def test_a_flat_image_stays_flat(value):
    target = np.empty((1, 5, 5), np.uint8)
    for side in range(1, 161):
        source, ratio = np.full((side, side, 1), value, np.uint8), side / 5
        _native.compiled.resize([(source, target, 0, ratio, 0, ratio, False, side <= 80)])
        assert (target == value).all()


@pytest.mark.parametrize(
    "change",
    [
        {0: np.zeros((8, 8), np.uint8)},
        {0: np.zeros((8, 8, 2), np.uint8)},
        {0: np.zeros((8, 8, 3), np.uint16)},
        {0: np.zeros((8, 16, 3), np.uint8)[:, ::2]},
        {0: np.zeros((0, 8, 3), np.uint8)},
        {0: np.zeros((400, 8, 3), np.uint8), 3: 100},
        {1: np.broadcast_to(np.uint8(0), (3, 4, 4))},
        {2: -1},
        {2: 0.5},
        {3: math.nan},
        {5: 0},
    ],
)
def test_a_resize_that_does_not_fit_is_refused(change):
    good = np.zeros((8, 8, 3), np.uint8), np.zeros((3, 4, 4), np.uint8), 0, 2, 0, 2, False, False
    with pytest.raises(ValueError, match=r"do not fit|read-only"):
        _native.compiled.resize([good, tuple((dict(enumerate(good)) | change).values())])
