"""Who uses the cache, and which of them have gone idle. No I/O: callers supply the time.

A tenant is a dataset, or the one pool of reads that belong to none. Idleness is measured in bytes
that others have read since, not in seconds, so that it means the same for a slow job and a fast one.
A tenant that has never come back is idle as soon as others read. One that has, such as a validation
set, is waited for twice as long as it was last away. One with a plan is not idle between two of its
own reads, however much a faster job reads meanwhile.

A warmed dataset waits for its job, however idle it looks. The wait ends when half of the data has been
read, or after `WAIT_SECONDS`. Before that it gives way only to a later warm, and to a dataset that
has been read twice over since, and so has shown that it would use the room.
"""

import math
from dataclasses import dataclass, field

UNPLANNED = ""
LOW_PRIORITY_PREFIX = "\0spare "
"""The name of a tenant of low-priority derived entries starts with this. Disk indexes store it, so it cannot change."""
WAIT_SECONDS = 6 * 3600.0
_GONE_SECONDS = 3600.0
_PAUSE_SECONDS = 60.0
_GHOSTS = 1 << 16


@dataclass(slots=True, eq=False)
class Tenant:
    name: str
    id: int
    size_bytes: int = 0
    clock: int = 0
    """Bytes that it has read."""
    seen_at_clock: int = 0
    seen_at: float = -math.inf
    away_bytes: int = 0
    read_at: float = -math.inf
    pace_seconds: float = 0.0
    """The usual time from one of its reads to the next."""
    pinned_until: float = 0.0
    reuse_bytes: float = math.inf
    """How much the unplanned pool reads before it misses on the same thing again."""
    is_missing_again: bool = False
    """Whether its last miss was on something that it had before. A scan's never is, so it displaces nothing."""
    epoch_bytes: dict[object, int] = field(default_factory=dict)
    """What each of its open plans reads in an epoch."""
    expansion: float = 1.0
    """The room that each of its stored bytes takes, together with the blocks that are derived from it."""
    waits_until: float = 0.0
    """Until when its warmed data waits for a job."""
    unread_bytes: int = 0
    """How much more must be read from the cache for that wait to end."""
    running_when_warmed: frozenset["Tenant"] = frozenset()
    """The warm was let in beside these, so its data never gives way to them while it waits."""
    was_warmed: bool = False
    warmings: int = 0
    """How many warms are filling it now."""
    saved_size_bytes: int = 0
    saved_used_at: float = 0.0

    @property
    def known_bytes(self) -> int:
        """The dataset's size, which may have been saved by an earlier daemon."""
        return self.size_bytes or self.saved_size_bytes

    @property
    def used_at(self) -> float:
        """When it was last read or warmed, also under an earlier daemon, or 0."""
        return max(self.seen_at, self.saved_used_at)

    @property
    def is_low_priority(self) -> bool:
        return self.name.startswith(LOW_PRIORITY_PREFIX)

    @property
    def is_running(self) -> bool:
        """Whether a job has a plan open on it."""
        return bool(self.epoch_bytes) and not self.is_low_priority

    def overlaps(self, other: "Tenant") -> bool:
        """Say whether two datasets may have objects in common, since one's name starts with the other's."""
        shorter, longer = sorted((self.name, other.name))
        return shorter != UNPLANNED and longer.startswith(shorter)

    @property
    def working_bytes(self) -> int:
        """How much of it this node needs."""
        return int(self.expansion * min(self.size_bytes, sum(self.epoch_bytes.values()) or self.size_bytes))

    @property
    def stale_after_bytes(self) -> float:
        """After how many bytes of reading an unused segment is stale, as an old version or another node's share is."""
        if self.name == UNPLANNED:
            return 2 * self.reuse_bytes if self.is_missing_again else math.inf
        return 2.2 * self.expansion * (sum(self.epoch_bytes.values()) or self.size_bytes) or math.inf


class Tenants:
    def __init__(self) -> None:
        self.all: list[Tenant] = []
        self.kept: set[Tenant] = set()
        """Those that were pinned or waiting for a job at the last `expire`, or have been since."""
        self._by_name: dict[str, Tenant] = {}
        self._clock = 0
        self._ghosts: dict[int, int] = {}

    def named(self, name: str) -> Tenant:
        if name not in self._by_name:
            self._by_name[name] = Tenant(name, len(self.all))
            self.all.append(self._by_name[name])
        return self._by_name[name]

    def pin(self, tenant: Tenant, until: float) -> None:
        tenant.pinned_until = until
        self.kept.add(tenant)

    def wait_for_job(self, tenant: Tenant, until: float, unread_bytes: int) -> None:
        tenant.waits_until, tenant.unread_bytes, tenant.was_warmed = until, unread_bytes, True
        tenant.running_when_warmed = frozenset(other for other in self.all if other.is_running)
        self.kept.add(tenant)

    def expire(self, now: float) -> None:
        self.kept = {tenant for tenant in self.kept if max(tenant.pinned_until, tenant.waits_until) > now}

    def note_hits(self, url: str, size_bytes: int) -> None:
        """Count cache hits near `url` toward any warmed dataset there, whose protection ends once enough is read."""
        for tenant in self.kept:
            if tenant.waits_until and url.startswith(tenant.name):
                tenant.unread_bytes -= size_bytes
                if tenant.unread_bytes <= 0:
                    tenant.waits_until = 0.0

    def is_waiting(self, tenant: Tenant, newcomer: Tenant | None, now: float) -> bool:
        """Say whether its warmed data is kept from the newcomer."""
        if tenant.waits_until <= now:
            return False
        if newcomer is None or newcomer in tenant.running_when_warmed:
            return True
        return not 0 < 2 * newcomer.working_bytes < min(newcomer.clock, self._clock - tenant.seen_at_clock)

    def note_use(self, tenant: Tenant, size_bytes: int, now: float) -> None:
        returned = now - tenant.seen_at < _GONE_SECONDS
        tenant.away_bytes = max(tenant.away_bytes, self._clock - tenant.seen_at_clock) if returned else 0
        if size_bytes:
            gap_seconds = now - tenant.read_at if now - tenant.read_at < _PAUSE_SECONDS else tenant.pace_seconds
            tenant.pace_seconds += (gap_seconds - tenant.pace_seconds) / 4
            tenant.read_at = now
        self._clock += size_bytes
        tenant.seen_at_clock, tenant.seen_at = self._clock, now

    def note_miss(self, tenant: Tenant, name_hash: int) -> None:
        """Learn the unplanned pool's reuse distance from what it fetches twice."""
        before = self._ghosts.pop(name_hash, None)
        tenant.is_missing_again = before is not None
        if before is not None:
            distance = tenant.clock - before
            # Quick to grow and slow to shrink: too short a guess would make shuffled epochs thrash.
            known = tenant.reuse_bytes if tenant.reuse_bytes < math.inf else distance
            tenant.reuse_bytes = known + (distance - known) * (0.5 if distance > known else 0.05)
        elif len(self._ghosts) >= _GHOSTS:
            self._ghosts = dict(list(self._ghosts.items())[_GHOSTS // 2 :])
        self._ghosts[name_hash] = tenant.clock

    def is_idle(self, tenant: Tenant, now: float) -> bool:
        if tenant.warmings or (tenant.epoch_bytes and now - tenant.seen_at < 4 * tenant.pace_seconds):
            return False
        away_bytes = self._clock - tenant.seen_at_clock
        return away_bytes > 2 * tenant.away_bytes or now - tenant.seen_at > _GONE_SECONDS
