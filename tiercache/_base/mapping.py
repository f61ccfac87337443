"""Mapping a memory file so that it can use huge pages, which need an aligned address."""

import contextlib
import ctypes
import mmap
import weakref

import numpy as np

from tiercache._base.linux import checked
from tiercache._base.units import MIB

HUGE_PAGE_BYTES = 2 * MIB
MADV_POPULATE_READ = 22
MADV_POPULATE_WRITE = 23
MADV_COLLAPSE = 25

_MAP_FIXED = 0x10
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t  # so that a failure is negative
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
_libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t
_libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def _map(address: int | None, size_bytes: int, protection: int, flags: int, fd: int) -> int:
    return checked(_libc.mmap(address, size_bytes, protection, flags, fd, 0))


def map_aligned(fd: int, size_bytes: int) -> memoryview:
    """Map a file shared and writable, aligned for huge pages. The mapping lasts as long as any view of it."""
    room_bytes = size_bytes + HUGE_PAGE_BYTES
    room = _map(None, room_bytes, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)
    address = room + -room % HUGE_PAGE_BYTES
    memory = (ctypes.c_ubyte * size_bytes).from_address(address)
    weakref.finalize(memory, _libc.munmap, room, room_bytes).atexit = False
    _map(address, size_bytes, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED, fd)
    return memoryview(memory).cast("B")


def huge_buffer(size_bytes: int) -> memoryview:
    """Return private memory in huge pages where the kernel gives them, which cost far less to fault in and to free."""
    memory = mmap.mmap(-1, size_bytes + -size_bytes % HUGE_PAGE_BYTES, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)[:size_bytes]


def map_for_reading(fd: int, size_bytes: int) -> memoryview:
    """Map a file read-only, for as long as any view of it lives. Unlike `mmap.mmap`, this holds no descriptor."""
    address = _map(None, size_bytes, mmap.PROT_READ, mmap.MAP_SHARED, fd)
    memory = (ctypes.c_ubyte * size_bytes).from_address(address)
    weakref.finalize(memory, _libc.munmap, address, size_bytes).atexit = False
    return memoryview(memory).cast("B").toreadonly()


def unmap_pages(view: memoryview) -> None:
    """Drop a view's pages from this process, if it is of a `map_for_reading`. The file keeps their contents."""
    if isinstance(view.obj, ctypes.Array):
        advise(np.frombuffer(view, np.uint8).ctypes.data, len(view), mmap.MADV_DONTNEED)


def address_of(view: memoryview) -> int:
    """Return the memory address at which a writable view starts."""
    return ctypes.addressof(ctypes.c_char.from_buffer(view))


def advise(address: int, size_bytes: int, advice: int) -> None:
    """Call `madvise` on the pages that hold these bytes, without the GIL. A refusal by the kernel is ignored."""
    skew = address % mmap.PAGESIZE
    _libc.madvise(address - skew, size_bytes + skew, advice)
