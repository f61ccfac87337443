"""This process's own engine, and whether it is in use. All of the process's clients of a daemon share it."""

import logging
import os
import socket
import threading
import time
from typing import TYPE_CHECKING

from tiercache._base.settings import Settings
from tiercache._client.channel import unmap_abandoned

if TYPE_CHECKING:
    from tiercache._daemon.embedded import Embedded

log = logging.getLogger("tiercache")

_SAVING_SHARE = 0.1
_SAVING_BURST_SECONDS = 2.0

_fallbacks: dict[object, "Fallback"] = {}
# A forked child must not finalise its parent's engines, whose threads it lacks.
_inherited: list[object] = []


class Fallback:
    """The engine that a process uses without a daemon. It is safe across threads, and a forked child makes its own."""

    def __init__(self, settings: Settings, is_permanent: bool) -> None:
        self._settings, self.is_permanent = settings, is_permanent
        self.is_active = is_permanent
        self.probed_at = self.started_at = self._saving_paid_until = float("-inf")
        self.replaced = ""
        """The daemon in whose place this process has started another."""
        self.unfit_instance = ""
        """A daemon that lacks something which this process needs, and is no reason to come back."""
        self._lock = threading.RLock()
        self._engine: Embedded | None = None

    @classmethod
    def of(cls, settings: Settings, is_permanent: bool) -> "Fallback":
        place = settings.dir, settings.socket_path, settings.autostart
        key = place, settings.ram_limit, settings.prices, settings.network, is_permanent
        return _fallbacks.setdefault(key, cls(settings, is_permanent))

    def begin(self, reason: str) -> None:
        with self._lock:
            if not self.is_active:
                log.warning("tiercache: %s; this process reads the store by itself until a daemon is back", reason)
                self.is_active, self.probed_at = True, time.monotonic()

    def end(self) -> None:
        """Return to the daemon. This process's engine finishes its requests, and then frees its memory."""
        with self._lock:
            engine, self._engine, self.is_active = self._engine, None, False
            if engine is not None:
                engine.retire()

    def connect(self) -> socket.socket | None:
        """Return a connection to the engine, or None where the daemon is to be used."""
        with self._lock:
            if not self.is_active:
                return None
            if self._engine is None:
                from tiercache._daemon.embedded import Embedded

                self._engine = Embedded(self._settings, on_gone=unmap_abandoned)
            return self._engine.connect()

    def settle(self) -> None:
        """Write the ledger after a call, since a pool ends its workers with a signal.

        It takes a bounded share of the time. What it skips is written within a second, or at exit.
        """
        engine, now = self._engine, time.monotonic()
        if engine is not None and self._saving_paid_until < now + _SAVING_BURST_SECONDS / _SAVING_SHARE:
            engine.save()
            self._saving_paid_until = max(self._saving_paid_until, now) + (time.monotonic() - now) / _SAVING_SHARE

    @staticmethod
    def start_afresh() -> None:
        """Have a forked child make engines of its own."""
        for one in _fallbacks.values():
            _inherited.append(one._engine)
            one._lock, one._engine, one._saving_paid_until = threading.RLock(), None, float("-inf")


os.register_at_fork(after_in_child=Fallback.start_afresh)
