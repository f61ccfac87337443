"""From a file's bytes to the pixels of a view. Pillow is the reference for colours and for damage."""

import io

import numpy as np
import PIL.Image
from numpy.typing import NDArray

from tiercache._base.sample_errors import MisfitError
from tiercache._decoders.images import depth, jpeg, resample
from tiercache._decoders.images.failures import failure
from tiercache._decoders.images.geometry import Form, Geometry, View
from tiercache.errors import SampleError

Shape = tuple[int, int, int]

_VERSION = 2


def recipe(form: Form) -> str:
    """Return the cache's name for how `whole` makes pixels. Increase `_VERSION` with any change to those pixels."""
    is_nearest = form.is_nearest and (form.max_side is not None or form.mode == "L")
    return f"pixels {_VERSION} {form._replace(is_nearest=is_nearest)} {PIL.__version__} {jpeg.DECODER_VERSION}"


def read(data: bytes, geometry: Geometry, seed: int, form: Form, interpolation: str) -> tuple[NDArray[np.uint8], View]:
    """The pixels of `whole`, and their view. Rows below the view may be missing."""
    head = _ordinary_header(data, form)
    if head is not None and form.sides(head.height, head.width) == (head.height, head.width):
        view = geometry.view(head.height, head.width, seed)
        pixels = jpeg.top_rows(data, head, resample.reach(view.rows, interpolation)[1])
        if pixels is not None:
            return pixels, view
        pixels = _with_pillow(data, form)
    else:
        pixels = whole(data, form)
    return pixels, geometry.view(pixels.shape[0], pixels.shape[1], seed)


def whole(data: bytes, form: Form) -> NDArray[np.uint8]:
    """The image as [H, W, C]. Grey has one channel."""
    head = _ordinary_header(data, form)
    pixels = None if head is None else jpeg.top_rows(data, head, head.height)
    if pixels is None:
        pixels = _with_pillow(data, form)
    return resample.reduced(pixels, form.sides(*pixels.shape[:2]), form.is_nearest)


def shape_of(data: bytes, form: Form) -> Shape | None:
    """The shape that the file's header promises for `whole`, or None where Pillow refuses the header."""
    if head := _ordinary_header(data, form):
        return *form.sides(head.height, head.width), head.channels
    try:
        with PIL.Image.open(io.BytesIO(data)) as image:
            is_single = form.mode in ("L", "P") or image.mode == "L" or depth.is_deep_grey(image)
            channels = 1 if is_single else 3 if form.mode else len(image.getbands())
            return (*form.sides(image.height, image.width), channels) if image.height and image.width else None
    except Exception:  # Pillow's readers report damage with many unrelated types
        return None


def _ordinary_header(data: bytes, form: Form) -> jpeg.Header | None:
    head, limit = jpeg.header(data), PIL.Image.MAX_IMAGE_PIXELS
    if head is None or (head.channels == 3 and form.mode not in ("RGB", None)):
        return None
    return head if limit is None or head.height * head.width <= limit else None


def _with_pillow(data: bytes, form: Form) -> NDArray[np.uint8]:
    try:
        with PIL.Image.open(io.BytesIO(data)) as image:
            depth.check_planes(image)
            return np.atleast_3d(_convert(image, form.mode, form.is_nearest))
    except (SampleError, MemoryError):
        raise
    except Exception as error:  # Pillow's readers report damage with many unrelated types
        raise failure(data, error) from error


def _convert(image: PIL.Image.Image, mode: str | None, is_nearest: bool) -> NDArray[np.uint8]:
    if mode is None:
        return _as_stored(image)
    if mode == "P" or (mode == "L" and is_nearest and image.getbands()[0] in ("P", "I", "F")):
        return _class_numbers(depth.unscaled(image))
    image = depth.eight_bits(image)
    image.load()
    if image.mode not in (mode, "L"):
        # Alpha is dropped anyway, and Pillow would warn about dropping a palette's.
        image.info.pop("transparency", None)
        image = image.convert(mode)
    return np.asarray(image)


def _as_stored(image: PIL.Image.Image) -> NDArray[np.uint8]:
    image.load()
    values = np.asarray(image)
    if values.dtype == np.uint8:
        return values
    low, high = values.min(), values.max()
    if not 0 <= low <= high <= 255 or (values.dtype.kind == "f" and (values % 1).any()):
        raise MisfitError(
            f"the values, from {low} to {high}, do not fit in uint8: decode a mask with your own function, "
            "and a picture with mode='RGB', or with mode='L' and the default interpolation"
        )
    return values.astype(np.uint8)


def _class_numbers(image: PIL.Image.Image) -> NDArray[np.uint8]:
    values = np.atleast_3d(_as_stored(image))
    if values.shape[2] >= 3 and (values[..., 1:3] != values[..., :1]).any():
        raise MisfitError(
            f"the mask holds {image.mode} colours, not class numbers: "
            "use mode='RGB' with interpolation='nearest', and map the colours in a transform"
        )
    return values[..., :1]
