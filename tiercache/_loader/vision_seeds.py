"""Seeding torch's random functions for one thread. Torchvision draws from the global generator, which threads share."""

import functools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

_TAKE_A_GENERATOR = frozenset(
    ("rand", "randn", "randint", "randperm", "normal", "bernoulli", "multinomial", "poisson", "_sample_dirichlet")
) | frozenset(("uniform_", "normal_", "random_", "bernoulli_", "exponential_"))
# Older versions of torch take no generator for these.
_FILLED_BY = {"rand_like": "uniform_", "randn_like": "normal_"}


@functools.cache
def _mode() -> Callable[[int], AbstractContextManager[object]]:
    torch = sys.modules["torch"]

    class Seeded(torch.overrides.TorchFunctionMode):  # type: ignore[name-defined, misc]
        def __init__(self, seed: int) -> None:
            super().__init__()
            self._generator = torch.Generator().manual_seed(seed & 0xFFFFFFFF)

        def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
            name, options = getattr(function, "__name__", ""), options or {}
            if name in _TAKE_A_GENERATOR or name in _FILLED_BY:
                device = options.get("device") or getattr(arguments[0] if arguments else None, "device", "cpu")
                if options.get("generator") is None and torch.device(device).type == "cpu":
                    options = {key: value for key, value in options.items() if key != "generator"}
                    if name in _FILLED_BY:
                        function, arguments = getattr(torch.empty_like(*arguments, **options), _FILLED_BY[name]), ()
                        options = {}
                    options["generator"] = self._generator
            return function(*arguments, **options)

    return Seeded


def seeded_torch(seed: int) -> AbstractContextManager[object]:
    """Return a context in which this thread's random CPU tensors follow from `seed`, and not the global generator."""
    return _mode()(seed)
