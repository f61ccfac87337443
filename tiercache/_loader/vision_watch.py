"""Noticing a user's own function that gives torchvision a NumPy image, which it ignores or misreads without a word.

A loader's first samples are made under a profile hook. That sees the calls of one thread, and patches nothing.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any

import numpy as np

from tiercache._base.sample_errors import RecipeError
from tiercache._loader.vision import is_pil

_READ_CHANNELS_LAST = ("ToTensor", "ToImage", "ToPILImage")
_HARMLESS = ("Lambda", "Identity", "ToPureTensor", "PILToTensor")
_MOST_CHANNELS = 4
_USE_TENSORS = (
    'decode the field with decoders.Image(..., output="tensor"), or with output="pil" ahead of ToTensor, '
    "or convert your own array with torch.from_numpy"
)
_MARK_TENSORS = "wrap each image in tv_tensors.Image and each mask in tv_tensors.Mask, or pass the image alone"


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(item)
    else:
        yield value


def _passed_over(step: Any, values: list[Any]) -> str | None:
    """Return an error message if a v2 transform misses a plain tensor. It acts on only the first of them."""
    tensor = sys.modules["torch"].Tensor
    name, plain = type(step).__name__, [value for value in values if type(value) is tensor]
    if not plain or any(is_pil(value) or type(value).__name__ in ("Image", "Video") for value in values):
        return None
    if plain[0].ndim < 2 and type(step).__module__.endswith(("._geometry", "._color")):
        return f"torchvision's {name} takes the first tensor for the image, and that is no image: {_MARK_TENSORS}"
    sides = [value.shape[-2:] for value in values if type(value) in (tensor, np.ndarray)]
    if sides.count(plain[0].shape[-2:]) > 1 and type(step).__module__.endswith("._geometry"):
        return f"torchvision's {name} moves the first tensor, and not the others of its size: {_MARK_TENSORS}"
    return None


def _misuse(step: Any, inputs: Any) -> str | None:
    name, values = type(step).__name__, list(_leaves(inputs))
    shapes = [value.shape for value in values if isinstance(value, np.ndarray) and value.ndim > 1]
    if name in _READ_CHANNELS_LAST:
        is_misread = any(len(shape) == 3 and shape[0] <= _MOST_CHANNELS < min(shape[1:]) for shape in shapes)
        misread = f"torchvision's {name} takes a NumPy image of [C, H, W] for [H, W, C]: {_USE_TENSORS}"
        return misread if is_misread else None
    if (
        name in _HARMLESS
        or hasattr(step, "transforms")
        or np.ndarray in getattr(step, "_transformed_types", [np.ndarray])
    ):
        return None
    if any(is_pil(value) or (isinstance(value, sys.modules["torch"].Tensor) and value.ndim > 1) for value in values):
        return _passed_over(step, values)
    if shapes or any(isinstance(value, bytes) for value in values):
        given = "a NumPy array" if shapes else "the bytes of a file"
        return f"torchvision's {name} does nothing to {given}: {_USE_TENSORS}"
    return None


class VisionWatch:
    """Watches the first `calls` calls of the user's code."""

    def __init__(self, calls: int) -> None:
        self._calls_left = calls

    @property
    def is_due(self) -> bool:
        """Whether to watch the next call. A profiler that the user runs keeps its hook."""
        return self._calls_left > 0 and "torchvision.transforms" in sys.modules and sys.getprofile() is None

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return the function's result, or raise if it misused a transform."""
        misuses: list[str] = []

        def hook(frame: FrameType, event: str, _: object) -> None:
            is_call = event == "call" and frame.f_code.co_name in ("forward", "__call__")
            if is_call and frame.f_globals.get("__name__", "").startswith("torchvision.transforms"):
                given = dict(frame.f_locals)
                if misuse := _misuse(given.pop("self", None), given):
                    misuses.append(misuse)

        sys.setprofile(hook)
        try:
            result = function(*arguments)
        finally:
            if sys.getprofile() is hook:  # the function may have started a profiler
                sys.setprofile(None)
            if misuses:  # it also explains whatever failed after it
                raise RecipeError(misuses[0])
        self._calls_left -= 1
        return result
