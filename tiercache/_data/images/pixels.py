"""From a file's bytes to the pixels of a view. Pillow is the reference for colours and for damage."""

import io

import numpy as np
import PIL.Image
from numpy.typing import NDArray

from tiercache._data.images import jpeg, resample
from tiercache._data.images.geometry import Geometry, View
from tiercache.errors import SampleError


def read(
    data: bytes, geometry: Geometry, seed: int, mode: str | None, interpolation: str
) -> tuple[NDArray[np.uint8], View]:
    """The image as [H, W, C], and its view. Rows below the view may be missing, and grey has one channel."""
    head = jpeg.header(data)
    limit = PIL.Image.MAX_IMAGE_PIXELS
    if (
        head is not None
        and (head.channels == 1 or mode in ("RGB", None))
        and (limit is None or head.height * head.width <= limit)
    ):
        view = geometry.view(head.height, head.width, seed)
        pixels = jpeg.top_rows(data, head, resample.reach(view.rows, interpolation)[1])
        if pixels is not None:
            return pixels, view
    pixels = _with_pillow(data, mode, interpolation)
    return pixels, geometry.view(pixels.shape[0], pixels.shape[1], seed)


def _with_pillow(data: bytes, mode: str | None, interpolation: str) -> NDArray[np.uint8]:
    try:
        with PIL.Image.open(io.BytesIO(data)) as image:
            image.load()
            return np.atleast_3d(_convert(image, mode, interpolation))
    except (SampleError, MemoryError):
        raise
    except PIL.UnidentifiedImageError as error:
        raise SampleError(
            f"these {len(data)} bytes are not an image, or its header is damaged: they start with {bytes(data[:12])!r}"
        ) from error
    except (PIL.Image.DecompressionBombError, PIL.Image.DecompressionBombWarning) as error:
        raise SampleError(f"{error} If the file is trusted, raise PIL.Image.MAX_IMAGE_PIXELS.") from error
    except Exception as error:  # Pillow's readers report damage with many unrelated types
        raise SampleError(f"the image is cut short or damaged: {error}") from error


def _convert(image: PIL.Image.Image, mode: str | None, interpolation: str) -> NDArray[np.uint8]:
    if mode is None or mode == "P":
        return _as_stored(image) if mode is None else _class_numbers(image)
    if mode == "L" and interpolation == "nearest" and image.getbands()[0] in ("P", "I", "F"):
        return _class_numbers(image)
    if image.mode not in (mode, "L"):
        # Alpha is dropped anyway, and Pillow would warn about dropping a palette's.
        image.info.pop("transparency", None)
        image = image.convert(mode)
    return np.asarray(image)


def _as_stored(image: PIL.Image.Image) -> NDArray[np.uint8]:
    values = np.asarray(image)
    if values.dtype == np.uint8:
        return values
    low, high = values.min(), values.max()
    if not 0 <= low <= high <= 255 or (values.dtype.kind == "f" and (values % 1).any()):
        raise SampleError(
            f"the mask's values, from {low} to {high}, do not fit in uint8: decode it with your own function"
        )
    return values.astype(np.uint8)


def _class_numbers(image: PIL.Image.Image) -> NDArray[np.uint8]:
    values = np.atleast_3d(_as_stored(image))
    if values.shape[2] >= 3 and (values[..., 1:3] != values[..., :1]).any():
        raise SampleError(
            f"the mask holds {image.mode} colours, not class numbers: "
            "use mode='RGB' with interpolation='nearest', and map the colours in a transform"
        )
    return values[..., :1]
