"""Opening an image file with Pillow, and turning it as its EXIF data says."""

import contextlib
import io
from collections.abc import Iterator
from typing import Any

import numpy as np
import PIL.features
import PIL.Image
from numpy.typing import NDArray

from tiercache._base.extras import MissingExtraError, require
from tiercache._decoders.images.failures import failure
from tiercache._decoders.images.geometry import Form
from tiercache._decoders.kinds import kind_of
from tiercache.errors import ConfigError, SampleError

ORIENTATION = 0x0112
SIDEWAYS = (5, 6, 7, 8)
_UPSIDE_DOWN, _MIRRORED = (3, 4, 7, 8), (2, 3, 6, 7)


def _kind(data: bytes) -> str:
    return kind.name if (kind := kind_of(data)) else ""


def is_tiff(data: bytes) -> bool:
    return "TIFF" in _kind(data)


def opened(data: bytes) -> PIL.Image.Image:
    """Open an image. HEIC's reader is called directly, since registering it would change the user's Pillow."""
    kind = _kind(data) if data[4:8] == b"ftyp" else ""
    if "AVIF" in kind and "avif" not in PIL.features.get_supported_modules() and "AVIF" not in PIL.Image.OPEN:
        raise MissingExtraError("AVIF images need a newer Pillow: pip install 'tiercache[heif]'")
    if "HEIC" not in kind:
        return PIL.Image.open(io.BytesIO(data))
    image: PIL.Image.Image = require("pillow_heif", "heif").HeifImageFile(io.BytesIO(data))
    if PIL.Image.MAX_IMAGE_PIXELS and image.width * image.height > 2 * PIL.Image.MAX_IMAGE_PIXELS:
        raise PIL.Image.DecompressionBombError(f"The size {image.size} could be a decompression bomb.")
    return image


@contextlib.contextmanager
def named_failures(data: bytes) -> Iterator[None]:
    """Raise `SampleError` for whatever a reader of these bytes raises."""
    try:
        yield
    except (SampleError, ConfigError, MemoryError):
        raise
    except Exception as error:  # the readers report damage with many unrelated types
        raise failure(data, error) from error


def orientation(image: PIL.Image.Image, form: Form) -> int | None:
    """Return the EXIF orientation that is still to be applied, if any. The readers of TIFF and HEIC apply their own."""
    if form.exif and image.format not in ("TIFF", "HEIF"):
        with contextlib.suppress(Exception):  # viewers show an image with damaged EXIF data as it is stored
            if (value := image.getexif().get(ORIENTATION, 1)) in range(2, 9):
                return int(value)
    return None


def upright(pixels: NDArray[Any], orientation: int | None) -> NDArray[Any]:
    """Return [H, W, C] as an image of this orientation is shown."""
    if orientation not in range(2, 9):
        return pixels
    # As single items, pixels move several times faster than as rows of three values.
    items = np.ascontiguousarray(pixels).view(f"V{pixels.shape[2] * pixels.itemsize}")
    items = items.transpose(1, 0, 2) if orientation in SIDEWAYS else items
    turned = items[:: -1 if orientation in _UPSIDE_DOWN else 1, :: -1 if orientation in _MIRRORED else 1]
    return turned.copy().view(pixels.dtype)
