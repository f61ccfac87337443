"""Telling glibc which freed memory to keep. Other C libraries ignore all of this.

It returns a loader's memory too early: faulting that in again for each batch of `bytes` takes longer than
copying the batch does. And it keeps too much of a daemon's, whose indexes are large arrays that are often replaced.
"""

import ctypes
import functools

from tiercache._base.units import MIB

_LARGEST_THRESHOLD_BYTES = 32 * MIB
_HEAP_BYTES = 64 * MIB
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -2, -3, -8


def _set(options: dict[int, int]) -> None:
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        for option, value in options.items():
            mallopt(option, value)


def return_large_arrays() -> None:
    _set({_M_MMAP_THRESHOLD: MIB, _M_TRIM_THRESHOLD: 8 * MIB, _M_ARENA_MAX: 2})


def keep_small_batches() -> None:
    """Its thresholds follow the largest block that it has seen come and go, so this changes no setting."""
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    libc.free(ctypes.c_void_p(libc.malloc(ctypes.c_size_t(_LARGEST_THRESHOLD_BYTES - MIB))))


def keep_batches_of(size_bytes: int) -> None:
    """Large batches span several of a thread's heaps, which only padding of a whole heap keeps."""
    if size_bytes > _LARGEST_THRESHOLD_BYTES:
        _keep_heaps()


@functools.cache
def _keep_heaps() -> None:
    _set({_M_MMAP_THRESHOLD: _LARGEST_THRESHOLD_BYTES, _M_TRIM_THRESHOLD: 2 * _HEAP_BYTES, _M_TOP_PAD: _HEAP_BYTES})
