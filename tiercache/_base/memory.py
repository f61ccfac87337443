"""How much memory this process may use, and refusing arguments whose batches need more."""

import resource

from tiercache._base import machine
from tiercache._base.units import MIB, format_size
from tiercache.errors import ConfigError

_ALWAYS_FITS_BYTES = 256 * MIB


class OutOfMemoryError(ConfigError, MemoryError):
    """A batch does not fit in memory. It is a `MemoryError` too, for programs that retry with a smaller batch."""


def address_space_bytes() -> int:
    """Return the limit that `ulimit -v` sets, which counts what is mapped or reserved, and not only what is used."""
    limit_bytes = resource.getrlimit(resource.RLIMIT_AS)[0]
    return 1 << 63 if limit_bytes == resource.RLIM_INFINITY else limit_bytes


def _limit_bytes() -> int:
    return min(machine.memory_bytes(), address_space_bytes())


def out_of_memory(what: str) -> OutOfMemoryError:
    return OutOfMemoryError(
        f"there is not enough memory for {what}: this process may use {format_size(_limit_bytes())} in all. "
        "Use a smaller batch_size or smaller samples"
    )


def check_memory(size_bytes: int, what: str) -> None:
    """Raise before an allocation that Linux might grant, and then kill the process for using."""
    if size_bytes > _ALWAYS_FITS_BYTES and size_bytes > _limit_bytes():
        raise out_of_memory(f"{what}, which takes {format_size(size_bytes)}")
