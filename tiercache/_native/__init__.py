"""The loops that are written in C. `compiled` is None where the package was installed without a compiler.

Each caller then has a slower way in Python. Callers look `compiled` up here at each use, so tests can take it away.
"""

import importlib
from typing import Protocol


class Compiled(Protocol):
    """The functions that `module.c` lists. They check their arguments, and then work without the GIL."""

    def has_avx2(self) -> bool:
        """Say whether this processor runs the AVX2 loops, and not the portable ones."""


def _load() -> Compiled | None:
    try:
        return importlib.import_module("tiercache._native._compiled")
    except ImportError:
        return None


compiled = _load()
