"""What is to be stored. It may be far larger than the daemon's memory, so it is handled a piece at a time."""

import hashlib
import os
import weakref
from collections.abc import Iterator
from typing import TypeAlias

from tiercache._base.units import MIB

PIECE_BYTES = MIB


class FileBody:
    """A client's file, which slices like bytes. It has a descriptor of its own, since threads outlive requests."""

    def __init__(self, fd: int) -> None:
        self._fd = os.dup(fd)
        weakref.finalize(self, os.close, self._fd)
        self._size = os.fstat(fd).st_size

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, part: slice) -> bytes:
        start, stop, _ = part.indices(self._size)
        return os.pread(self._fd, stop - start, start)


Body: TypeAlias = bytes | FileBody


def pieces(body: Body) -> Iterator[bytes]:
    return (body[at : at + PIECE_BYTES] for at in range(0, len(body), PIECE_BYTES))


def sha256_of(body: Body) -> str:
    state = hashlib.sha256()
    for piece in pieces(body):
        state.update(piece)
    return state.hexdigest()
