"""Images of more than 8 bits a value. Pillow's `convert` clips those, which makes them white or black."""

from typing import Any

import numpy as np
import PIL.Image
from numpy.typing import NDArray
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION, PLANAR_CONFIGURATION, SAMPLEFORMAT

from tiercache._base.sample_errors import MisfitError
from tiercache._decoders.kinds import unsupported

_WHITE_IS_ZERO, _SIGNED, _SEPARATE_PLANES = 0, 2, 2
_HALF_STEP = 0.5 / 255


def is_deep_grey(image: PIL.Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _tags(image: PIL.Image.Image) -> Any:
    return getattr(image, "tag_v2", {})


def _stored_as(image: PIL.Image.Image) -> tuple[str, tuple[Any, ...]]:
    """Return Pillow's codec and its arguments, which it forgets once it has loaded the image."""
    codec, _, _, arguments = (getattr(image, "tile", None) or [("", None, None, "")])[0]
    return codec, arguments if isinstance(arguments, tuple) else (arguments,)


def needs_dtype(what: str) -> MisfitError:
    return MisfitError(
        f"it is {what}, which decoders.Image does not support as uint8: "
        "pass dtype='uint16' or 'float32', which keep every band and bit"
    )


def check_planes(image: PIL.Image.Image) -> None:
    """Refuse the TIFF whose 16-bit planes Pillow would read as 8-bit ones. Call it before loading."""
    is_planar = _tags(image).get(PLANAR_CONFIGURATION) == _SEPARATE_PLANES and len(image.getbands()) > 1
    if is_planar and _tags(image).get(BITSPERSAMPLE, (8,))[0] > 8 and _stored_as(image)[0] == "raw":
        raise needs_dtype("a TIFF image of 16-bit colour in separate planes")


def eight_bits(image: PIL.Image.Image) -> PIL.Image.Image:
    """Return the image scaled to 8 bits by the range of its type, or raise where that range is not known."""
    tags = _tags(image)
    is_signed = tags.get(SAMPLEFORMAT, (1,))[0] == _SIGNED
    if not (is_deep_grey(image) or is_signed):
        return image
    values, bits = np.asarray(image), tags.get(BITSPERSAMPLE, (16,))[0]
    if image.mode == "F" and values.min() >= -_HALF_STEP and values.max() <= 1 + _HALF_STEP:
        white = 1
    elif not is_signed and (image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM"))):
        white = 2**bits - 1
    else:
        kind = "floats" if image.mode == "F" else f"{'signed ' * is_signed}{bits if tags else 32}-bit integers"
        values = values.view(np.int8) if image.mode == "L" else values
        raise MisfitError(
            f"the image holds {kind} from {values.min()} to {values.max()}, so the range from black to white is "
            "unknown: decoders.Image(dtype='float32') keeps its numbers"
        )
    scaled = np.rint(values * np.float32(255 / white)).clip(0, 255).astype(np.uint8)
    return PIL.Image.fromarray(255 - scaled if tags.get(PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO else scaled)


def is_deep_colour(image: PIL.Image.Image) -> bool:
    """Say whether Pillow would keep only 8 of each channel's 16 bits. Call it before loading."""
    codec, arguments = _stored_as(image)
    is_deep = arguments[-1] > 255 if codec in ("ppm", "ppm_plain") and image.mode == "RGB" else False
    is_deep |= ";16" in str(arguments[:1]) and image.format in ("PNG", "TIFF")
    return is_deep and len(image.getbands()) > 1


def exactly(values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return the same numbers in another dtype, or raise where an integer type cannot hold them."""
    if dtype.kind == "u" and not np.can_cast(values.dtype, dtype):
        low, high = values.min(), values.max()
        if not 0 <= low <= high <= np.iinfo(dtype).max or (values.dtype.kind == "f" and (values % 1).any()):
            picture = ", or decode a picture with mode='RGB'" if dtype == np.uint8 else ""
            wider = "dtype='uint16' or 'float32'" if dtype == np.uint8 else "dtype='float32'"
            raise MisfitError(f"the values, from {low} to {high}, do not fit in {dtype}: pass {wider}{picture}")
    return values.astype(dtype, copy=False)


def unscaled(image: PIL.Image.Image) -> PIL.Image.Image:
    """Return a mask with the numbers that its file holds, which Pillow scales in two cases. Call it before loading."""
    codec, arguments = _stored_as(image)
    if is_deep_colour(image):
        raise unsupported("a mask of several 16-bit channels", "Image")
    if codec in ("ppm", "ppm_plain") and image.mode in ("L", "I"):  # stretched from the header's greatest value
        share = arguments[-1] / (255 if image.mode == "L" else 65535)
        return PIL.Image.fromarray(np.rint(np.asarray(image) * share).astype(np.int32))
    return image
