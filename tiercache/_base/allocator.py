"""Telling glibc which freed memory to keep. Other C libraries ignore all of this.

It returns a loader's memory too early: faulting that in again for each batch takes longer than copying the
batch does. And it keeps too much of a daemon's, whose indexes are large arrays that are often replaced.
"""

import ctypes
import functools
import os

from tiercache._base.units import MIB

_LARGEST_THRESHOLD_BYTES = 32 * MIB
_HEAP_BYTES = 64 * MIB
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -2, -3, -8

_mallopt = getattr(ctypes.PyDLL(None), "mallopt", lambda *_: 0)
_malloc_trim = getattr(ctypes.PyDLL(None), "malloc_trim", lambda *_: 0)


def return_large_arrays() -> None:
    _mallopt(_M_MMAP_THRESHOLD, MIB)
    _mallopt(_M_TRIM_THRESHOLD, 8 * MIB)
    _mallopt(_M_ARENA_MAX, 2)


def return_free_memory() -> None:
    """Give the kernel back the free pages in the middle of the heap too."""
    _malloc_trim(ctypes.c_size_t(0))


def keep_batches_of(size_bytes: int) -> None:
    """Keep such batches' memory. Call it for each read, since `tf.data` has every block over 128 KiB mapped anew."""
    if "MALLOC_MMAP_THRESHOLD_" in os.environ or "MALLOC_TRIM_THRESHOLD_" in os.environ:  # the user has chosen
        return
    _mallopt(_M_MMAP_THRESHOLD, _LARGEST_THRESHOLD_BYTES)
    _keep_freed(size_bytes > _LARGEST_THRESHOLD_BYTES)


@functools.cache
def _keep_freed(is_large: bool) -> None:
    """Have glibc keep freed memory. Large batches span several heaps, which only padding of a whole heap keeps."""
    _mallopt(_M_TRIM_THRESHOLD, 2 * _HEAP_BYTES)
    if is_large:
        _mallopt(_M_TOP_PAD, _HEAP_BYTES)
