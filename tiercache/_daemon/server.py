"""An engine, and what its sessions share. It runs in the daemon, or in a client that has no daemon."""

import asyncio
import logging
import os
import secrets
import time
import weakref
from typing import Any, Protocol

from tiercache._base.identity import Guest, Identity
from tiercache._base.settings import Settings
from tiercache._base.version import __version__
from tiercache._daemon.claims import Claims
from tiercache._daemon.guests import CredentialProviders
from tiercache._daemon.sampling import SampledConnection, WaitSampler
from tiercache._engine.context import ClientProcess
from tiercache._engine.engine import Engine
from tiercache._origins.registry import BorrowedStores, Stores
from tiercache._protocol import messages, sockets

log = logging.getLogger("tiercache")

_BEAT_SECONDS = 0.5
_HOUSEKEEPING_SECONDS = 1.0
_FROZEN_SECONDS = 6.0


class ServedConnection(Protocol):
    """What the server needs to know of a `session.Session`."""

    client: ClientProcess
    task: asyncio.Task[None]
    doing: SampledConnection | None
    is_busy: bool
    is_provider: bool

    def beat(self) -> None: ...


def _is_frozen(holder: ServedConnection) -> bool:
    """A client beats once a second while it has a claim or waits for one."""
    return time.monotonic() - holder.client.heard_at > _FROZEN_SECONDS


class Server:
    """Make it inside its event loop. `identity` serves the clients that name no store of their own."""

    is_replaceable = False
    """Whether a client started this daemon, so that another may start one in its place."""

    def __init__(self, settings: Settings, identity: Identity, is_embedded: bool = False) -> None:
        self.engine, self.identity = Engine(settings, is_embedded), identity
        self.gid = None if is_embedded else sockets.group_id(settings.group)
        self._providers: weakref.WeakValueDictionary[tuple[int, Guest], CredentialProviders] = (
            weakref.WeakValueDictionary()
        )
        self._clients: weakref.WeakValueDictionary[tuple[int, str], ClientProcess] = weakref.WeakValueDictionary()
        self.instance = secrets.token_hex(8)
        self.claims = Claims(_is_frozen)
        self.stopping = asyncio.Event()
        self.dashboard_url: str | None = None
        self._sessions: set[ServedConnection] = set()
        self._started_at = self.client_left_at = time.monotonic()
        self._chores = [asyncio.create_task(self._beat()), asyncio.create_task(self._do_housekeeping())]
        self.waits = WaitSampler(self.engine.activity, lambda: (one.doing for one in self._sessions if one.doing))
        if not is_embedded:
            self._chores.append(asyncio.create_task(self.waits.run()))

    @property
    def _readers(self) -> list[ServedConnection]:
        return [session for session in self._sessions if not session.is_provider]

    @property
    def idle_seconds(self) -> float:
        return 0.0 if self._readers else time.monotonic() - self.client_left_at

    @property
    def is_busy(self) -> bool:
        return any(session.is_busy for session in self._sessions)

    def add(self, session: ServedConnection) -> None:
        self._sessions.add(session)

    def client(self, uid: int, client_id: str) -> ClientProcess:
        return self._clients.setdefault((uid, client_id), ClientProcess())

    def stores(self, identity: Identity) -> Stores:
        """Return the stores for a client of the daemon's own user, which may read with the daemon's identity."""
        chosen = self.identity if identity.yields_to(self.identity) else identity
        return self.engine.stores(chosen.key, lambda: Stores(chosen))

    def guest_stores(self, uid: int, guest: Guest, identity: Identity) -> tuple[Stores, CredentialProviders]:
        """The user is part of the key, so no guest can get at the keys that another has lent."""
        providers = self._providers.setdefault((uid, guest), CredentialProviders())

        def make() -> Stores:
            if guest.borrows:
                return BorrowedStores(identity, providers.ask, self.stores(self.identity))
            return Stores(identity, providers.ask)

        return self.engine.stores((uid, guest, identity.key), make), providers

    def forget(self, session: ServedConnection) -> None:
        self._sessions.discard(session)
        self.claims.end_all(session)
        self.client_left_at = time.monotonic()

    def status(self) -> dict[str, Any]:
        settings, tiers = self.engine.settings, self.engine.tiers
        return {
            "pid": os.getpid(),
            "version": __version__,
            "protocol": messages.VERSION,
            "dashboard_url": self.dashboard_url,
            "dir": str(settings.dir),
            "socket": str(settings.socket_path),
            "group": settings.group,
            "network": settings.network,
            "prices": settings.prices,
            "uptime_seconds": round(time.monotonic() - self._started_at, 1),
            "clients": len({session.client for session in self._readers}),
            "ram": {"used_bytes": tiers.ram.pool.filled_bytes, "limit_bytes": tiers.ram.limit_bytes},
            "disk": {
                "used_bytes": tiers.disk.pool.filled_bytes if tiers.disk else 0,
                "limit_bytes": tiers.disk.limit_bytes if tiers.disk else 0,
            },
        }

    async def close(self) -> None:
        tasks = [*self._chores, *(session.task for session in self._sessions)]
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        await self.engine.close()

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(_BEAT_SECONDS)
            for session in list(self._sessions):
                session.beat()

    async def _do_housekeeping(self) -> None:
        while True:
            await asyncio.sleep(_HOUSEKEEPING_SECONDS)
            try:
                await self.engine.do_housekeeping()
            except Exception:
                log.exception("housekeeping failed")
