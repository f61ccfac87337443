"""From a file's bytes to its pixels. Pillow is the reference for colours and for damage."""

import contextlib
from typing import Any, NamedTuple

import numpy as np
import PIL.features
import PIL.Image
from numpy.typing import NDArray

from tiercache import _native
from tiercache._base.sample_errors import MisfitError
from tiercache._decoders.images import bands, depth, files, jpeg, resample
from tiercache._decoders.images.geometry import Cut, Form, Geometry, Pair

Shape = tuple[int, int, int]

_VERSION = 3
# The cubic filter passes more of the detail that shrinking changes. After `max_side`, a crop may be any part.
_CUBIC_CAUTION, _MAX_SIDE_CAUTION = 1.4, 2.0


def recipe(form: Form) -> str:
    """Return the cache's name for how `whole` makes pixels. Increase `_VERSION` with any change to those pixels."""
    is_nearest = form.is_nearest and (form.max_side is not None or form.mode == "L" or form.dtype != "uint8")
    codecs = PIL.__version__, PIL.features.version("libjpeg_turbo"), bool(form.max_side and _native.compiled)
    return f"pixels {_VERSION} {form._replace(is_nearest=is_nearest)} {codecs}"


class Stored(NamedTuple):
    """What a file's header says: the upright image's sides and channels. `head` is an ordinary JPEG's own header."""

    sides: Pair
    channels: int
    head: jpeg.Header | None = None
    orientation: int | None = None

    def may_shrink(self, form: Form) -> bool:
        """Shrinking rounds the last row and column up, and turning the image would move those to its start."""
        if self.head is None or form.is_nearest or not jpeg.is_large(self.head):
            return False
        return not (self.orientation and any(side % max(jpeg.SHRINKS) for side in self.sides))

    def crops_may_shrink(self, form: Form) -> bool:
        """Where `max_side` reduces the image, that alone decides, and the crops do not."""
        return self.may_shrink(form) and form.sides(*self.sides) == self.sides


def as_jpeg(data: bytes, form: Form) -> Stored | None:
    """Return the header of an ordinary JPEG whose channels need no conversion."""
    head, limit = jpeg.header(data), PIL.Image.MAX_IMAGE_PIXELS
    if head is None or (head.channels == 3 and form.mode not in ("RGB", None)) or form.dtype != "uint8":
        return None
    if limit is not None and head.height * head.width > limit:
        return None
    if not form.exif:
        return Stored((head.height, head.width), head.channels, head)
    stored = _by_pillow(data, form)
    return stored and stored._replace(head=head)


def stored_as(data: bytes, form: Form) -> Stored | None:
    """Return what the header says, or None where Pillow refuses it."""
    return as_jpeg(data, form) or _by_pillow(data, form)


def _by_pillow(data: bytes, form: Form) -> Stored | None:
    with contextlib.suppress(Exception), files.opened(data) as image:  # its readers refuse with many unrelated types
        is_single = form.mode in ("L", "P") or image.mode == "L" or depth.is_deep_grey(image)
        channels = 1 if is_single else 3 if form.mode else len(image.getbands())
        turn, (width, height) = files.orientation(image, form), image.size
        if height and width:
            return Stored((width, height) if turn in files.SIDEWAYS else (height, width), channels, None, turn)
    return None


def shrink_of(data: bytes, stored: Stored, form: Form, geometry: Geometry, interpolation: str) -> int:
    """Return the factor by which a decoder's crops are cut from a shrunk image. It is the same for every seed."""
    if not (stored.head and stored.crops_may_shrink(form)):
        return 1
    ratio, share = geometry.least(*stored.sides)  # a small crop may hold more than its share of the detail
    return jpeg.shrink_for(data, stored.head, ratio, (_CUBIC_CAUTION if interpolation == "bicubic" else 1) / share**0.5)


def part(data: bytes, stored: Stored, form: Form, cuts: list[Cut], shrink: int) -> tuple[NDArray[Any], int, int]:
    """Return pixels of `whole` that hold all the cuts, and their top and left in it."""
    if stored.head and not stored.orientation and form.sides(*stored.sides) == stored.sides:
        rows = range(min(cut.rows.first for cut in cuts), max(cut.rows.end for cut in cuts))
        columns = range(min(cut.columns.first for cut in cuts), max(cut.columns.end for cut in cuts))
        if (pixels := jpeg.part(data, stored.head, rows, columns, shrink)) is not None:
            return pixels, rows.start, columns.start
    return whole(data, form, shrink), 0, 0


def whole(data: bytes, form: Form, shrink: int = 1) -> NDArray[Any]:
    """Return the image as [H, W, C]. Grey has one channel."""
    stored, pixels = as_jpeg(data, form), None
    if stored and (head := stored.head):
        sides = form.sides(*stored.sides)
        if sides != stored.sides and stored.may_shrink(form):
            shrink = jpeg.shrink_for(data, head, max(stored.sides) / max(sides), _MAX_SIDE_CAUTION)
        pixels = jpeg.part(data, head, range(-(-head.height // shrink)), range(-(-head.width // shrink)), shrink)
        pixels = pixels if pixels is None else files.upright(pixels, stored.orientation)
    if pixels is None:
        with files.named_failures(data):
            pixels = _with_pillow(data, form, shrink) if form.dtype == "uint8" else bands.read(data, form)
    full = stored.sides if stored and shrink > 1 else (len(pixels), pixels.shape[1])
    return resample.reduced(np.ascontiguousarray(pixels), full, shrink, form.sides(*full), form.is_nearest)


def _with_pillow(data: bytes, form: Form, shrink: int) -> NDArray[np.uint8]:
    with files.opened(data) as image:
        depth.check_planes(image)
        if shrink > 1:
            image.draft(None, (image.width // shrink, image.height // shrink))
        return files.upright(np.atleast_3d(_convert(image, form)), files.orientation(image, form))


def _convert(image: PIL.Image.Image, form: Form) -> NDArray[np.uint8]:
    if form.mode is None:
        return _as_stored(image)
    if form.mode == "P" or (form.keeps_indices and image.getbands()[0] in ("P", "I", "F")):
        return _class_numbers(depth.unscaled(image))
    image = depth.eight_bits(image)
    image.load()
    if image.mode not in (form.mode, "L"):
        # Alpha is dropped anyway, and Pillow would warn about dropping a palette's.
        image.info.pop("transparency", None)
        image = image.convert(form.mode)
    return np.asarray(image)


def _as_stored(image: PIL.Image.Image) -> NDArray[np.uint8]:
    image.load()
    return depth.exactly(np.asarray(image), np.dtype(np.uint8))


def _class_numbers(image: PIL.Image.Image) -> NDArray[np.uint8]:
    values = np.atleast_3d(_as_stored(image))
    if values.shape[2] >= 3 and (values[..., 1:3] != values[..., :1]).any():
        raise MisfitError(
            f"the mask holds {image.mode} colours, not class numbers: "
            "use mode='RGB' with interpolation='nearest', and map the colours in a transform"
        )
    return values[..., :1]
