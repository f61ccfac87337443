"""How recent a listing or a version must be for this process to open a dataset from it.

By default the store must have been asked after this process started, and after whatever answers its earlier opens
used. Ranks that start together therefore share one listing, while a new job, or a second open, sees the store as it
is. For local files, the filesystem must have been asked after this open began. The daemon ignores all of this for a
client that has set `TIERCACHE_METADATA_TTL`. Times are from the wall clock, which containers share.
"""

import contextlib
import os
import time
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

from tiercache._client import spilling
from tiercache._client.connector import Connector

_REMEMBERED_PREFIXES = 1024


def _process_start() -> float:
    """Return when this process started, or failing that the present time."""
    now = time.time()
    with contextlib.suppress(OSError):
        ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
        age_seconds = time.clock_gettime(time.CLOCK_BOOTTIME) - (ticks + 1) / os.sysconf("SC_CLK_TCK")
        return now - max(0.0, age_seconds)
    return now


@dataclass
class _Open:
    is_repeat: bool
    began_at: float = field(default_factory=time.time)
    used: dict[str, float] = field(default_factory=dict)


_used = {"": _process_start()}
"""For each prefix that this process has opened, when the store was asked for the answer that it used."""
_current: ContextVar[_Open | None] = ContextVar("tiercache_open", default=None)


@contextlib.contextmanager
def opening(connector: Connector, is_repeat: bool = False) -> Iterator[None]:
    """Treat the listings and HEADs in this block as one open of a dataset. A block inside another adds nothing.

    Large tables that are made in the block go to the disk tier of the connector's daemon.
    An open that `is_repeat`, as of a pickled dataset, wants what was seen before, so it accepts older answers too.
    """
    if _current.get() is not None:
        yield
        return
    token = _current.set(current := _Open(is_repeat))
    try:
        with spilling.through(connector):
            yield
    finally:
        _current.reset(token)
        if not is_repeat:
            _remember(current.used)


def _remember(used: dict[str, float]) -> None:
    """Add to `_used`. Its oldest entries are merged into that of the empty prefix, which covers every URL."""
    _used.update({prefix: max(at, _used.get(prefix, 0.0)) for prefix, at in used.items()})
    for prefix in list(_used)[1:-_REMEMBERED_PREFIXES]:
        _used[""] = max(_used[""], _used.pop(prefix, 0.0))


def asked_after(prefix: str) -> float | None:
    """Return the time after which the store must have been asked about these URLs, or None outside an open."""
    if (current := _current.get()) is None:
        return None
    if current.is_repeat:
        return 0.0
    if "file://".startswith(prefix[:7]):
        return current.began_at
    return max(at for old, at in _used.copy().items() if old.startswith(prefix) or prefix.startswith(old))


def note_used(prefix: str, asked_at: float) -> None:
    """Record that the present open has used an answer about these URLs, so that no later open does."""
    if current := _current.get():
        current.used[prefix] = max(asked_at, current.used.get(prefix, 0.0))


def _forked() -> None:
    _remember({"": time.time()})
    _current.set(None)


os.register_at_fork(after_in_child=_forked)
