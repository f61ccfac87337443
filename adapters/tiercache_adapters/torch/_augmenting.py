"""Applies each field's `Augment` to a batch that is on the device, without ever waiting for the device."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch

from tiercache._base.memory import check_memory
from tiercache._decoders.images.geometry import Pair
from tiercache._order.hashing import Words, hash_of
from tiercache.errors import ConfigError, SampleError
from tiercache_adapters.torch import _colours, _jpeg
from tiercache_adapters.torch._augment import Augment, Field, is_field
from tiercache_adapters.torch._devices import Device
from tiercache_adapters.torch._warping import Crops, Turns

Images = torch.Tensor | list[torch.Tensor]
"""`[B, C, H, W]`, or a `[C, H, W]` for each sample."""

# Each choice has its own draw, so that turning one step on does not change another.
_DRAWS = {"brightness": 0, "contrast": 1, "saturation": 2, "hue": 3, "rotation": 4, "noise": 5}
_JITTERS = (_colours.brightness, _colours.contrast, _colours.saturation, _colours.hue)
# A batch is done in parts of so many values. That bounds a GPU's scratch memory, and keeps a CPU in its cache.
_CPU_PART_VALUES, _GPU_PART_VALUES = 1 << 20, 1 << 26
_MOST_TRAILING_CHANNELS, _CLIP_AXES = 4, 5
_SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Augmenter:
    """A loader's `augment` argument."""

    def __init__(self, augment: Any) -> None:
        is_mapping = isinstance(augment, Mapping)
        if not is_mapping or not all(is_field(key) and isinstance(value, Augment) for key, value in augment.items()):
            raise ConfigError(
                f'augment cannot be {augment!r}: map fields to their steps, like {{"image": Augment(224)}}'
            )
        self._augments: dict[Field, Augment] = dict(augment)
        self.screens: dict[Field, Callable[[Any], Any]] = dict.fromkeys(augment, _jpeg.screened_image)
        for mask in (mask for steps in self._augments.values() for mask in steps._masks):
            if mask in self.screens:
                raise ConfigError(f"augment names the field {mask!r} twice: a mask follows one image, so name it once")
            self.screens[mask] = _jpeg.screened_mask

    def apply(self, batch: Any, seeds: Words, device: Device) -> Any:
        """The batch, which it may change, with its fields replaced."""
        if isinstance(batch, tuple):
            items = self.apply(list(batch), seeds, device)
            return type(batch)(*items) if hasattr(batch, "_fields") else tuple(items)
        has = list(batch if isinstance(batch, MutableMapping) else range(len(batch)) if isinstance(batch, list) else ())
        if missing := [field for field in self.screens if field not in has]:
            raise ConfigError(
                f"augment names the field {missing[0]!r}, but the batch has {', '.join(map(repr, has)) or 'no fields'}"
            )
        for field, steps in self._augments.items():
            if getattr(batch[field], "ndim", 0) == _CLIP_AXES:
                self._apply_to_clips(batch, field, seeds, device)
                continue
            images = _images(batch, field, False, len(seeds), device)
            masks = {mask: _images(batch, mask, True, len(seeds), device) for mask in steps._masks}
            flat = [mask for mask in masks if getattr(batch[mask][0], "ndim", 3) == 2]
            for name, result in _augmented(steps, field, images, masks, seeds, device).items():
                batch[name] = result.squeeze(1) if name in flat else result
        return batch

    def _apply_to_clips(self, batch: Any, field: Field, seeds: Words, device: Device) -> None:
        """Treat each frame as an image that has its clip's seed."""
        steps, (count, length) = self._augments[field], batch[field].shape[:2]
        frames = {}
        for name in (field, *steps._masks):
            if tuple(getattr(batch[name], "shape", ())[:2]) != (len(seeds), length) or batch[name].ndim < 4:
                raise ConfigError(f"the field {name!r} must have {length} frames for each of {len(seeds)} clips")
            frames[name] = batch[name].reshape(count * length, *batch[name].shape[2:])
        masks = {mask: _images(frames, mask, True, count * length, device) for mask in steps._masks}
        images, numbers = _images(frames, field, False, count * length, device), np.tile(np.arange(length), count)
        for name, result in _augmented(steps, field, images, masks, seeds.repeat(length), device, numbers).items():
            batch[name] = result.reshape(count, length, *result.shape[2 if frames[name].ndim == 3 else 1 :])


