"""Why bytes are loaded, and the marks by which their extents remember it. No I/O."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tiercache._fetch.limiter import Priority
from tiercache._tiers.eviction import Precedence
from tiercache._tiers.pool import Holds

# An extent's mark has a token between these two bits.
FROM_DISK, FROM_PEER = 1, 1 << 31
MAX_TOKEN = (1 << 30) - 1


def tokens_in(marks: NDArray[np.uint32]) -> NDArray[np.uint32]:
    tokens: NDArray[np.uint32] = marks >> np.uint32(1) & np.uint32(MAX_TOKEN)
    return tokens


@dataclass(slots=True)
class Reason:
    """Why bytes are loaded.

    Extents are marked with `token`, so that the reader they were loaded for counts them as a miss.
    With holds, each range's tag says until which step its segments are needed.
    """

    priority: Priority
    purpose: str
    token: int
    ram_precedence: Precedence
    disk_precedence: Precedence = Precedence.KEEP
    ram_holds: Holds | None = None
    disk_holds: Holds | None = None
    is_planned: bool = False
    is_exact: bool = False
    asks_peers: bool = True
    fetched_bytes: int = 0
