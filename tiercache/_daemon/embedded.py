"""An engine on a thread of the client's own process, for when there is no daemon."""

import asyncio
import atexit
import contextlib
import gc
import multiprocessing.util
import os
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

from tiercache._base import machine
from tiercache._base.identity import Identity
from tiercache._base.memory import address_space_bytes
from tiercache._base.settings import Settings
from tiercache._base.units import MIB
from tiercache._daemon.server import Server
from tiercache._daemon.session import Session

# Every rank and worker may come to have one, so each takes little.
_MAX_RAM_BYTES = 512 * MIB
_SAVE_SECONDS = 5.0
_DRAIN_SECONDS = 30.0
_POLL_SECONDS = 0.05


class Embedded:
    """An engine in the client's process. It has no disk tier, but it adds to the directory's ledger.

    `on_gone` is called, on the engine's thread, once it has retired and closed its connections.
    """

    def __init__(self, settings: Settings, on_gone: Callable[[], None]) -> None:
        # The arena is mapped by the engine and again by the client, and both count against `ulimit -v`.
        ram_bytes = min(settings.ram_limit or min(machine.memory_bytes(), address_space_bytes()) // 32, _MAX_RAM_BYTES)
        settings = settings.model_copy(update={"ram_limit": ram_bytes, "disk_limit": 0})
        with contextlib.suppress(OSError):
            settings.dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._pid = os.getpid()
        self._server: Server | None = None
        started: Future[asyncio.AbstractEventLoop] = Future()

        def live() -> None:
            asyncio.run(self._run(settings, started))
            on_gone()
            gc.collect()  # the engine's parts refer to each other, and so keep the arena

        self._thread = threading.Thread(target=live, name="tiercache-engine", daemon=True)
        self._thread.start()
        self._loop = started.result()
        atexit.register(self.save)
        # Workers of multiprocessing skip atexit, and drop the finalizers made while they were unpickled.
        self._save_when_worker_ends()
        multiprocessing.util.register_after_fork(self, Embedded._save_when_worker_ends)

    def _save_when_worker_ends(self) -> None:
        multiprocessing.util.Finalize(None, self.save, exitpriority=0)

    async def _run(self, settings: Settings, started: "Future[asyncio.AbstractEventLoop]") -> None:
        try:
            self._server = server = Server(settings, Identity({}), is_embedded=True)
        except Exception as error:
            started.set_exception(error)
            return
        started.set_result(asyncio.get_running_loop())
        await server.stopping.wait()
        deadline = time.monotonic() + _DRAIN_SECONDS
        while any(session.request for session in server.sessions) and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)
        await server.close()
        self._server = None

    def _soon(self, work: Callable[[Server], object]) -> None:
        with contextlib.suppress(RuntimeError):  # it has retired
            self._loop.call_soon_threadsafe(lambda: self._server and work(self._server))

    def connect(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        self._soon(lambda server: Session(server, theirs))
        return ours

    def retire(self) -> None:
        self._soon(lambda server: server.stopping.set())

    def save(self) -> None:
        """Write the ledger now. At exit no thread can be started, so the loop's own does it."""
        if os.getpid() != self._pid:
            return
        saved, deadline = threading.Event(), time.monotonic() + _SAVE_SECONDS

        def work(server: Server) -> None:
            server.engine.books.save_now()
            saved.set()

        self._soon(work)
        while self._thread.is_alive() and time.monotonic() < deadline and not saved.wait(_POLL_SECONDS):
            pass