def _images(batch: Any, field: Field, is_mask: bool, count: int, device: Device) -> Images:
    value = batch[field]

    def name(row: int) -> str:
        return str(batch["__key__"][row]) if isinstance(batch, Mapping) and "__key__" in batch else f"in row {row}"

    def planar(image: Any, is_batch: bool) -> torch.Tensor:
        is_tensor = isinstance(image, torch.Tensor)
        if not (
            is_tensor and image.ndim - is_batch in (2, 3) and image.numel() and (is_mask or image.dtype == torch.uint8)
        ):
            found = f"{image.dtype} {list(image.shape)}" if is_tensor else type(image).__name__
            raise ConfigError(
                f"cannot augment the field {field!r}, which holds {found}: each sample needs a file's bytes, "
                f"or {'an' if is_mask else 'a uint8'} array of [C, H, W], [H, W, C] or [H, W]"
            )
        tensor: torch.Tensor = image.unsqueeze(-3) if image.ndim - is_batch == 2 else image
        return tensor.movedim(-1, -3) if tensor.shape[-1] <= _MOST_TRAILING_CHANNELS < tensor.shape[-3] else tensor

    images: Images
    if isinstance(value, list | tuple):
        images = [planar(image, False) for image in _jpeg.decoded(field, value, is_mask, name, device)]
        if len({(len(image), image.dtype) for image in images}) > 1:
            raise SampleError(f"the field {field!r} mixes dtypes or numbers of channels: decode its samples alike")
    else:
        images = planar(device.put_array(value) if isinstance(value, np.ndarray) else value, True)
    if len(images) != count:
        raise ConfigError(f"the field {field!r} has {len(images)} rows for {count} samples: augment needs one for each")
    return images


def _sizes(images: Images) -> list[Pair]:
    if isinstance(images, torch.Tensor):
        return [(images.shape[2], images.shape[3])] * len(images)
    return [(image.shape[1], image.shape[2]) for image in images]


def _parts(sizes: Sequence[Pair], least: Pair, most_pixels: int) -> Iterator[slice]:
    """Runs of samples that stay within `most_pixels` when padded to one size, or else single samples."""
    first, (height, width) = 0, least
    for row, (rows, columns) in enumerate(sizes):
        if row > first and (row + 1 - first) * max(height, rows) * max(width, columns) > most_pixels:
            yield slice(first, row)
            first, (height, width) = row, least
        height, width = max(height, rows), max(width, columns)
    yield slice(first, len(sizes))


def _stacked(images: Images) -> torch.Tensor:
    if isinstance(images, torch.Tensor):
        return images
    stack = images[0].new_zeros((len(images), len(images[0]), *map(max, zip(*_sizes(images), strict=True))))
    for row, image in enumerate(images):
        stack[row, :, : image.shape[1], : image.shape[2]] = image
    return stack


def _check(steps: Augment, field: Field, images: Images, masks: Mapping[Field, Images]) -> None:
    channels = len(images[0])
    if wrong := {len(steps._mean), len(steps._std)} - {1, channels}:
        raise ConfigError(f"mean and std are for {wrong.pop()} channels, but the field {field!r} has {channels}")
    if channels not in (1, 3) and steps._ranges.keys() & {"saturation", "hue"}:
        raise ConfigError(f"saturation and hue need RGB or grey, but the field {field!r} has {channels} channels")
    for name, mask in masks.items():
        for ours, theirs in zip(_sizes(mask), _sizes(images), strict=True):
            if ours != theirs:
                raise SampleError(
                    f"the mask {name!r} is {ours} where the image {field!r} is {theirs}: decode both to one size"
                )


