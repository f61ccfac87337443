"""Why Pillow refused a file: damage, or a sound image of a kind that it does not read."""

import contextlib
import io
import re

import PIL.Image
from PIL import TiffImagePlugin as tiff

from tiercache._base.sample_errors import MisfitError
from tiercache._decoders.images.depth import needs_dtype
from tiercache._decoders.kinds import kind_of, refusal, unsupported
from tiercache.errors import SampleError

_DEEP_JPEG = re.compile(rb"\xff\xd8.{0,65536}?\xff[\xc1-\xc3]\x00[\x0b\x11]([\x0c\x10])", re.DOTALL)
_NUMBER_KINDS = {2: "signed integers", 3: "floats"}


def failure(data: bytes, error: Exception) -> SampleError:
    """Return the error to raise for one of Pillow's."""
    if isinstance(error, PIL.Image.DecompressionBombError | PIL.Image.DecompressionBombWarning):
        return MisfitError(f"{error} If the file is trusted, raise PIL.Image.MAX_IMAGE_PIXELS.")
    if not isinstance(error, PIL.UnidentifiedImageError):
        return SampleError(f"the image is cut short or damaged: {error}")
    if found := _DEEP_JPEG.match(data):
        return unsupported(f"a {found[1][0]}-bit JPEG image", "Image")
    if (kind := kind_of(data)) and "TIFF" in kind.name and (what := _whole_tiff(data)):
        return needs_dtype(what)
    problem = f"these {len(data)} bytes are not an image, or its header is damaged: they start with {data[:12]!r}"
    return refusal(data, "Image", problem)


def _whole_tiff(data: bytes) -> str | None:
    """Describe a TIFF whose directory can be read, and whose pixels are all there."""
    with contextlib.suppress(Exception):  # a damaged directory fails in many ways
        tags, file = tiff.ImageFileDirectory_v2(data[: 16 if data[2:3] == b"+" else 8]), io.BytesIO(data)
        file.seek(tags.next)
        tags.load(file)
        offsets = tags.get(tiff.STRIPOFFSETS) or tags[tiff.TILEOFFSETS]
        lengths = tags.get(tiff.STRIPBYTECOUNTS) or tags[tiff.TILEBYTECOUNTS]
        if tags[tiff.IMAGEWIDTH] and max(map(sum, zip(offsets, lengths, strict=True))) <= len(data):
            bands, compression = tags.get(tiff.SAMPLESPERPIXEL, 1), tags.get(tiff.COMPRESSION, 1)
            numbers = _NUMBER_KINDS.get(tags.get(tiff.SAMPLEFORMAT, (1,))[0], "integers")
            return (
                f"a TIFF image with {bands} band{'s' * (bands != 1)} of {tags[tiff.BITSPERSAMPLE][0]}-bit {numbers}"
                + ("" if compression in tiff.COMPRESSION_INFO else f" and compression {compression}")
            )
    return None
