"""The nodes that share their caches, as this one knows them."""

import asyncio
import contextlib
import math
import socket
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from tiercache._base.ranges import Ints
from tiercache._base.settings import Settings
from tiercache._cost.usage import Entry
from tiercache._peers import membership, messages, placement
from tiercache._peers.channel import BROKEN, Channel, Keys, NotAuthenticError
from tiercache._peers.membership import Address
from tiercache._peers.peer import TICK_SECONDS, Peer

FAILURES = ("connection", "timeout", "secret", "damaged", "no_identity", "no_access", "full", "failed")

_LOOKUP_SECONDS = 5.0
_LEDGER_SECONDS = 5.0
_LEDGERS_AT_ONCE = 32


async def _ledger_of(channel: Channel) -> list[Entry]:
    channel.send(messages.GetLedger())
    entries: list[Entry] = []
    while isinstance(page := (await channel.receive())[0], messages.Ledger):
        if not page.entries:
            return entries
        entries += page.entries
    raise NotAuthenticError("it answered what was not asked")


class Fleet:
    """The members, and which of them owns what. It raises `ConfigError` for settings that cannot work."""

    def __init__(self, settings: Settings, warn: Callable[[str], None]) -> None:
        self.listen = self.bound = membership.parse_listen(settings.peer_listen)
        self._entries = membership.parse_peers(settings.peers or "", self.listen.port)
        self.keys, self.warn = Keys(settings), warn
        self.failures = Counter[str]()
        """The times that a peer did not serve this node, by their kind."""
        self.refused = 0
        """The connections that this node closed, because they did not prove the secret."""
        self.peers: dict[Address, Peer] = {}
        self._placements: dict[bytes, tuple[float, list[Peer], placement.Words]] = {}
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self, bound: Address) -> None:
        """Find the members, now that this node listens at `bound`."""
        self.bound, self._tasks = bound, [asyncio.create_task(self._tick())]
        if membership.is_dns_name(self._entries):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._look_up(), _LOOKUP_SECONDS)
            self._tasks.append(asyncio.create_task(self._follow_dns()))
        else:
            self._set_members(self._entries)

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        for peer in self.peers.values():
            peer.close(cancels=True)

    def suggest_members(self, text: str) -> None:
        """Take the nodes that a scheduler has named, unless the settings name them."""
        if not self._entries:
            self._set_members(membership.parse_peers(text, self.bound.port))

    def _set_members(self, addresses: list[Address]) -> None:
        old, self.peers = self.peers, {}
        for address in addresses:
            is_self = membership.is_this_node(address, self.listen, self.bound)
            self.peers[address] = old.pop(address) if address in old else Peer(address, self, is_self)
        for peer in old.values():
            peer.close()
        self.review()

    async def _look_up(self) -> None:
        family = socket.AF_INET6 if ":" in self.bound.host else socket.AF_INET
        try:
            self._set_members(await membership.resolve(self._entries[0], family))
        except (OSError, UnicodeError) as error:
            self.warn(f"cannot look up the peers at {self._entries[0].host} ({error}), so they stay as they were")

    async def _follow_dns(self) -> None:
        while True:
            await asyncio.sleep(_LOOKUP_SECONDS)
            await self._look_up()

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            for peer in self.peers.values():
                peer.tick()

    def review(self) -> None:
        self._placements.clear()

    def owners(self, store: bytes, digests: placement.Words, offsets: Ints) -> list[Peer | None]:
        """Return the owner of each block among the members that can serve this store. None stands for this node."""
        now = time.monotonic()
        if store not in self._placements or self._placements[store][0] <= now:
            working = [peer for peer in self.peers.values() if not peer.problem]
            bars = [peer.bars[store].until if store in peer.bars else 0.0 for peer in working]
            able = [peer for peer, until in zip(working, bars, strict=True) if until <= now]
            valid_until = min((until for until in bars if until > now), default=math.inf)
            self._placements[store] = valid_until, able, placement.node_keys([str(peer.address) for peer in able])
        _, able, keys = self._placements[store]
        if not able:
            return [None] * len(offsets)
        return [None if able[at].is_self else able[at] for at in placement.owners(keys, digests, offsets).tolist()]

    def status(self) -> dict[str, Any]:
        left_out = {str(address): peer.why_left_out() for address, peer in self.peers.items()}
        return {
            "address": str(self.bound),
            "members": len(self.peers),
            "left_out": {address: why for address, why in left_out.items() if why},
            "failures": {kind: self.failures[kind] for kind in FAILURES},
            "refused": self.refused,
            "tls": self.keys.client_tls is not None,
        }

    async def ledgers(self, take: Callable[[list[Entry]], None]) -> tuple[int, dict[str, str]]:
        """Give each other node's ledger to `take`. Return how many answered, and why each of the others did not."""
        turns, seen, missing = asyncio.Semaphore(_LEDGERS_AT_ONCE), {self.keys.instance}, {}

        async def ask(address: Address) -> None:
            try:
                async with turns, asyncio.timeout(_LEDGER_SECONDS):
                    with contextlib.closing(await Channel.open(*address, self.keys)) as channel:
                        entries = await _ledger_of(channel)
            except BROKEN as error:
                missing[str(address)] = str(error) or "it did not answer in time"
            else:
                if channel.instance not in seen:  # a node may be listed under two names
                    seen.add(channel.instance)
                    take(entries)

        await asyncio.gather(*(ask(address) for address, peer in self.peers.items() if not peer.is_self))
        return len(seen) - 1, missing
