"""What the engine tells clients about warms and about its contents."""

from typing import Literal

import msgspec

WarmingOutcome = Literal["finished", "partial", "failed", "capped", "interrupted", "did not fit"]


class Fit(msgspec.Struct):
    fits: bool
    is_crowded: bool
    """Whether it would fit, but for what is pinned, or read by running jobs, or being warmed."""
    advice: str
    """A setting and its value, at which it fits beside those."""


class Held(msgspec.Struct):
    """What is cached under a URL. docs/warming.md explains the fields. Times are seconds since the epoch."""

    url: str
    objects: int = 0
    cached_bytes: int = 0
    size_bytes: int | None = None
    share: float | None = None
    derived_bytes: int = 0
    ram_bytes: int = 0
    disk_bytes: int = 0
    pinned_until: float | None = None
    waits_until: float | None = None
    last_used: float | None = None
