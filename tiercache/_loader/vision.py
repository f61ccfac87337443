"""Giving a torchvision transform what it acts on. It passes NumPy arrays through unchanged, and says nothing.

Torchvision is used only where the user has imported it already.
"""

import copy
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from tiercache._base.sample_errors import RecipeError
from tiercache._decoders.caching.cached import Cached
from tiercache._decoders.example import Example
from tiercache._decoders.images.image import Image, pil_image
from tiercache._decoders.images.masks import mask_names
from tiercache._decoders.padding import Pad
from tiercache._loader.vision_seeds import seeded_torch
from tiercache.errors import ConfigError

Place = tuple[str, ...]
"""A field, or a field and a feature of its `Example`."""

_FROM_PIL = ("ToTensor", "PILToTensor")
_CONVERTERS = (*_FROM_PIL, "ToImage", "ToPILImage")


def _is_from(package: str, step: object) -> bool:
    return any(kind.__module__.startswith(package) for kind in type(step).__mro__)


def _steps(transform: Any) -> Iterator[Any]:
    """Yield the transforms inside a Compose, a Sequential and their like, in order."""
    if _is_from("torch.nn.modules.container", transform):
        inner = list(transform.children())
    elif _is_from("torchvision.", transform) and hasattr(transform, "transforms"):
        inner = list(transform.transforms)
    else:
        yield transform
        return
    for step in inner:
        yield from _steps(step)


def _takes_the_sample(step: Any) -> bool:
    """Whether it is the user's own function, also in a Lambda, and so expects what any transform gets."""
    if type(step).__name__ == "Lambda":
        return np.ndarray in getattr(step, "types", [np.ndarray])
    return not _is_from("torchvision.", step)


def _unwrapped(decoder: Any) -> Any:
    if isinstance(decoder, Pad | Cached):
        return _unwrapped(decoder.decoder if isinstance(decoder, Pad) else decoder.fn)
    return decoder


def _image_places(decoders: Mapping[str, Callable[[Any], Any]]) -> dict[Place, bool]:
    """Return where `Image` puts its results, and whether each is a mask."""
    inner = {name: _unwrapped(decoder) for name, decoder in decoders.items()}
    masks = mask_names({name: decoder for name, decoder in inner.items() if decoder})
    places: dict[Place, bool] = {(name,): name in masks for name in inner if isinstance(inner[name], Image)}
    for name, decoder in inner.items():
        if isinstance(decoder, Example):
            places |= {(name, *place): is_mask for place, is_mask in _image_places(decoder.decoders).items()}
    return places


def _holder(sample: Any, place: Place) -> Any:
    return sample if len(place) == 1 else sample[place[0]]


def is_pil(value: object) -> bool:
    return "PIL.Image" in sys.modules and isinstance(value, sys.modules["PIL.Image"].Image)


def vision_transform(transform: Any, decoders: Mapping[str, Callable[[Any], Any]]) -> Callable[[Any, int], Any] | None:
    """Return a function of a sample and its seed if `transform` is torchvision's, and None for the user's own."""
    steps = list(_steps(transform))
    if not steps or _takes_the_sample(steps[0]):
        return None
    places = _image_places(decoders)
    apply = _OnImages(transform, steps, places) if places else transform
    if views := _views(decoders):
        apply = functools.partial(_on_each_view, apply, views)

    def seeded(sample: Any, seed: int) -> Any:
        with seeded_torch(seed):
            return apply(sample)

    return seeded


def _views(decoders: Mapping[str, Callable[[Any], Any]]) -> list[Place]:
    """Return where `Image` puts several views."""
    counts = {}
    for place in _image_places(decoders):
        decoder = _unwrapped(decoders[place[0]])
        counts[place] = (_unwrapped(decoder.decoders[place[1]]) if place[1:] else decoder).views
    if len(set(counts.values())) > 1:
        raise ConfigError("a torchvision transform treats a sample's images alike, so give every Image the same views")
    return [place for place, count in counts.items() if count > 1]


