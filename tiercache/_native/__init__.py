"""The loops that are written in C. `compiled` is None where the package was installed without a compiler.

Each caller then has a slower way in Python. Callers look `compiled` up here at each use, so tests can take it away.
"""

import importlib
from typing import Any, Protocol

from numpy.typing import NDArray

Resize = tuple[NDArray[Any], NDArray[Any], float, float, float, float, bool, bool]
"""A source, a target, the edge and the ratio of the rows and then of the columns, and whether to mirror and be cubic.

The source is uint8 [H, W, C] with packed rows. The target is uint8 [C, H, W] with any strides, and one channel fills
all its planes. Along an axis, its pixel i covers the source from `edge + i * ratio`. A filter spans at most 64 pixels.
"""


class Compiled(Protocol):
    """The functions that `module.c` lists. They check their arguments, and then work without the GIL."""

    def has_avx2(self) -> bool:
        """Say whether this processor runs the AVX2 loops, and not the portable ones."""

    def resize(self, resizes: list[Resize], /) -> None:
        """Fill each target from its source, with Pillow's bilinear or bicubic filter."""

    def find_libjpeg(self, path: bytes, /) -> bool:
        """Look for libjpeg-turbo among the libraries of a loaded module, and say whether `decode_jpeg` can be used."""

    def decode_jpeg(self, data: bytes, out: NDArray[Any], top: int, left: int, shrink: int, /) -> bool:
        """Fill uint8 [H, W, C] with a part of the image at 1/`shrink` of its size. A suspect file gives False."""

    # Columns of numbers are contiguous arrays of int64.

    def slices(self, source: object, addresses: object, lengths: object) -> list[bytes]:
        """Copy pieces of a buffer into new `bytes`."""

    def scatter(self, target: object, positions: object, source: object, addresses: object, lengths: object) -> None:
        """Copy pieces of a buffer to their positions in another."""

    def join_into(self, target: memoryview, buffers: list[bytes | memoryview]) -> int:
        """Copy buffers to the start of `target`, end to end, and return their length."""

    def checksums(self, hash_address: int, keys: bytes, counts: object, parts: list[memoryview]) -> bytes:
        """Do the work of `segments.checksums_of`, for extents that each have their count of `parts`."""

    def read_pieces(
        self, hash_address: int, directory_fd: int, table: object, count: int, buffer: object, addresses: object
    ) -> list[bytes | int]:
        """Do the work of `segments.read_verified`."""

    def permute(self, table: object, /) -> None:
        """Do the work of `hashing.permute` in place, on three rows of positions, sizes and keys."""

    def count_keys(self, keys: object, limits: object, counts: object) -> None:
        """Fill `counts` with how many of the sorted `keys` are at most each of the `limits`. Each has 24 bytes."""


def _load() -> Compiled | None:
    try:
        return importlib.import_module("tiercache._native._compiled")
    except ImportError:
        return None


compiled = _load()
