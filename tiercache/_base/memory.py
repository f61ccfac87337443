"""Refusing arguments whose batches this process has no memory for."""

import resource

from tiercache._base import machine
from tiercache._base.units import MIB, format_size
from tiercache.errors import ConfigError

_ALWAYS_FITS_BYTES = 256 * MIB


class OutOfMemoryError(ConfigError, MemoryError):
    """Also a MemoryError, for programs that try again with a smaller batch."""


def _limit_bytes() -> int:
    address_space = resource.getrlimit(resource.RLIMIT_AS)[0]
    return min(machine.memory_bytes(), address_space if address_space != resource.RLIM_INFINITY else 1 << 63)


def out_of_memory(what: str) -> OutOfMemoryError:
    return OutOfMemoryError(
        f"there is not enough memory for {what}: this process may use {format_size(_limit_bytes())} in all. "
        "Use a smaller batch_size or smaller samples"
    )


def check_memory(size_bytes: int, what: str) -> None:
    """Raise before an allocation that Linux might grant, and then kill the process for using."""
    if size_bytes > _ALWAYS_FITS_BYTES and size_bytes > _limit_bytes():
        raise out_of_memory(f"{what}, which takes {format_size(size_bytes)}")
