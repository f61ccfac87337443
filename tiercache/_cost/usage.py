"""The quantities that are counted, and how they are summed up for people."""

import enum
import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec


class Account(NamedTuple):
    """Whom a count is charged to. The purpose is why a request was made, or what a read was for."""

    job: str
    dataset: str
    purpose: str


class Counting(enum.Enum):
    """How the ledger counts a read as hits and misses. The requests that it causes are always counted."""

    SERVED = 0
    """Each range is a hit or a miss."""
    UNCOUNTED = 1
    """The read only leads to another, as that of a derived block's source does, so it is neither."""
    REPEATED = 2
    """The ranges were counted when they were looked up, so only what must now be fetched counts, as a miss."""
    ELSEWHERE = 3
    """The reader got the ranges by itself. They count as misses, and nothing is read."""


class Usage(msgspec.Struct):
    """Counts that only grow. `baseline_usd` is what the reads served would cost straight from the store."""

    get: int = 0
    head: int = 0
    list: int = 0
    bytes: int = 0
    cost_usd: float = 0.0
    guessed_requests: int = 0
    ram_bytes: int = 0
    disk_bytes: int = 0
    origin_bytes: int = 0
    ram_reads: int = 0
    disk_reads: int = 0
    origin_reads: int = 0
    baseline_usd: float = 0.0
    corrupt_reads: int = 0
    unread_bytes: int = 0
    put: int = 0
    peer_bytes: int = 0
    peer_reads: int = 0
    peer_received_bytes: int = 0
    peer_sent_bytes: int = 0

    @classmethod
    def sum(cls, parts: Iterable["Usage"]) -> "Usage":
        return cls(*map(sum, zip(*map(msgspec.structs.astuple, parts), strict=True)))

    @property
    def requests(self) -> int:
        return self.get + self.head + self.list + self.put

    @property
    def served_bytes(self) -> int:
        return self.ram_bytes + self.disk_bytes + self.peer_bytes + self.origin_bytes

    @property
    def has_peers(self) -> bool:
        return bool(self.peer_bytes or self.peer_received_bytes or self.peer_sent_bytes)

    def add(self, other: "Usage") -> None:
        for name, more in zip(self.__struct_fields__, msgspec.structs.astuple(other), strict=True):
            if more:
                setattr(self, name, getattr(self, name) + more)

    def since(self, earlier: "Usage") -> "Usage":
        return Usage(*map(operator.sub, msgspec.structs.astuple(self), msgspec.structs.astuple(earlier)))

    def summary(self, with_peers: bool = False) -> dict[str, Any]:
        """Return the counts as `tiercache stats --json` prints them. The peers' are left out while there are none."""
        with_peers |= self.has_peers
        tiers = ("ram", "disk", *["peer"] * with_peers, "origin")
        traffic = {"received_bytes": self.peer_received_bytes, "sent_bytes": self.peer_sent_bytes}
        return {
            "origin": {"get": self.get, "head": self.head, "list": self.list, "bytes": self.bytes},
            "requests": self.requests,
            "unread_bytes": self.unread_bytes,
            "served_bytes": {tier: getattr(self, f"{tier}_bytes") for tier in tiers},
            "served_reads": {tier: getattr(self, f"{tier}_reads") for tier in tiers},
            "hit_rate": (self.ram_bytes + self.disk_bytes) / max(1, self.served_bytes),
            "cost_usd": self.cost_usd,
            "baseline_usd": self.baseline_usd,
            "saved_usd": self.baseline_usd - self.cost_usd,
            "prices_guessed": self.guessed_requests > 0,
            "corrupt_reads": self.corrupt_reads,
            **({"peer": traffic} if with_peers else {}),
        }


Entry = tuple[str, Account, Usage]
"""A row of the ledger. It starts with a UTC day (2026-12-25) or, once rolled up, a month (2026-12)."""


def charge(usage: Usage, operation: str, size_bytes: int, usd: float, guessed: bool, count: int = 1) -> None:
    """Count requests of one kind, with their bytes and their cost in all."""
    setattr(usage, operation, getattr(usage, operation) + count)
    usage.bytes += size_bytes
    usage.cost_usd += usd
    usage.guessed_requests += guessed * count
