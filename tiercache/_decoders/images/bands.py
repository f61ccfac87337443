"""Reading the numbers that an image holds, in all of its bands, for `dtype="uint16"` and `"float32"`.

Pillow has no mode for several bands of more than 8 bits, and silently drops bits and bands. Other libraries read those.
"""

import io
import math
from typing import Any

import numpy as np
import PIL.Image
from numpy.typing import NDArray
from PIL import TiffImagePlugin as tiff

from tiercache._base.extras import require
from tiercache._base.sample_errors import MisfitError
from tiercache._decoders.images import depth, files
from tiercache._decoders.images.geometry import Form
from tiercache._decoders.kinds import unsupported

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def read(data: bytes, form: Form) -> NDArray[Any]:
    """Return the image as [H, W, C] in the form's dtype, without scaling."""
    values, has_alpha = _stored(data, form)
    if form.mode and has_alpha:
        values = values[..., :-1]
    if form.mode and (bands := values.shape[2]) != 1:
        if bands != 3 or form.mode == "P":
            raise MisfitError(f"the image has {bands} bands, which mode={form.mode!r} cannot give: leave mode out")
        if form.mode == "L":
            grey = (values @ _LUMA)[..., None]
            values = grey if values.dtype.kind == "f" else grey.round()
    return depth.exactly(values, np.dtype(form.dtype))


def _stored(data: bytes, form: Form) -> tuple[NDArray[Any], bool]:
    """Return the values, and whether the last band is known to be alpha."""
    if files.is_tiff(data) and not _is_plain_tiff(data):
        return _tiff(data), False
    with files.opened(data) as image:
        has_alpha = image.getbands()[-1] == "A"
        if image.format == "JPEG2000" or depth.is_deep_colour(image):
            if image.format not in ("PNG", "JPEG2000"):
                raise unsupported(f"a {image.format} image of 16-bit colour", "Image")
            codecs = require("imagecodecs", "tiff")
            values = codecs.png_decode(data) if image.format == "PNG" else codecs.jpeg2k_decode(data)
        elif image.mode in ("CMYK", "YCbCr", "LAB") or (image.mode in ("P", "PA") and not form.keeps_indices):
            image.info.pop("transparency", None)
            values, has_alpha = np.asarray(image.convert("RGB")), False
        else:
            values = np.asarray(depth.unscaled(image))
        return files.upright(np.atleast_3d(values), files.orientation(image, form)), has_alpha


def _is_plain_tiff(data: bytes) -> bool:
    """Say whether Pillow reads every bit of a TIFF."""
    try:
        with tiff.TiffImageFile(io.BytesIO(data)) as image:
            bits, kind = image.tag_v2.get(tiff.BITSPERSAMPLE, (1,))[0], image.tag_v2.get(tiff.SAMPLEFORMAT, (1,))[0]
            is_kept = (bits <= 8 and kind == 1) or image.mode == "F" or image.mode.startswith("I;16")
            has_all_bands = image.tag_v2.get(tiff.SAMPLESPERPIXEL, 1) == len(image.getbands())
            return is_kept and has_all_bands and not image.is_animated
    except Exception:  # Pillow's readers refuse with many unrelated types
        return False


def _tiff(data: bytes) -> NDArray[Any]:
    """Return a TIFF's first image. Its bands may be interleaved, in planes, or on pages of one size."""
    with require("tifffile", "tiff").TiffFile(io.BytesIO(data)) as file:
        series, limit = file.series[0], PIL.Image.MAX_IMAGE_PIXELS
        if limit and math.prod(series.shape) > 8 * limit:  # as many values as Pillow allows with four bands
            raise PIL.Image.DecompressionBombError(f"The shape {series.shape} could be a decompression bomb.")
        if len(series.shape) not in (2, 3) or series.dtype.kind not in "biuf":
            raise unsupported(f"a TIFF image of {series.dtype} with the axes {series.axes}", "Image")
        ends = (map(sum, zip(page.dataoffsets, page.databytecounts, strict=True)) for page in series if page)
        link_at, link_bytes = file.pages.next_page_offset or 0, file.tiff.offsetsize  # the last page links to none
        if max(map(max, ends)) > len(data) or data[link_at : link_at + link_bytes] != bytes(link_bytes):
            raise EOFError("its pixels or pages end after the file does")
        values = series.asarray(maxworkers=1)
        # An array that was saved as it stood has no names for its axes, so the shorter end holds the bands.
        is_last = series.axes[-1] == "S" or (series.axes[0] == "Q" and values.shape[-1] < len(values))
        values = np.atleast_3d(values) if values.ndim == 2 or is_last else values.transpose(1, 2, 0)
        return files.upright(values, series.keyframe.tags.valueof(files.ORIENTATION))  # as Pillow does for any TIFF
