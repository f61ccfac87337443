"""Colour jitter and noise, on float32 `[B, C, H, W]` from 0 to 255. Each step may change its argument.

Only operations that round alike for any shape are used: no fused multiply-add, and no sum of floats.
"""

import math

import numpy as np
import torch

from tiercache._order import hashing
from tiercache_adapters.torch._devices import Device

_GOLDEN, _FIRST, _SECOND = (
    int(word.view(np.int64)) for word in (hashing.GOLDEN_GAMMA, hashing.FIRST_MULTIPLIER, hashing.SECOND_MULTIPLIER)
)
_HALF_LEVELS = 1 << 15


def _grey(images: torch.Tensor) -> torch.Tensor:
    if images.shape[1] != 3:
        return images
    red, green, blue = images.split(1, 1)  # type: ignore[no-untyped-call]
    grey: torch.Tensor = (red * 0.299).add_(green * 0.587).add_(blue * 0.114)
    return grey


def _blend(images: torch.Tensor, other: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
    rest = other * (1 - factors)
    return images.mul_(factors).add_(rest).clamp_(0, 255)


def brightness(images: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
    return images.mul_(factors).clamp_(0, 255)


def contrast(images: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
    grey = _grey(images)
    totals = grey.round().sum((1, 2, 3), keepdim=True, dtype=torch.int64)
    return _blend(images, totals.float() * (1 / grey[0].numel()), factors)


def saturation(images: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
    return images if images.shape[1] == 1 else _blend(images, _grey(images), factors)


def hue(images: torch.Tensor, turns: torch.Tensor) -> torch.Tensor:
    """Shift H of HSV, which is counted here in sixths of a turn."""
    if images.shape[1] == 1:
        return images
    red, green, blue = (images[:, channel : channel + 1] for channel in range(3))
    value = images.amax(1, keepdim=True)
    chroma = value - images.amin(1, keepdim=True)
    others = torch.where(green == value, blue - red + 2 * chroma, red - green + 4 * chroma)
    sixths = torch.where(red == value, green - blue, others).div_(chroma.clamp_min(1e-6)).add_(6 * turns)
    # A channel is full within one sixth of its own hue, and least beyond two.
    own = torch.arange(0, 6, 2, dtype=torch.float32, device=images.device).view(3, 1, 1)
    away = (sixths - own).add_(3).remainder_(6).sub_(3).abs_()
    return away.sub_(1).clamp_(0, 1).mul_(-chroma).add_(value)


class Noise:
    """Gaussian noise that follows from a key for each sample, whatever the device or the version of torch.

    Each word of the project's hash picks four of 65,536 quantiles.
    """

    def __init__(self, deviation: float, device: Device) -> None:
        self._device = device
        levels = torch.arange(-_HALF_LEVELS, _HALF_LEVELS, dtype=torch.float32, device=device.device)
        self._quantiles = levels.add_(0.5).div_(_HALF_LEVELS).erfinv_().mul_(255 * math.sqrt(2) * deviation)

    def add(self, images: torch.Tensor, keys: hashing.Words) -> torch.Tensor:
        size = images[0].numel()
        counters = torch.arange(-(-size // 4), device=images.device)
        words = _mixed(self._device.put_array(keys.view(np.int64))[:, None] ^ counters)
        levels = words.view(torch.int16)[:, :size].int().add_(_HALF_LEVELS)
        return images.add_(self._quantiles.index_select(0, levels.flatten()).view(images.shape)).clamp_(0, 255)


def _mixed(words: torch.Tensor) -> torch.Tensor:
    """A round of `hash_of`. Torch shifts only signed words, so the copies of the sign are masked off."""

    def fold(bits: int) -> torch.Tensor:
        return words.bitwise_xor_((words >> bits).bitwise_and_((1 << 64 - bits) - 1))

    words.add_(_GOLDEN)
    fold(30).mul_(_FIRST)
    fold(27).mul_(_SECOND)
    return fold(31)
