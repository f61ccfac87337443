"""The public options of augmentation on the device."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any, Literal

import numpy as np
import torch

from tiercache._base.arguments import one_of, whole_number
from tiercache._decoders.images.image import Image
from tiercache.errors import ConfigError

Field = str | int
Range = tuple[float, float]

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.uint8)


class Augment:
    """What the loader does to a batch of uint8 images once it is on the device. The result is `[B, C, H, W]`.

    The steps are crop and resize, flip, colour jitter, rotation, noise and normalisation, in that order. A sample's
    choices depend only on the loader's seed, the epoch and its index. A field that is left as files' bytes is
    decoded on the device, through torchvision. Clips, `[B, T, C, H, W]`, keep their frames, which share all choices
    but the noise.

    Args:
        size, crop, resize, scale, flip: As for `decoders.Image`.
        interpolation: "bilinear" or "bicubic", both antialiased.
        brightness, contrast, saturation: `x` draws a factor from 1 - x to 1 + x; or give (low, high).
        hue: `x` draws a shift from -x to x turns of the colour wheel, at most 0.5; or give (low, high).
        rotation: `x` draws an angle from -x to x degrees, anticlockwise; or give (low, high).
        noise: The standard deviation of Gaussian noise, where white is 1.
        mean, std: One number, or one for each channel, where white is 1.
        dtype: A floating type, in which white is 1 before normalisation, or `torch.uint8`.
        memory_format: `torch.contiguous_format` or `torch.channels_last`.
        mask: A field, or several, that gets the same crop, flip and rotation, and keeps its values and dtype.
        mask_fill: A mask's value where rotation or padding leaves no image.
    """

    def __init__(
        self,
        size: int | tuple[int, int] | None = None,
        crop: Literal["center", "random"] = "center",
        *,
        resize: int | tuple[int, int] | None = None,
        scale: Range = (0.08, 1.0),
        flip: bool = False,
        interpolation: Literal["bilinear", "bicubic"] = "bilinear",
        brightness: float | Range = 0.0,
        contrast: float | Range = 0.0,
        saturation: float | Range = 0.0,
        hue: float | Range = 0.0,
        rotation: float | Range = 0.0,
        noise: float = 0.0,
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
        dtype: torch.dtype = torch.float32,
        memory_format: torch.memory_format = torch.contiguous_format,
        mask: Field | Sequence[Field] = (),
        mask_fill: int = 0,
    ) -> None:
        self._geometry = Image(size, crop, resize=resize, scale=scale, flip=flip).geometry
        self._is_bicubic = one_of(interpolation, "interpolation", ("bilinear", "bicubic")) == "bicubic"
        ranges = {
            "brightness": _range("brightness", brightness, 1, 0, math.inf),
            "contrast": _range("contrast", contrast, 1, 0, math.inf),
            "saturation": _range("saturation", saturation, 1, 0, math.inf),
            "hue": _range("hue", hue, 0, -0.5, 0.5),
            "rotation": _range("rotation", rotation, 0, -360, 360),
        }
        self._ranges = {name: bounds for name, bounds in ranges.items() if bounds}
        if not _is_number(noise) or not 0 <= noise <= 1:
            raise ConfigError(f"noise cannot be {noise!r}: use a standard deviation from 0 to 1, where white is 1")
        self._noise = float(noise)
        self._mean, self._std = _channels("mean", mean, 0.0), _channels("std", std, 1.0)
        if min(self._std) <= 0:
            raise ConfigError(f"std cannot be {std!r}: it must be above 0")
        if len({len(self._mean), len(self._std)} - {1}) > 1:
            raise ConfigError(f"mean has {len(self._mean)} numbers and std {len(self._std)}: give one for each channel")
        self._dtype = one_of(dtype, "dtype", _DTYPES)
        if dtype == torch.uint8 and (mean is not None or std is not None):
            raise ConfigError("mean and std need a floating dtype, since uint8 cannot hold their results")
        formats = (torch.contiguous_format, torch.channels_last)
        self._is_channels_last = one_of(memory_format, "memory_format", formats) == torch.channels_last
        self._masks = tuple(mask) if isinstance(mask, tuple | list) else (mask,)
        if not all(map(is_field, self._masks)):
            raise ConfigError(f"mask cannot be {mask!r}: give a field's name, or a list of them")
        self._mask_fill = whole_number(mask_fill, "mask_fill")


def is_field(value: object) -> bool:
    """A name, or a place in samples that are tuples."""
    return isinstance(value, str) or (type(value) is int and value >= 0)


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def _range(name: str, value: Any, neutral: float, least: float, most: float) -> Range | None:
    """Check an argument, and return it as (low, high), or None if that step would change nothing."""
    pair = (max(least, neutral - value), neutral + value) if _is_number(value) else value
    is_pair = isinstance(pair, tuple | list) and len(pair) == 2 and all(map(_is_number, pair))
    if not is_pair or not least <= pair[0] <= pair[1] <= most:
        limit = f"at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ConfigError(f"{name} cannot be {value!r}: use a spread of 0 or more, or (low, high), {limit}")
    return None if pair[0] == pair[1] == neutral else (float(pair[0]), float(pair[1]))


def _channels(name: str, value: Any, default: float) -> tuple[float, ...]:
    given = value.tolist() if isinstance(value, np.ndarray | torch.Tensor) else default if value is None else value
    numbers = given if isinstance(given, tuple | list) else [given]
    if not numbers or not all(map(_is_number, numbers)):
        raise ConfigError(f"{name} cannot be {value!r}: use a number, or one for each channel")
    return tuple(map(float, numbers))