def _fill_bits(name: Field, fill: int, dtype: torch.dtype) -> int:
    """Return `fill`'s bits as a signed integer. Masks are moved as those, since torch cannot gather every dtype."""
    value = torch.tensor(fill, device="cpu").to(dtype)
    if value.item() != fill:
        raise ConfigError(f"mask_fill={fill} does not fit the mask {name!r}, which is {dtype}: choose one that does")
    return int(value.view(_SIGNED[dtype.itemsize]))


def _drawn(steps: Augment, seeds: Words) -> dict[str, Any]:
    return {
        name: low + (high - low) * ((hash_of(seeds, _DRAWS[name]) >> 11) / 2**53)
        for name, (low, high) in steps._ranges.items()
    }


def _augmented(
    steps: Augment,
    field: Field,
    images: Images,
    masks: Mapping[Field, Images],
    seeds: Words,
    device: Device,
    frame_numbers: Any = 0,
) -> dict[Field, torch.Tensor]:
    _check(steps, field, images, masks)
    sizes, channels, geometry = _sizes(images), len(images[0]), steps._geometry
    views = [geometry.view(*size, seed) for size, seed in zip(sizes, seeds.tolist(), strict=True)]
    size, *others = {geometry.size or (view.rows.kept, view.columns.kept) for view in views}
    if others:
        raise SampleError(f"the field {field!r} has sizes {size} and {others[0]} in one batch: give its Augment a size")

    def put(values: Any, *shape: int) -> torch.Tensor:
        return device.put_array(np.reshape(values, shape), np.float32)

    drawn = _drawn(steps, seeds)
    jitters = [(step, put(drawn[step.__name__], -1, 1, 1, 1)) for step in _JITTERS if step.__name__ in drawn]
    noise = _colours.Noise(steps._noise, device) if steps._noise else None
    gain, shift = put(1 / (255 * np.array(steps._std)), -1, 1, 1), put(np.divide(steps._mean, steps._std), -1, 1, 1)
    fills = {name: _fill_bits(name, steps._mask_fill, mask[0].dtype) for name, mask in masks.items()}
    if device.device.type == "cpu":
        size_bytes = len(seeds) * channels * size[0] * size[1] * steps._dtype.itemsize
        check_memory(size_bytes, f"a batch of {len(seeds)} from Augment({size})")
    layout = torch.channels_last if steps._is_channels_last else torch.contiguous_format
    result = torch.empty((len(seeds), channels, *size), dtype=steps._dtype, device=device.device, memory_format=layout)
    results = {name: mask[0].new_empty((len(seeds), len(mask[0]), *size)) for name, mask in masks.items()}

    for part in _parts(sizes, size, (_CPU_PART_VALUES if result.is_cpu else _GPU_PART_VALUES) // channels):
        crops = Crops(views[part], size, device)
        turns = Turns(drawn["rotation"][part], size, device) if "rotation" in drawn else None
        pixels = crops.of_images(_stacked(images[part]), steps._is_bicubic)
        for step, amounts in jitters:
            pixels = step(pixels, amounts[part])
        if turns:
            pixels = turns.of_images(pixels)
        if noise:
            pixels = noise.add(pixels, hash_of(seeds, _DRAWS["noise"] + frame_numbers * len(_DRAWS))[part])
        result[part] = pixels.round_() if steps._dtype == torch.uint8 else pixels.mul_(gain).sub_(shift)
        for name, mask in masks.items():
            signed = _SIGNED[mask[0].dtype.itemsize]
            classes = crops.of_masks(_stacked(mask[part]).view(signed), fills[name])
            results[name].view(signed)[part] = turns.of_masks(classes, fills[name]) if turns else classes
    return results | {field: result}
