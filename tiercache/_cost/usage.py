"""The quantities that are counted, and how they are summed up for people."""

from typing import Any, NamedTuple

import msgspec

from tiercache._cost.prices import Rate


class Account(NamedTuple):
    """Whom a count is charged to. The purpose is why a request was made, or what a read was for."""

    job: str
    dataset: str
    purpose: str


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

    def add(self, other: "Usage") -> None:
        for name in self.__struct_fields__:
            setattr(self, name, getattr(self, name) + getattr(other, name))

    def since(self, earlier: "Usage") -> "Usage":
        return Usage(*(getattr(self, name) - getattr(earlier, name) for name in self.__struct_fields__))

    def summary(self) -> dict[str, Any]:
        """The shape of `tiercache stats --json`."""
        served = {"ram": self.ram_bytes, "disk": self.disk_bytes, "origin": self.origin_bytes}
        return {
            "origin": {"get": self.get, "head": self.head, "list": self.list, "bytes": self.bytes},
            "served_bytes": served,
            "served_reads": {"ram": self.ram_reads, "disk": self.disk_reads, "origin": self.origin_reads},
            "hit_rate": (self.ram_bytes + self.disk_bytes) / max(1, sum(served.values())),
            "cost_usd": self.cost_usd,
            "saved_usd": self.baseline_usd - self.cost_usd,
            "prices_guessed": self.guessed_requests > 0,
            "corrupt_reads": self.corrupt_reads,
        }


def charge(usage: Usage, rate: Rate, guessed: bool, operation: str, status: int, body_bytes: int) -> None:
    """Count one request. Only the bytes of objects count, not those of listings or error pages."""
    if operation == "get":
        usage.get += 1
    elif operation == "head":
        usage.head += 1
    elif operation == "list":
        usage.list += 1
    usage.cost_usd += rate.request_usd(operation, status)
    usage.guessed_requests += guessed
    if operation == "get" and 200 <= status < 300:
        usage.bytes += body_bytes
        usage.cost_usd += body_bytes * rate.byte_usd
