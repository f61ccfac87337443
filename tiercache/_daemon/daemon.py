"""The daemon's life: start, accept clients, mend its directory, and leave when told or idle."""

import asyncio
import contextlib
import gc
import logging
import os
import signal
import time
from collections.abc import Callable

import uvloop

from tiercache._base import allocator, descriptors
from tiercache._base.identity import Identity
from tiercache._base.settings import Settings
from tiercache._base.units import format_size, format_usd
from tiercache._cost.ledger import LedgerFile, total
from tiercache._daemon.home import Home, TakenError
from tiercache._daemon.server import Server
from tiercache._daemon.session import Session
from tiercache._dashboard.site import Site
from tiercache._origins.transport import shrink_pools
from tiercache.errors import TiercacheError

log = logging.getLogger("tiercache")

_WATCH_SECONDS = 0.5
_COLLECTING_SHARE = 0.01


def serve(settings: Settings, *, leaves_when_idle: bool, on_ready: Callable[[], None] = lambda: None) -> None:
    """Run until stopped. It must be called in the main thread."""
    os.umask(0o077)  # the directory may be one that others can enter
    allocator.return_large_arrays()
    descriptors.raise_limit()
    uvloop.run(_Daemon(settings, leaves_when_idle).run(on_ready))


def _reopen_log() -> None:
    for handler in logging.getLogger().handlers:
        if isinstance(handler, logging.FileHandler):
            with contextlib.suppress(OSError):
                handler.close()  # the next record opens it again


class _Daemon:
    def __init__(self, settings: Settings, leaves_when_idle: bool) -> None:
        self._settings = settings
        self._idle_limit = settings.idle_seconds if leaves_when_idle else float("inf")
        self._home = Home(settings)
        self._server: Server
        self._shrunk_at = self._collected_at = self._may_collect_at = time.monotonic()

    async def run(self, on_ready: Callable[[], None]) -> None:
        try:
            self._server = server = Server(self._settings, Identity.of_this_process(self._settings))
            server.is_replaceable = self._idle_limit < float("inf")
            for number in (signal.SIGTERM, signal.SIGINT):
                asyncio.get_running_loop().add_signal_handler(number, server.stopping.set)
            if server.peering:
                await server.peering.start()
            site = Site(server.engine, server.status, server.gid)
            server.dashboard_url = await site.start()
            self._start_accepting()
            # A cold epoch keeps thousands of objects alive for a moment, which would set off full collections.
            gc.freeze()
            gc.set_threshold(50_000, 20, 20)
            status = server.status()
            limits = (format_size(status[tier]["limit_bytes"]) for tier in ("ram", "disk"))
            log.info("serving at %s with %s of RAM and %s of disk", self._settings.socket_path, *limits)
            on_ready()
            await self._watch(site)
            site.drain()
            self._stop_accepting()
            await server.close()
            await site.close()
            used = total(LedgerFile(self._settings.dir).entries())
            log.info(
                "stopped; the ledger has %d GET, %d HEAD and %d LIST requests, %s fetched, %s",
                *(used.get, used.head, used.list, format_size(used.bytes), format_usd(used.cost_usd)),
                extra={"ledger": used.summary()},
            )
        finally:
            self._home.close()

    def _start_accepting(self) -> None:
        asyncio.get_running_loop().add_reader(self._home.listener.fileno(), self._accept)

    def _stop_accepting(self) -> None:
        if self._home.listener.fileno() >= 0:
            asyncio.get_running_loop().remove_reader(self._home.listener.fileno())
        self._home.stop_listening()

    def _accept(self) -> None:
        try:
            while True:
                Session(self._server, self._home.listener.accept()[0])
        except BlockingIOError:
            pass
        except OSError as error:
            self._server.engine.warn(f"cannot accept a client ({error}): raise the daemon's `ulimit -n`")
            self._stop_accepting()  # until the next look round, rather than spin

    async def _watch(self, site: Site) -> None:
        server = self._server
        while not server.stopping.is_set():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(server.stopping.wait(), _WATCH_SECONDS)
            # Where nothing else would keep them, pins and warmed data that waits for its job keep the daemon.
            pinned = bool(server.engine.tiers.tenants.kept)
            unwanted = self._idle_limit < float("inf") and not self._home.has_lock
            is_idle = min(server.idle_seconds, site.idle_seconds) > max(self._idle_limit, _WATCH_SECONDS)
            if (unwanted and server.idle_seconds) or (is_idle and (server.engine.tiers.disk or not pinned)):
                return
            if not server.stopping.is_set():
                self._close_connections()
                self._collect_garbage()
                await self._mend()

    def _close_connections(self) -> None:
        """Once a client has left and nothing is being fetched, close the connections that it needed to the stores."""
        engine = self._server.engine
        if self._server.client_left_at > self._shrunk_at and not (engine.plans or engine.tiers.flights.active):
            shrink_pools()
            self._shrunk_at = time.monotonic()

    def _collect_garbage(self) -> None:
        """Once a client has left, free the cycles that its requests made, in a small share of one core."""
        began_at, cpu_seconds = time.monotonic(), time.thread_time()
        if self._server.client_left_at > self._collected_at and began_at > self._may_collect_at:
            gc.collect()
            allocator.return_free_memory()
            self._collected_at = began_at
            self._may_collect_at = began_at + (time.thread_time() - cpu_seconds) / _COLLECTING_SHARE

    async def _mend(self) -> None:
        """Put back what somebody deleted. If another daemon came first, leave, and the clients go to it."""
        home, disk = self._home, self._server.engine.tiers.disk
        try:
            if not home.has_lock:
                self._stop_accepting()
                self._home = Home(self._settings)
                home.close()
                _reopen_log()
                self._start_accepting()
            elif not home.has_socket:
                self._stop_accepting()
                home.listen()
                self._start_accepting()
        except TakenError as error:
            log.warning("leaving, because %s", error)
            self._server.stopping.set()
            if disk:
                disk.abandon()
        except (OSError, TiercacheError) as error:
            self._server.engine.warn(f"cannot restore {self._settings.dir}: {error}")
        else:
            if disk:
                await disk.mend()
