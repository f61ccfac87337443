"""tiercache for Ray Data: each node reads, and warms, its own share of a dataset through its own daemon."""

from typing import TYPE_CHECKING

from tiercache._base.extras import require

if not TYPE_CHECKING:
    require("ray.data", "ray")

from tiercache_adapters.ray._counting import sequences
from tiercache_adapters.ray._reading import read
from tiercache_adapters.ray._warming import warm

__all__ = ["read", "sequences", "warm"]