def _on_each_view(apply: Callable[[Any], Any], places: list[Place], sample: dict[str, Any]) -> Any:
    """Transform each view with choices of its own. Given all of them at once, torchvision would treat them alike."""
    results = []
    for views in zip(*(_holder(sample, place)[place[-1]] for place in places), strict=True):
        one = {name: copy.copy(value) if isinstance(value, dict) else value for name, value in sample.items()}
        for place, view in zip(places, views, strict=True):
            _holder(one, place)[place[-1]] = view
        results.append(apply(one))
    for place in places:
        values = [_holder(result, place)[place[-1]] for result in results]
        _holder(sample, place)[place[-1]] = values if is_pil(values[0]) else sys.modules["torch"].stack(values)
    return sample


class _OnImages:
    """Applies a transform to the images and masks that `Image` decoded, and keeps the other fields from it."""

    def __init__(self, transform: Any, steps: list[Any], places: dict[Place, bool]) -> None:
        self._transform, self._places = transform, places
        v2 = [_is_from("torchvision.transforms.v2", step) for step in steps if _is_from("torchvision.", step)]
        self._is_v2 = all(v2)
        if not self._is_v2 and len(places) > 1:
            raise ConfigError(
                f"torchvision's v1 transforms take one image, and decode makes {len(places)} "
                f"({', '.join(repr(place[-1]) for place in places)}): "
                "write `from torchvision.transforms import v2`, whose transforms treat images and masks alike"
            )
        converters = (name for step in steps if (name := type(step).__name__) in _CONVERTERS)
        self._needs_pil = next(converters, None) in _FROM_PIL

    def __call__(self, sample: dict[str, Any]) -> Any:
        given = {place: self._given(_holder(sample, place)[place[-1]], mask) for place, mask in self._places.items()}
        fields = {name: value for name, value in sample.items() if all(name != place[0] for place in given)}
        others = self._other_targets(fields, next(iter(given.values())))
        if len(given) + len(others) == 1:
            results = {place: self._transform(value) for place, value in given.items()}
        else:
            results = self._transform(given | others)
        for place, value in results.items():
            if isinstance(place, str):
                sample[place] = value
            else:
                _holder(sample, place)[place[-1]] = self._plain(value)
        return sample

    def _given(self, value: Any, is_mask: bool) -> Any:
        torch = sys.modules["torch"]
        if is_pil(value) and not is_mask:
            return value
        if self._needs_pil and not (is_mask and self._is_v2):
            return value if is_pil(value) else pil_image(np.asarray(value), is_mask)
        tensor = torch.as_tensor(np.array(value)[None] if is_pil(value) else value)
        if not self._is_v2:
            return tensor
        kinds = sys.modules["torchvision.tv_tensors"]
        return (kinds.Mask if is_mask else kinds.Image)(tensor)

    def _other_targets(self, fields: dict[str, Any], image: Any) -> dict[Any, Any]:
        """Return the fields that hold torchvision's own types, such as boxes, which must move with the image."""
        sides = (image.height, image.width) if is_pil(image) else tuple(image.shape[-2:])
        targets = {}
        for name, value in fields.items():
            inside = value.values() if isinstance(value, dict) else [value]
            if self._is_v2 and any(_is_from("torchvision.", item) or is_pil(item) for item in inside):
                targets[name] = value
            elif sides in (tuple(getattr(value, "shape", ())[-2:]), tuple(getattr(value, "shape", ())[:2])):
                raise RecipeError(
                    f"the field {name!r} has the image's height and width, and torchvision would crop or flip the "
                    f"image without it: for a mask write decode={{{name!r}: lambda b: tv_tensors.Mask(decoder(b))}} "
                    'and use v2 transforms; otherwise write transform=lambda s: s | {"image": transform(s["image"])} '
                    'with decoders.Image(..., output="tensor")'
                )
        return targets

    @staticmethod
    def _plain(value: Any) -> Any:
        torch = sys.modules["torch"]
        return value.as_subclass(torch.Tensor) if isinstance(value, torch.Tensor) else value
