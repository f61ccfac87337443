"""An engine on a thread of the client's own process, for when there is no daemon."""

import asyncio
import atexit
import contextlib
import os
import socket
import threading
from concurrent.futures import Future

from tiercache._base import machine
from tiercache._base.identity import Identity
from tiercache._base.settings import Settings
from tiercache._base.units import MIB
from tiercache._daemon.server import Server

# Every rank and worker may come to have one, so each takes little.
_MAX_RAM_BYTES = 512 * MIB
_EXIT_SECONDS = 5.0


class Embedded:
    """It has no disk tier, which only a daemon may own, but it adds to the directory's ledger."""

    def __init__(self, settings: Settings) -> None:
        ram_bytes = min(settings.ram_limit or machine.memory_bytes() // 32, _MAX_RAM_BYTES)
        settings = settings.model_copy(update={"ram_limit": ram_bytes, "disk_limit": 0})
        with contextlib.suppress(OSError):
            settings.dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._pid = os.getpid()
        started: Future[tuple[asyncio.AbstractEventLoop, Server]] = Future()
        self._thread = threading.Thread(
            target=lambda: asyncio.run(self._run(settings, started)), name="tiercache-engine", daemon=True
        )
        self._thread.start()
        self._loop, self._server = started.result()
        atexit.register(self.save)

    @staticmethod
    async def _run(settings: Settings, started: "Future[tuple[asyncio.AbstractEventLoop, Server]]") -> None:
        try:
            server = Server(settings, Identity({}))
        except Exception as error:
            started.set_exception(error)
            return
        server.engine.is_logged = False  # its client passes the warnings on
        started.set_result((asyncio.get_running_loop(), server))
        await server.stopping.wait()
        await server.close()

    def connect(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        self._loop.call_soon_threadsafe(self._server.attach, theirs)
        return ours

    def save(self) -> None:
        """Write the ledger now. At exit no thread can be started, so the loop's own does it."""
        if os.getpid() == self._pid:
            saved = threading.Event()

            def work() -> None:
                self._server.engine.books.save_now()
                saved.set()

            self._loop.call_soon_threadsafe(work)
            saved.wait(_EXIT_SECONDS)
