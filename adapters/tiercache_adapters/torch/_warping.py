"""Crops, resizing, flips and rotation of a batch, with other choices for each sample.

Which pixels to take is worked out on the host, so the device is never asked for anything. Nothing here is a matrix
product, whose rounding would vary with the batch's size and with the process's TF32 setting.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from tiercache._decoders.images.geometry import Pair, Span, View
from tiercache_adapters.torch._devices import Device


class _WarpAxis:
    """For each sample and each pixel of the result along one axis, its place in the resized crop."""

    def __init__(self, spans: Sequence[Span], size: int, mirrored: Sequence[bool]) -> None:
        self._start, self._length, self._resized, offset, kept = np.array(spans).T[:, :, None]
        steps = np.arange(size)
        steps = np.where(np.array(mirrored)[:, None], size - 1 - steps, steps) - (size - kept) // 2
        self.inside = (steps >= 0) & (steps < kept)
        self._places = steps.clip(0, kept - 1) + offset

    def nearest(self) -> NDArray[Any]:
        # Pillow adds up its steps, and the rounding errors of that decide ties.
        steps = np.repeat(self._length / self._resized, self._places.max() + 1, 1)
        steps[:, 0] /= 2
        nearest = np.take_along_axis(steps.cumsum(1), self._places, 1).astype(np.int64)
        sources: NDArray[Any] = self._start + np.minimum(nearest, self._length - 1)
        return sources

    def taps(self, is_bicubic: bool) -> tuple[NDArray[Any], NDArray[Any]]:
        """Source pixels and their weights, as [taps, B, size]. The filter widens as the image shrinks."""
        step = self._length / self._resized
        stretch = np.maximum(step, 1)
        reach, centres = stretch * (2 if is_bicubic else 1), (self._places + 0.5) * step
        sources = np.floor(centres - reach + 0.5) + np.arange(np.ceil(2 * reach.max()))[:, None, None]
        away = np.abs(sources + 0.5 - centres) / stretch
        weights = _cubic(away) if is_bicubic else np.maximum(1 - away, 0)
        within = sources.clip(0, self._length - 1)
        weights *= within == sources
        weights *= self.inside / weights.sum(0)
        return self._start + within, weights


def _cubic(away: NDArray[Any]) -> NDArray[Any]:
    """Keys's kernel with a = -0.5, which is Pillow's."""
    near, far = (1.5 * away - 2.5) * away * away + 1, ((2.5 - 0.5 * away) * away - 4) * away + 2
    weights: NDArray[Any] = np.where(away < 1, near, far * (away < 2))
    return weights


class Crops:
    """The views of some samples. Their images may be padded below and to the right."""

    def __init__(self, views: Sequence[View], size: Pair, device: Device) -> None:
        self._views, self._size, self._device = views, size, device
        self._mirrored = [view.mirrored for view in views]

    def _axes(self) -> tuple[_WarpAxis, _WarpAxis]:
        rows = _WarpAxis([view.rows for view in self._views], self._size[0], [False] * len(self._views))
        return rows, _WarpAxis([view.columns for view in self._views], self._size[1], self._mirrored)

    def of_images(self, images: torch.Tensor, is_bicubic: bool) -> torch.Tensor:
        """New float32 images, from 0 to 255."""
        whole = tuple(Span(0, side, side, 0, side) for side in self._size)
        if images.shape[2:] == self._size and all((view.rows, view.columns) == whole for view in self._views):
            if any(self._mirrored):
                mirrored = self._device.put_array(np.array(self._mirrored)).view(-1, 1, 1, 1)
                images = torch.where(mirrored, images.flip(3), images)
            return _floats(images)
        rows, columns = self._axes()
        narrow = self._blended(images.permute(0, 3, 1, 2), columns, is_bicubic)
        return _floats(self._blended(narrow.permute(0, 3, 2, 1), rows, is_bicubic).permute(0, 2, 1, 3))

    def _blended(self, lines: torch.Tensor, axis: _WarpAxis, is_bicubic: bool) -> torch.Tensor:
        """Resample dimension 1. A weighted sum of a table's rows is what `embedding_bag` does, in one kernel."""
        count, length = lines.shape[:2]
        sources, weights = axis.taps(is_bicubic)
        sources += length * np.arange(count)[:, None]
        blended = functional.embedding_bag(
            self._device.put_array(sources.reshape(len(sources), -1).T, np.int32),
            _floats(lines).view(count * length, -1),
            per_sample_weights=self._device.put_array(weights.reshape(len(weights), -1).T, np.float32),
            mode="sum",
        )
        return blended.clamp_(0, 255).view(count, -1, *lines.shape[2:])

    def of_masks(self, masks: torch.Tensor, fill: int) -> torch.Tensor:
        put = self._device.put_array
        rows, columns = self._axes()
        inside = put(rows.inside)[:, :, None] & put(columns.inside)[:, None, :]
        return _picked(masks, put(rows.nearest())[:, :, None], put(columns.nearest())[:, None, :], inside, fill)


class Turns:
    """Rotations about the centre, anticlockwise. The size stays, so corners are lost and others are empty."""

    def __init__(self, degrees: NDArray[np.float64], size: Pair, device: Device) -> None:
        height, width = self._size = size
        radians = np.radians(degrees)[:, None, None]
        cos, sin = np.cos(radians), np.sin(radians)
        down, across = np.arange(height)[:, None] + (1 - height) / 2, np.arange(width) + (1 - width) / 2
        put = device.put_array
        self._x = put(cos * across + width / 2, np.float32) - put(sin * down, np.float32)
        self._y = put(sin * across + height / 2, np.float32) + put(cos * down, np.float32)
        self._inside = (self._x >= 0) & (self._x < width) & (self._y >= 0) & (self._y < height)

    def of_images(self, images: torch.Tensor) -> torch.Tensor:
        height, width = self._size
        grid = torch.stack([self._x * (2 / width) - 1, self._y * (2 / height) - 1], 3)
        turned = functional.grid_sample(images, grid, padding_mode="border", align_corners=False)
        return turned.mul_(self._inside[:, None])

    def of_masks(self, masks: torch.Tensor, fill: int) -> torch.Tensor:
        height, width = self._size
        rows, columns = self._y.long().clamp_(0, height - 1), self._x.long().clamp_(0, width - 1)
        return _picked(masks, rows, columns, self._inside, fill)


def _floats(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.float32, memory_format=torch.contiguous_format).contiguous()


def _picked(
    masks: torch.Tensor, rows: torch.Tensor, columns: torch.Tensor, inside: torch.Tensor, fill: int
) -> torch.Tensor:
    count, channels, _, width = masks.shape
    places = (rows * width + columns).view(count, 1, -1).expand(-1, channels, -1)
    picked = masks.flatten(2).gather(2, places).view(count, channels, *inside.shape[1:])
    return picked.masked_fill_(~inside[:, None], fill)
