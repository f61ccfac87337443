"""Counting the requests, bytes and waits of whatever a thread reads, through any cache."""

import threading
from dataclasses import dataclass, field

from tiercache._cost.usage import Usage


@dataclass(slots=True)
class Spent:
    """What some reads have used, and the seconds for which they waited in the daemon."""

    usage: Usage = field(default_factory=Usage)
    store_seconds: float = 0.0
    disk_seconds: float = 0.0

    def plus(self, other: "Spent") -> "Spent":
        usage = Usage.sum((self.usage, other.usage))
        return Spent(usage, self.store_seconds + other.store_seconds, self.disk_seconds + other.disk_seconds)

    def since(self, earlier: "Spent") -> "Spent":
        store_seconds = self.store_seconds - earlier.store_seconds
        return Spent(self.usage.since(earlier.usage), store_seconds, self.disk_seconds - earlier.disk_seconds)


class ReadMeter:
    """Adds up the reads of the threads that have called `attach`. It is safe across threads."""

    def __init__(self) -> None:
        self.spent = Spent()
        self._lock = threading.RLock()  # the collector may close a file, which adds, at any point

    def attach(self) -> None:
        """Count the calling thread's reads here from now on."""
        _thread.meter = self

    def add(self, spent: Spent) -> None:
        with self._lock:
            self.spent = self.spent.plus(spent)


class _Thread(threading.local):
    meter: ReadMeter | None = None


_thread = _Thread()


def attached_meter() -> ReadMeter | None:
    """Return the meter that counts the calling thread's reads, if one does."""
    return _thread.meter
