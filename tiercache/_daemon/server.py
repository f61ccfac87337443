"""An engine, and what its sessions share. It runs in the daemon, or in a client that has no daemon."""

import asyncio
import logging
import os
import secrets
import time
import weakref
from collections import OrderedDict
from typing import Any

from tiercache._base.identity import Guest, Identity
from tiercache._base.recent import put_last
from tiercache._base.settings import Settings
from tiercache._base.version import __version__
from tiercache._daemon.claims import Claims
from tiercache._daemon.guests import CredentialProviders
from tiercache._daemon.peering import PeerServer
from tiercache._daemon.sampling import ServedConnection, WaitSampler
from tiercache._engine.context import ClientProcess
from tiercache._engine.engine import Engine
from tiercache._origins.registry import BorrowedStores, Stores
from tiercache._protocol import messages, sockets
from tiercache.errors import ConfigError

log = logging.getLogger("tiercache")

_BEAT_SECONDS = 0.5
_HOUSEKEEPING_SECONDS = 1.0
_IDENTITIES_FOR_PEERS = 4


class Server:
    """An engine with its sessions, made in their event loop. `identity` serves clients that have no credentials."""

    is_replaceable = False
    """Whether a client started this daemon, so that another may start one in its place."""

    def __init__(self, settings: Settings, identity: Identity, is_embedded: bool = False) -> None:
        self.engine, self.identity = Engine(settings, is_embedded), identity
        self.gid = None if is_embedded else sockets.group_id(settings.group)
        self._providers = weakref.WeakValueDictionary[tuple[int, Guest], CredentialProviders]()
        self.clients = weakref.WeakValueDictionary[tuple[int, str], ClientProcess]()
        self.instance = secrets.token_hex(8)
        self.claims = Claims()
        fleet = self.engine.fleet
        self.peering = PeerServer(self.engine, fleet, self._stores_for_peers) if fleet else None
        self._own_identities = OrderedDict[bytes, Identity]()
        self.stopping = asyncio.Event()
        self.dashboard_url: str | None = None
        self.sessions: set[ServedConnection] = set()
        self._started_at = self.client_left_at = time.monotonic()
        self._chores = [asyncio.create_task(self._beat()), asyncio.create_task(self._do_housekeeping())]
        self.waits = WaitSampler(self.engine.activity, self.sessions)
        if not is_embedded:
            self._chores.append(asyncio.create_task(self.waits.run()))

    @property
    def _readers(self) -> list[ServedConnection]:
        return [session for session in self.sessions if not session.is_provider]

    @property
    def idle_seconds(self) -> float:
        used_at = max(self.client_left_at, self.peering.asked_at if self.peering else 0.0)
        return 0.0 if self._readers else time.monotonic() - used_at

    def stores(self, identity: Identity) -> Stores:
        """Return the stores for a client of the daemon's own user, which may read with the daemon's identity."""
        chosen = identity.beside(self.identity)
        if self.peering:
            if chosen.key not in self._own_identities:
                self.peering.note_new_identity()
            put_last(self._own_identities, chosen.key, chosen, _IDENTITIES_FOR_PEERS)
        return self._stores_of(chosen)

    def _stores_of(self, identity: Identity) -> Stores:
        return self.engine.stores(identity.key, lambda: Stores(identity))

    def _stores_for_peers(self, is_for_guest: bool) -> list[Stores]:
        """Return what a peer may be served with: the latest identities of this user's jobs, and then the daemon's.

        A guest's identity is never used. A peer's guest gets only the daemon's, as a guest here would. A daemon that
        a client started has no identity of its own.
        """
        identities = {} if is_for_guest else dict(reversed(self._own_identities.items()))
        if not self.is_replaceable:
            identities[self.identity.key] = self.identity
        return list(map(self._stores_of, identities.values()))

    def guest_stores(self, uid: int, guest: Guest, identity: Identity) -> tuple[Stores, CredentialProviders]:
        """Return a guest's stores and providers. Each user has their own, so none gets the keys that another lent."""
        providers = self._providers.setdefault((uid, guest), CredentialProviders())

        def make() -> Stores:
            if guest.borrows:
                return BorrowedStores(identity, providers.ask, self.stores(self.identity))
            return Stores(identity, providers.ask)

        return self.engine.stores((uid, guest, identity.key), make), providers

    def peer_server(self) -> PeerServer:
        if self.peering is None:
            raise ConfigError("this node's daemon has no peers: set TIERCACHE_PEERS, and run `tiercache stop`")
        return self.peering

    def forget(self, session: ServedConnection) -> None:
        self.sessions.discard(session)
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
            "local_copies_bytes": self.engine.local_files.room_bytes if self.engine.local_files else 0,
            **({"peers": self.engine.fleet.status()} if self.engine.fleet else {}),
        }

    async def close(self) -> None:
        if self.peering:
            await self.peering.close()
        tasks = [*self._chores, *(session.task for session in self.sessions)]
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        await self.engine.close()

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(_BEAT_SECONDS)
            for session in list(self.sessions):
                session.beat()

    async def _do_housekeeping(self) -> None:
        while True:
            await asyncio.sleep(_HOUSEKEEPING_SECONDS)
            try:
                await self.engine.do_housekeeping()
            except Exception:
                log.exception("housekeeping failed")
