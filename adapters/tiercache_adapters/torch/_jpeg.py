"""Fields that reach `Augment` as files' bytes. Torchvision decodes ordinary JPEGs, and the CPU all the rest."""

import contextlib
import functools
import importlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import PIL.Image
import torch
from numpy.typing import NDArray

from tiercache._decoders.decoder import checked_bytes
from tiercache._decoders.images.image import Image
from tiercache.errors import ConfigError, SampleError
from tiercache_adapters.torch._devices import Device

log = logging.getLogger("tiercache")

_END_OF_IMAGE = b"\xff\xd9"
_ADOBE_SEGMENT, _ADOBE_TRANSFORM_AT = b"\xff\xee\x00\x0eAdobe", 15


@dataclass(frozen=True)
class Pixels:
    """A decoded file. It has no `shape`, so that the collator leaves a list of them alone."""

    array: NDArray[np.uint8]


def screened_image(value: Any) -> Any:
    """Decode a file unless a GPU can be trusted with it. As a decoder, this names and skips bad samples."""
    if _is_decoded(value):
        return value
    data = checked_bytes(value, "an image that is not an array")
    return data if _is_ordinary(data) else Pixels(Image().decode(data, 0))


def screened_mask(value: Any) -> Any:
    return value if _is_decoded(value) else Pixels(Image(mode="P").decode(value, 0))


def _is_decoded(value: Any) -> bool:
    return isinstance(value, Pixels) or getattr(value, "ndim", 0) > 1


def _is_ordinary(data: bytes) -> bool:
    """A grey or YCbCr JPEG of a sane size that has its end. nvJPEG may not notice a cut file."""
    from tiercache._decoders.images import jpeg  # late, so that jobs without images never load the codecs

    head, limit = jpeg.header(data), PIL.Image.MAX_IMAGE_PIXELS
    if head is None or not data.endswith(_END_OF_IMAGE) or (limit is not None and head.height * head.width > limit):
        return False
    adobe_at = data.find(_ADOBE_SEGMENT, 0, head.scan_at)
    return adobe_at < 0 or data[adobe_at + _ADOBE_TRANSFORM_AT :][:1] == b"\x01"


def _decoder(field: object, device: Device) -> Callable[[Any], Any]:
    try:
        codecs = importlib.import_module("torchvision.io")
    except (ImportError, RuntimeError, OSError) as error:  # a build for another torch raises the last two
        raise ConfigError(
            f"the field {field!r} holds files' bytes, and decoding them on the device needs torchvision ({error}): "
            f"pip install torchvision, or decode on the CPU with decode={{{field!r}: decoders.Image(256)}}"
        ) from error
    target = device.device if device.device.type == "cuda" else torch.device("cpu")

    def decode(files: Any) -> Any:
        # nvJPEG does not wait for the stream whose freed memory it is given, and which queued kernels may still use.
        device.drain()
        return codecs.decode_jpeg(files, codecs.ImageReadMode.RGB, device=target)

    return decode


@functools.cache
def _warn_once() -> None:
    log.warning("tiercache: torchvision refused a JPEG; the CPU decodes such files", exc_info=True)


def _jpegs(field: object, files: Sequence[bytes], device: Device) -> list[torch.Tensor | None]:
    """Decode JPEG files on the device, with None for each that torchvision refuses."""
    decode = _decoder(field, device)
    tensors = [torch.frombuffer(bytearray(data), dtype=torch.uint8) for data in files]
    if torch.__version__ >= "2.4":  # its torchvision is the first to take a list
        with contextlib.suppress(RuntimeError):  # one file fails them all, and must not change the others' pixels
            return list(decode(tensors))

    def alone(tensor: torch.Tensor) -> Any:
        try:
            return decode(tensor)
        except RuntimeError:
            return _warn_once()

    return list(map(alone, tensors))


def decoded(field: object, values: Sequence[Any], is_mask: bool, name: Callable[[int], str], device: Device) -> Any:
    """`values`, with a tensor on the device for each file and array. `name` says which sample a row is."""

    def checked(row: int, decode: Callable[[Any], Any]) -> Any:
        try:
            return decode(values[row])
        except SampleError as error:
            raise SampleError(f"cannot decode {field!r} of the sample {name(row)}: {error}") from error

    results = [checked(row, screened_mask if is_mask else screened_image) for row in range(len(values))]
    if rows := [row for row, value in enumerate(results) if isinstance(value, bytes)]:
        for row, image in zip(rows, _jpegs(field, [results[row] for row in rows], device), strict=True):
            if image is None:
                results[row] = checked(row, lambda data: Image().decode(data, 0))
            else:
                results[row] = device.put(image) if image.is_cpu else image
    arrays = (value.array if isinstance(value, Pixels) else value for value in results)
    return [device.put_array(value) if isinstance(value, np.ndarray) else value for value in arrays]
